"""Convolutions and their gradients as matrix products on the tensor cores.

Tensors are `[N, C, H, W]` in half precision, with dense channels in whole, aligned packs. Their
other strides are free, so a slice or every second pixel costs no copy.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tsm.ops import _gemm_3x3
from tsm.ops._gemm_launch import (
    DTYPES,
    GEMM,
    OVER_ROWS,
    PACK,
    Window,
    card_of,
    layout_of,
    plan_gemm,
    plan_over_rows,
    run,
)
from tsm.ops._runtime import ceil_div
from tsm.ops._temporal_shift import Groups

_POINTWISE, _UNSHIFTED = Window(), Groups()


class Totals(NamedTuple):
    """All that a BatchNorm's statistics need of a tensor."""

    sums: Tensor
    """`[parts, channels, 2]` in float64: of a part's values, and of their squares."""
    values: int
    """How many a channel has, in all parts together."""


def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in DTYPES and card_of(device).generation >= 8


def in_packs(x: Tensor) -> Tensor:
    """x as the kernels take it, which is a copy only if it has to be."""
    frame, channel, line, pixel = x.stride()
    is_ready = channel == 1 and not (frame | line | pixel | x.data_ptr() // x.itemsize) % PACK
    return x if is_ready else empty_nhwc(x, x.shape[1]).copy_(x)


def empty_nhwc(
    like: Tensor,
    channels: int,
    size: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    shape = len(like), *(size or like.shape[2:]), channels
    return like.new_empty(shape, dtype=dtype).permute(0, 3, 1, 2)


def empty_mask(out: Tensor) -> Tensor:
    frames, channels, height, width = out.shape
    return out.new_empty(frames * height * width * ceil_div(channels, 32) * 4, dtype=torch.uint8)


def gemm(
    x: Tensor,
    weight: Tensor,
    out: Tensor | None = None,
    *,
    window: Window = _POINTWISE,
    shift: Groups = _UNSHIFTED,
    side: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    relu: bool = False,
    mask: Tensor | None = None,
    has_fixed_weights: bool = False,
) -> Tensor:
    """conv(shift(x)) + bias + skip, in `out` or else in a new tensor of x's size.

    Args:
        weight: Dense `[outputs, taps * channels]`, and then the channels of `side`.
        side: A second input, of the result's size. x's columns then are whole steps.
        bias: float32.
        mask: Receives which values are above zero.
        has_fixed_weights: That no kernel of the same graph writes `weight`. It is then read while
            the kernel before this one still runs.
    """
    out = empty_nhwc(x, len(weight)) if out is None else out
    _forward(x, weight, out, window, shift, side, bias, skip, relu, mask, has_fixed_weights)
    return out


def gemm_with_totals(
    x: Tensor, weight: Tensor, shift: Groups = _UNSHIFTED, window: Window = _POINTWISE
) -> tuple[Tensor, Totals]:
    """conv(shift(x)), and its totals."""
    out = empty_nhwc(x, len(weight), window.fits(x.shape[2:]))
    sums = _forward(x, weight, out, window, shift, summed=True)
    assert sums is not None
    return out, Totals(sums, out.numel() // len(weight))


def _forward(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    window: Window,
    shift: Groups,
    side: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    relu: bool = False,
    mask: Tensor | None = None,
    has_fixed_weights: bool = False,
    summed: bool = False,
) -> Tensor | None:
    layouts, sums = map(layout_of, (x, side, skip, out)), None
    settings = window, shift, _UNSHIFTED, relu, has_fixed_weights, card_of(x.device)
    launch = plan_gemm(*layouts, weight.shape, *settings)
    is_plain = side is None and mask is None
    if is_plain and _gemm_3x3.suits(x, len(weight), window) and _gemm_3x3.are_alike(x, out, skip):
        return _gemm_3x3.convolve(x, weight, out, window, shift, bias, skip, relu, summed)
    if summed:
        parts = ceil_div(out.numel() // len(weight), launch.tile.rows)
        sums = x.new_empty(parts, len(weight), 2, dtype=torch.float64)
        launch = launch._replace(steps=max(launch.steps, 2))  # for room to sum a tile in
    run(GEMM, ("FORWARD",), launch, x, side, weight, bias, skip, mask, out, sums)
    return sums


def gemm_backward(
    grad: Tensor, weight: Tensor, shift: Groups, skip: Tensor | None, mask: Tensor | None
) -> Tensor:
    """A 1x1 convolution of `grad`, moved as the gradient of `shift` is, plus `skip`.

    The skip may have only every second line and pixel. Outside `mask` the result is zero.
    """
    out = empty_nhwc(grad, len(weight))
    layouts = map(layout_of, (grad, None, skip, out))
    launch = plan_gemm(
        *layouts, weight.shape, _POINTWISE, _UNSHIFTED, shift, False, False, card_of(grad.device)
    )
    run(GEMM, ("BACKWARD",), launch, grad, None, weight, None, skip, mask, out, None)
    return out


def gemm_over_rows(
    left: Tensor, x: Tensor, window: Window = _POINTWISE, shift: Groups = _UNSHIFTED
) -> Tensor:
    """The float32 gradient of `gemm`'s weight, if `left` is that of its result."""
    return _over_rows(left, x, window, shift, False, False).view(left.shape[1], -1)


def moments(left: Tensor, x: Tensor, centred: bool = False) -> tuple[Tensor, Tensor]:
    """Over all pixels in float32, the sums of left's channels times x's, and of left's alone.

    If `centred`, both are taken as distances from their first pixel.
    """
    sums, channels = _over_rows(left, x, _POINTWISE, _UNSHIFTED, centred, True), left.shape[1]
    return sums[:-channels].view(channels, -1), sums[-channels:]


def _over_rows(
    left: Tensor, x: Tensor, window: Window, shift: Groups, centred: bool, summed: bool
) -> Tensor:
    settings = window, shift, centred, summed, card_of(x.device)
    launch, shape = plan_over_rows(layout_of(left), layout_of(x), *settings)
    partials = x.new_empty(shape, dtype=torch.float32)
    run(OVER_ROWS, (), launch, left, x, partials)
    return partials.sum(0) if len(partials) > 1 else partials[0]
