"""Circular convolution of each row with taps of its own."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError
from tsm.ops._checks import check_same_device, check_tensor
from tsm.ops._dispatch import apply, define, uses_kernels
from tsm.ops._runtime import (
    PACK_BYTES,
    SCALARS,
    THREADS,
    Kernel,
    Variant,
    ceil_div,
    divisor,
    pack_width,
    pack_widths,
    sum_dtype,
)

_WARP = 32
_ELEMENTS_A_THREAD = 16
_UNROLLED_TAPS = (3, 5, 7)


def _variant(dtype: torch.dtype, pack: int, short: bool, taps: int, backward: bool) -> Variant:
    count = 1 if short else min(_ELEMENTS_A_THREAD // pack, 4)
    unrolled = taps in _UNROLLED_TAPS and pack * dtype.itemsize == PACK_BYTES
    return SCALARS[dtype], pack, count, taps if unrolled else 0, "true" if backward else "false"


_KERNEL = Kernel(
    "conv_shift",
    "conv_shift",
    [
        _variant(dtype, *choices)
        for dtype in SCALARS
        for choices in product(
            pack_widths(dtype.itemsize), (False, True), (0, *_UNROLLED_TAPS), (False, True)
        )
    ],
)
_SUM_KERNEL = Kernel("conv_shift", "conv_shift_sum", [(name,) for name in SCALARS.values()])


def reference(x: Tensor, y: Tensor) -> Tensor:
    width, taps = x.shape[-1], y.shape[-1]
    wide, weights = x.to(sum_dtype(x.dtype)), y.to(sum_dtype(x.dtype))
    ring = torch.cat([wide[..., width - taps // 2 :], wide, wide[..., : taps // 2]], dim=-1)
    out = ring[..., :width] * weights[..., :1]
    for tap in range(1, taps):
        out = out + ring[..., tap : tap + width] * weights[..., tap : tap + 1]
    return out.to(x.dtype).contiguous()


def _allocate(x: Tensor, y: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _allocate_grads(grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), y.new_empty(y.shape)


def _slide(
    x: Tensor, y: Tensor, out: Tensor, forward_x: Tensor | None = None, grad_y: Tensor | None = None
) -> None:
    """Fills `out`. With `forward_x` it goes backward, and fills `grad_y` too."""
    width, taps = x.shape[-1], y.shape[-1]
    rows = x.numel() // width
    pack = pack_width(x, width if forward_x is None else pack_width(forward_x, width))
    packs = width // pack
    variant = _variant(x.dtype, pack, packs < _WARP, taps, forward_x is not None)
    count = int(variant[2])
    lanes = min(_WARP, 1 << (ceil_div(packs, count) - 1).bit_length())
    segments = ceil_div(packs, count * lanes)
    shares = None
    if forward_x is not None and segments > 1:
        shares = x.new_empty(rows, segments, taps, dtype=sum_dtype(x.dtype))
    _KERNEL.launch(
        variant,
        ceil_div(rows * segments * lanes, THREADS),
        *(x, y, out, forward_x, shares, grad_y),
        *(rows, packs, taps, divisor(segments), lanes.bit_length() - 1),
        extent=rows * max(width, segments * taps),
    )
    if shares is not None:
        _SUM_KERNEL.launch(
            (SCALARS[x.dtype],),
            ceil_div(y.numel(), THREADS),
            *(shares, grad_y, y.numel(), divisor(taps), segments),
            extent=shares.numel(),
        )


def _launch(x: Tensor, y: Tensor) -> Tensor:
    out = _allocate(x, y)
    if out.numel():
        _slide(x.contiguous(), y.contiguous(), out)
    return out


def _launch_grads(grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, grad_y = _allocate_grads(grad, x, y)
    if x.numel():
        _slide(grad.contiguous(), y.contiguous(), grad_x, x.contiguous(), grad_y)
    return grad_x, grad_y


_op = define("conv_shift(Tensor x, Tensor y) -> Tensor", _launch, _allocate)
_grads_op = define(
    "conv_shift_grads(Tensor grad, Tensor x, Tensor y) -> (Tensor, Tensor)",
    _launch_grads,
    _allocate_grads,
)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return _op(x, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return apply(_Grads, _grads_op, grad, *ctx.saved_tensors)


class _Grads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(grad, x, y)
        return _grads_op(grad, x, y)

    @staticmethod
    def backward(ctx: Any, like_x: Tensor, like_y: Tensor) -> tuple[Tensor, ...]:
        grad, x, y = ctx.saved_tensors
        like_grad = apply(_Function, _op, like_x, y) + apply(_Function, _op, x, like_y)
        return like_grad, *apply(_Grads, _grads_op, grad, like_x, like_y)


def conv_shift(x: Tensor, y: Tensor) -> Tensor:
    """`out[..., i]` is the sum over j of `x[..., (i + j - N // 2) % M] * y[..., j]`.

    Args:
        x: `[..., M]`.
        y: `[..., N]`, with the same leading dimensions. N is odd and at most M.
    """
    check_tensor("x", x)
    check_tensor("y", y)
    check_same_device("y", y, x)
    if x.dim() == 0 or y.dim() == 0 or x.shape[:-1] != y.shape[:-1]:
        raise ArgumentError(
            "x and y must be [..., M] and [..., N] with the same leading dimensions, "
            f"got shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    if y.shape[-1] % 2 == 0 or y.shape[-1] > x.shape[-1]:
        raise ArgumentError(
            f"y must have an odd number of taps, at most x's width {x.shape[-1]}, got {y.shape[-1]}"
        )
    y = y.to(x.dtype)
    return apply(_Function, _op, x, y) if uses_kernels(x) else reference(x, y)


class ConvShift(nn.Module):
    """`conv_shift` as a layer. It has no parameters: the taps are an input."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return conv_shift(x, y)
