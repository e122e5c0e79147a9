"""im2col and its adjoint col2im: between images and their sliding windows."""

from typing import Any

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError
from tsm.ops import _col2im_launch, _im2col_launch
from tsm.ops._checks import check_tensor
from tsm.ops._dispatch import apply, define, memory_format_of, uses_kernels
from tsm.ops._runtime import sum_dtype
from tsm.ops._windows import Geometry, Sizes, axes, checked_geometry, checked_pair


def im2col_reference(x: Tensor, geometry: Geometry) -> Tensor:
    down, across = axes(geometry)
    wide = x.to(sum_dtype(x.dtype))  # the gradient is a sum
    padded = nn.functional.pad(wide, (across.before, across.after, down.before, down.after))
    spans = padded.unfold(2, down.span(), down.stride).unfold(3, across.span(), across.stride)
    windows = spans[..., :: down.dilation, :: across.dilation]
    return windows.permute(0, 2, 3, 1, 4, 5).to(x.dtype).contiguous()


def col2im_reference(cols: Tensor, geometry: Geometry, nhwc: bool) -> Tensor:
    down, across = axes(geometry)
    planes = cols.permute(0, 3, 4, 5, 1, 2).flatten(4, 5).flatten(2, 3).flatten(0, 1)
    padded = nn.functional.fold(
        planes.to(sum_dtype(cols.dtype)),
        output_size=(down.padded(), across.padded()),
        kernel_size=(down.taps, across.taps),
        dilation=(down.dilation, across.dilation),
        stride=(down.stride, across.stride),
    ).reshape(cols.shape[0], cols.shape[3], down.padded(), across.padded())
    x = padded.narrow(2, down.before, down.pixels).narrow(3, across.before, across.pixels)
    memory_format = torch.channels_last if nhwc else torch.contiguous_format
    return x.to(cols.dtype).contiguous(memory_format=memory_format)


_im2col_op = define(
    "im2col(Tensor x, SymInt[] geometry) -> Tensor", _im2col_launch.launch, _im2col_launch.allocate
)
_col2im_op = define(
    "col2im(Tensor cols, SymInt[] geometry, bool nhwc) -> Tensor",
    _col2im_launch.launch,
    _col2im_launch.allocate,
)


class _Im2Col(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, geometry: Geometry) -> Tensor:
        ctx.geometry, ctx.nhwc = geometry, memory_format_of(x) == torch.channels_last
        return _im2col_op(x, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return apply(_Col2Im, _col2im_op, grad, ctx.geometry, ctx.nhwc), None


class _Col2Im(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cols: Tensor, geometry: Geometry, nhwc: bool) -> Tensor:
        ctx.geometry = geometry
        return _col2im_op(cols, geometry, nhwc)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return apply(_Im2Col, _im2col_op, grad, ctx.geometry), None, None


def to_columns(x: Tensor, geometry: Geometry) -> Tensor:
    """im2col without the checks."""
    if uses_kernels(x):
        return apply(_Im2Col, _im2col_op, x, geometry)
    return im2col_reference(x, geometry)


def to_images(cols: Tensor, geometry: Geometry, nhwc: bool) -> Tensor:
    """col2im without the checks."""
    if uses_kernels(cols):
        return apply(_Col2Im, _col2im_op, cols, geometry, nhwc)
    return col2im_reference(cols, geometry, nhwc)


def im2col(
    x: Tensor, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
) -> Tensor:
    """Every window of every image: `[N, C, H, W]` to a contiguous `[N, OH, OW, C, kh, kw]`.

    Each size is a number or `(h, w)`. The padding, of zeros, may be `(top, left, bottom, right)`.
    """
    check_tensor("x", x, dims=4)
    return to_columns(x, checked_geometry(x.shape[2:], kernel_size, stride, padding, dilation))


def col2im(
    cols: Tensor,
    output_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Adds windows `[N, OH, OW, C, kh, kw]` back into images `[N, C, *output_size]`.

    This is the adjoint of `im2col` with the same stride, padding and dilation.
    """
    check_tensor("cols", cols, dims=6)
    if memory_format not in (torch.contiguous_format, torch.channels_last):
        raise ArgumentError(
            "memory_format must be torch.contiguous_format or torch.channels_last, "
            f"got {memory_format!r}"
        )
    size = checked_pair("output_size", output_size, 0)
    geometry = checked_geometry(size, cols.shape[4:], stride, padding, dilation)
    down, across = axes(geometry)
    if cols.shape[1:3] != (down.windows, across.windows):
        raise ArgumentError(
            f"output_size={output_size} has {down.windows}x{across.windows} windows, "
            f"but cols has shape {tuple(cols.shape)}"
        )
    return to_images(cols, geometry, memory_format == torch.channels_last)
