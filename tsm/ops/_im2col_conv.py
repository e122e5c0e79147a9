"""Convolution as im2col and a matrix product, a few images at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.ops import _implicit_conv
from tsm.ops._checks import check_same_device, check_tensor
from tsm.ops._dispatch import apply, define, memory_format_of, needs_standard_ops
from tsm.ops._im2col import to_columns, to_images
from tsm.ops._runtime import sum_dtype
from tsm.ops._windows import Geometry, axes, checked_geometry

SCRATCH_BYTES = 256 * 2**20

Gradient = Callable[[Tensor, Tensor, Tensor, Geometry, int], Tensor]


def _grouped_columns(x: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """[groups, windows, a group's channels and taps]"""
    return _by_group(to_columns(x, geometry).flatten(3), groups)


def _by_group(nhwc: Tensor, groups: int) -> Tensor:
    return nhwc.flatten(0, 2).unflatten(1, (groups, -1)).transpose(0, 1)


def _from_groups(grouped: Tensor, geometry: Geometry) -> Tensor:
    down, across = axes(geometry)
    return grouped.transpose(0, 1).flatten(1).unflatten(0, (-1, down.windows, across.windows))


def _grouped_weight(weight: Tensor, groups: int) -> Tensor:
    return weight.flatten(1).unflatten(0, (groups, -1))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Of each group's matrices. cuBLAS splits a long sum only if it is not batched."""
    return (left[0] @ right[0])[None] if len(left) == 1 else left @ right


def _chunks(x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> list[slice]:
    """Runs of images whose columns and products fit in the scratch memory; one image at least."""
    down, across = axes(geometry)
    window_length = groups * weight[0].numel() + weight.shape[0]
    image_bytes = down.windows * across.windows * window_length * x.itemsize
    step = max(1, SCRATCH_BYTES // (2 * image_bytes))  # twice, as regrouping can copy them
    return [slice(first, first + step) for first in range(0, x.shape[0], step)]


def reference(x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    product = _product(_grouped_columns(x, geometry, groups), _grouped_weight(weight, groups).mT)
    return _from_groups(product, geometry).permute(0, 3, 1, 2)


def _allocate(x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    down, across = axes(geometry)
    nhwc = torch.channels_last in (memory_format_of(x), memory_format_of(weight))
    return torch.empty(
        (x.shape[0], weight.shape[0], down.windows, across.windows),
        dtype=x.dtype,
        device=x.device,
        memory_format=torch.channels_last if nhwc else torch.contiguous_format,
    )


def _convolve(x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    out = _allocate(x, weight, geometry, groups)
    if _implicit_conv.suits(x, weight, groups):
        return _implicit_conv.convolve(x, weight, out, geometry, groups)
    for images in _chunks(x, weight, geometry, groups):
        out[images] = reference(x[images], weight, geometry, groups)
    return out


def _grad_x(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    grad_x, nhwc = torch.empty_like(x), memory_format_of(x) == torch.channels_last
    grad, grouped = grad.permute(0, 2, 3, 1), _grouped_weight(weight, groups)
    for images in _chunks(x, weight, geometry, groups):
        cols = _from_groups(_product(_by_group(grad[images], groups), grouped), geometry)
        grad_x[images] = to_images(cols.unflatten(3, (-1, *weight.shape[2:])), geometry, nhwc)
        del cols
    return grad_x


def _grad_weight(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, groups: int
) -> Tensor:
    total = torch.zeros_like(weight, dtype=sum_dtype(weight.dtype))
    grad = grad.permute(0, 2, 3, 1)
    for images in _chunks(x, weight, geometry, groups):
        cols = _grouped_columns(x[images], geometry, groups)
        total += _product(_by_group(grad[images], groups).mT, cols).reshape(weight.shape)
        del cols
    return total.to(weight.dtype)


def _implicit_or(implicit: Gradient, explicit: Gradient) -> Gradient:
    def choose(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
        way = implicit if _implicit_conv.suits(x, weight, groups) else explicit
        return way(grad, x, weight, geometry, groups)

    return choose


# As ops these stay whole under torch.compile, which would otherwise keep the columns for backward.
_ARGUMENTS = "Tensor x, Tensor weight, SymInt[] geometry, SymInt groups) -> Tensor"
_ANY_DEVICE = "CompositeExplicitAutograd"
_op = define(f"im2col_conv({_ARGUMENTS}", _convolve, _allocate, _ANY_DEVICE)
_grad_x_op = define(
    f"im2col_conv_grad_x(Tensor grad, {_ARGUMENTS}",
    _implicit_or(_implicit_conv.grad_x, _grad_x),
    lambda grad, x, *_: torch.empty_like(x),
    _ANY_DEVICE,
)
_grad_weight_op = define(
    f"im2col_conv_grad_weight(Tensor grad, {_ARGUMENTS}",
    _implicit_or(_implicit_conv.grad_weight, _grad_weight),
    lambda grad, x, weight, *_: torch.empty_like(weight),
    _ANY_DEVICE,
)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = settings
        return _op(x, weight, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Double backward needs the steps recorded, which an op would hide.
        recording = torch.is_grad_enabled()
        for_x, for_weight = (_grad_x, _grad_weight) if recording else (_grad_x_op, _grad_weight_op)
        args: tuple[Any, ...] = (grad, *ctx.saved_tensors, *ctx.settings)
        grad_x = for_x(*args) if ctx.needs_input_grad[0] else None
        return grad_x, for_weight(*args) if ctx.needs_input_grad[1] else None, None, None


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


class Im2ColConv2d(nn.Conv2d):
    """`nn.Conv2d`, computed as im2col and a matrix product. Same arguments, same state dict.

    In half precision and channels_last, the product gathers the columns as it goes. Otherwise it
    takes as many images at a time as fit in 256 MiB, and backward makes their columns again.
    """

    def forward(self, input: Tensor) -> Tensor:
        check_tensor("input", input)
        check_same_device("weight", self.weight, input)
        if input.dim() not in (3, 4) or input.shape[-3] != self.in_channels:
            raise ArgumentError(
                f"input must be [N, {self.in_channels}, H, W] or [{self.in_channels}, H, W], "
                f"got shape {tuple(input.shape)}"
            )
        x, weight = _autocast(input if input.dim() == 4 else input[None]), _autocast(self.weight)
        if x.dtype != weight.dtype:
            raise ArgumentTypeError(f"input must be {weight.dtype} like the weight, got {x.dtype}")

        left, right, top, bottom = self._reversed_padding_repeated_twice
        padding = (top, left, bottom, right)
        if self.padding_mode != "zeros":
            x = nn.functional.pad(x, (left, right, top, bottom), mode=self.padding_mode)
            padding = (0, 0, 0, 0)
        geometry = checked_geometry(
            x.shape[2:], self.kernel_size, self.stride, padding, self.dilation
        )
        args = (x, weight, geometry, self.groups)
        out = reference(*args) if needs_standard_ops() else apply(_Function, _op, *args)
        if self.bias is not None:
            out += self.bias.to(out.dtype)[:, None, None]
        return out if input.dim() == 4 else out[0]
