"""The 3x3 convolution of a ResNet's first stage, which reads each pixel once."""

import functools

import numpy as np
import torch
from torch import Tensor

from tsm.ops._gemm_launch import DTYPES, STEP, Card, Window, card_of, shift_fields
from tsm.ops._runtime import PACK_BYTES, SCALARS, Kernel, ceil_div, divisor_fields, struct
from tsm.ops._temporal_shift import Groups

SAME = Window((3, 3), padding=(1, 1))
FLIPPED = Window((3, 3), dilation=(-1, -1), padding=(-1, -1))
"""Under the transposed weights, it gives the gradient of `SAME`'s input."""

_LINES, _PIXELS, _THREADS, _BUFFERS = 28, 8, 256, 4
_FEWEST_PIXELS = 50_000  # a block loads all the weights, which has to pay
_BUFFER_PIXELS = 8 * ceil_div((_LINES + 2) * (_PIXELS + 2), 8)
_SHARED_BYTES = 8 * (9 * STEP + _BUFFERS * _BUFFER_PIXELS) * PACK_BYTES
_KERNEL = Kernel(
    "gemm_3x3",
    "gemm_3x3",
    [(SCALARS[dtype], summed) for dtype in DTYPES for summed in ("false", "true")],
    _SHARED_BYTES,
    ("tensor_cores", "columns", "pixel_products"),
)


def suits(x: Tensor, outputs: int, window: Window) -> bool:
    """It takes Hopper's shared memory, and its `wgmma` to be quicker than cuDNN."""
    return (
        x.shape[1] == outputs == STEP
        and window in (SAME, FLIPPED)
        and x.dtype in DTYPES
        and x.numel() >= _FEWEST_PIXELS * STEP
        and card_of(x.device).has_wgmma
    )


def are_alike(x: Tensor, *others: Tensor | None) -> bool:
    """Whether all are dense and of one shape."""
    return all(
        each.shape == x.shape and each.is_contiguous(memory_format=torch.channels_last)
        for each in (x, *others)
        if each is not None
    )


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...], window: Window, shift: Groups, relu: bool, card: Card
) -> tuple[int, int, np.void]:
    """The blocks, the extent and the struct."""
    frames, channels, height, width = shape
    strips, bands = ceil_div(width, _PIXELS), ceil_div(frames * (height + 1) - 1, _LINES)
    pairs = ceil_div(strips * bands, 2)
    plan = struct(
        *divisor_fields(strips, height + 1, shift.num_segments),
        *(frames, width, pairs, window == FLIPPED, relu, *shift_fields(shift)),
    )
    return min(pairs, card.processors), (bands + 2) * _LINES * strips * _PIXELS * channels, plan


def convolve(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    window: Window,
    shift: Groups,
    bias: Tensor | None,
    skip: Tensor | None,
    relu: bool,
    summed: bool,
) -> Tensor | None:
    """Fills `out`. If `summed`, it returns the sums of `Totals`."""
    blocks, extent, plan = _plan(x.shape, window, shift, relu, card_of(x.device))
    sums = x.new_empty(blocks * _THREADS // 32, STEP, 2, dtype=torch.float64) if summed else None
    _KERNEL.launch(
        (SCALARS[x.dtype], "true" if summed else "false"),
        blocks,
        *(x, weight, bias, skip, out, sums, plan),
        extent=extent,
        threads=_THREADS,
        shared=_SHARED_BYTES,
        early=True,
    )
    return sums
