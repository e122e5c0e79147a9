"""A 1x1 convolution for inference, with the shift before it and the skip and the ReLU after it."""

import functools

import numpy as np
import torch
from torch import Tensor

from tsm.errors import ArgumentError
from tsm.ops._runtime import SCALARS, Kernel, ceil_div, divisor_fields, struct
from tsm.ops._temporal_shift import Groups

DTYPES = (torch.float16, torch.bfloat16)
CHANNEL_STEP = 64
_PACK, _STAGES, _THREADS = 8, 3, 128
# A tile's pixels and channels, with the fewest blocks at which it beats the next on an H100.
_TILES = {(128, 128): 400, (64, 128): 190, (64, 64): 0}
_UNSHIFTED = Groups()


def _shared_bytes(tile: tuple[int, int], steps: int = _STAGES) -> int:
    return min(steps, _STAGES) * sum(tile) * CHANNEL_STEP * 2


_KERNEL = Kernel(
    "pointwise_conv",
    "pointwise_conv",
    [(SCALARS[dtype], *tile) for dtype in DTYPES for tile in _TILES],
    max_shared=max(map(_shared_bytes, _TILES)),
)


class PointwiseConv:
    """relu(conv(shift(x)) + bias + skip) of packed NHWC tensors, on Ampere and later.

    Both sides of `weight` [out, in] are multiples of CHANNEL_STEP. With a `side`, every
    `side_stride`th pixel of it holds the input's last channels.
    """

    def __init__(self, weight: Tensor, bias: Tensor, side_stride: int = 1) -> None:
        # In this order a thread's sums are eight neighbouring channels.
        self._weight = weight.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2).flatten(0, 3).contiguous()
        self._bias, self._stride = bias, side_stride

    def __call__(
        self,
        x: Tensor,
        groups: Groups = _UNSHIFTED,
        *,
        skip: Tensor | None = None,
        side: Tensor | None = None,
    ) -> Tensor:
        shapes = [None if tensor is None else tensor.shape for tensor in (skip, side)]
        tile, blocks, plan = _plan(x.shape, self._weight.shape, groups, *shapes, self._stride)
        outputs, inputs = self._weight.shape
        out = x.new_empty(len(x), *x.shape[2:], outputs).permute(0, 3, 1, 2)
        _KERNEL.launch(
            (SCALARS[x.dtype], *tile),
            blocks,
            *(x, side, self._weight, self._bias, skip, out, plan),
            extent=max(x.numel(), out.numel(), 0 if side is None else side.numel()),
            threads=_THREADS,
            shared=_shared_bytes(tile, inputs // CHANNEL_STEP),
        )
        return out


@functools.lru_cache(maxsize=1024)
def _plan(
    x: torch.Size,
    weight: torch.Size,
    groups: Groups,
    skip: torch.Size | None,
    side: torch.Size | None,
    stride: int,
) -> tuple[tuple[int, int], int, np.void]:
    (frames, channels, height, width), (outputs, inputs) = x, weight
    side_frames, side_channels, *side_size = side or (frames, 0, 0, 0)
    if (
        channels % CHANNEL_STEP
        or (side_frames, channels + side_channels) != (frames, inputs)
        or skip not in (None, (frames, outputs, height, width))
        or (side and [ceil_div(length, stride) for length in side_size] != [height, width])
    ):
        raise ArgumentError(
            f"a block's layers do not fit: weights {list(weight)} meet the input {list(x)} "
            f"and the skip {list(skip or side or ())}"
        )
    rows = frames * height * width
    blocks = {t: ceil_div(rows, t[0]) * (outputs // t[1]) for t in _TILES if outputs % t[1] == 0}
    tile = next(tile for tile in blocks if blocks[tile] >= _TILES[tile])
    plan = struct(
        *divisor_fields(outputs // tile[1], height * width, width, groups.num_segments),
        *(rows, channels // _PACK, *(end // _PACK for end in groups.ends), *groups.steps),
        *(side_channels // _PACK, *side_size, stride),
    )
    return tile, blocks[tile], plan
