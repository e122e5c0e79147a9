"""A ResNet's 7x7 convolution in a form that cuDNN runs several times as fast, and its max-pool.

Three input channels leave the tensor cores idle. So the frames are cut into cells of 64 values: two
lines of the pixels under two neighbouring outputs. The convolution is then 4x1 with 128 outputs,
which in NHWC are those two pixels side by side. An odd number of outputs goes one at a time.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tsm.ops._runtime import SCALARS, THREADS, WHOLE_PACKS, Kernel, ceil_div, divisor, struct
from tsm.ops._windows import Axis, axis_struct

_RUN = 32

_CELLS_KERNEL = Kernel(
    "stem",
    "stem_cells",
    [(SCALARS[source], *variant) for source in WHOLE_PACKS for variant in WHOLE_PACKS.values()],
)
_POOL_KERNEL = Kernel(
    "stem",
    "stem_max_pool",
    [(*variant, before) for variant in WHOLE_PACKS.values() for before in ("false", "true")],
)


def pixels_a_cell(frames: Tensor) -> int:
    return 1 if ceil_div(frames.shape[3], 2) % 2 else 2


def cells_reference(frames: Tensor, dtype: torch.dtype) -> Tensor:
    pixels = pixels_a_cell(frames)
    padded = pad(frames.to(dtype), (3, 3, 3, 3 + frames.shape[2] % 2))
    runs = padded.unfold(3, 2 * pixels + 5, 2 * pixels).permute(0, 2, 3, 4, 1).flatten(3)
    pairs = pad(runs, (0, _RUN - runs.shape[3])).unflatten(1, (-1, 2))
    return pairs.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)


def cells(frames: Tensor, dtype: torch.dtype) -> Tensor:
    """Frames `[N, 3, H, W]` with any strides, as the input of a convolution with `cell_weights`."""
    if frames.requires_grad and torch.is_grad_enabled():
        return cells_reference(frames, dtype)
    count, _, height, width = frames.shape
    pixels = pixels_a_cell(frames)
    down, across = ceil_div(height, 2) + 3, ceil_div(width, 2 * pixels)
    out = frames.new_empty((count, down, across, 2 * _RUN), dtype=dtype)
    name, pack = WHOLE_PACKS[dtype]
    packs = out.numel() // pack
    _CELLS_KERNEL.launch(
        (SCALARS[frames.dtype], name, pack),
        ceil_div(packs, THREADS),
        *(frames, out, packs, divisor(across), divisor(down), height, width, pixels),
        struct(*frames.stride()),
        extent=max(out.numel(), frames.untyped_storage().nbytes() // frames.itemsize),
    )
    return out.permute(0, 3, 1, 2)


def cell_weights(weight: Tensor, pixels: int) -> Tensor:
    """`[C, 3, 7, 7]` as `[pixels * C, 64, 4, 1]`, for stride 1 and no padding."""
    lines = weight.permute(0, 2, 3, 1).flatten(2)
    placed = [pad(lines, (6 * pixel, _RUN - 21 - 6 * pixel, 0, 1)) for pixel in range(pixels)]
    return torch.cat(placed).view(-1, 4, 1, 2 * _RUN).permute(0, 3, 1, 2)


def from_cells(x: Tensor, pixels: int) -> Tensor:
    """That convolution's result, as the 7x7 convolution's."""
    count, channels, height, width = x.shape
    shape = (count, height, width * pixels, channels // pixels)
    return x.permute(0, 2, 3, 1).reshape(shape).permute(0, 3, 1, 2)


def max_pool(x: Tensor) -> Tensor:
    """`max_pool2d(x, 3, 2, 1)` of a packed NHWC tensor, with no gradient."""
    return _pool(x, None)[0]


def max_pool_before_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each window's value that a BatchNorm with this weight makes the largest, and its tap."""
    return _pool(x, weight)


@functools.lru_cache(maxsize=1024)
def pool_axes(height: int, width: int) -> tuple[np.void, ...]:
    return tuple(axis_struct(Axis(side, 3, 2, 1, 1, 1)) for side in (height, width))


def _pool(x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    count, channels, height, width = x.shape
    out = x.new_empty(count, ceil_div(height, 2), ceil_div(width, 2), channels).permute(0, 3, 1, 2)
    taps = None if weight is None else torch.empty_like(out, dtype=torch.uint8)
    name, pack = WHOLE_PACKS[x.dtype]
    _POOL_KERNEL.launch(
        (name, pack, "false" if weight is None else "true"),
        ceil_div(out.numel() // pack, THREADS),
        *(x, out, taps, weight, out.numel() // channels, divisor(channels // pack)),
        *pool_axes(height, width),
        extent=x.numel(),
    )
    return out, taps
