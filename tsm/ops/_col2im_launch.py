"""Chooses col2im's kernel and tile, and launches it."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsm.ops._runtime import (
    PACK_BYTES,
    SCALAR_PACKS,
    SCALARS,
    THREADS,
    Kernel,
    Variant,
    ceil_div,
    divisor,
    divisor_fields,
    pack_width,
    struct,
)
from tsm.ops._windows import (
    Axis,
    Geometry,
    axes,
    axis_struct,
    extent,
    halved,
    shared_pack,
    strides_struct,
)

_HEIGHTS = (4, 8, 16)
# By side and stride, the columns a thread. Small windows have too little to add for one.
_SQUARES = {(3, 1): 2, (3, 2): 2, (7, 1): 1, (7, 2): 1, (16, 16): 1}
_DIRECT_KERNEL = Kernel("col2im", "col2im_direct", SCALAR_PACKS)
_TILED_KERNEL = Kernel(
    "col2im",
    "col2im_tiled",
    [(*variant, rows, 0, 1) for variant in SCALAR_PACKS for rows in _HEIGHTS]
    + [
        (name, PACK_BYTES // dtype.itemsize, *square, share)
        for dtype, name in SCALARS.items()
        for square, share in _SQUARES.items()
    ],
)
_BUFFER_BYTES = 24 * 1024
_TILE_COLUMNS = 512  # of all its channels together
_TILE_CHANNELS = {False: 8, True: 32}  # by whether channels are neighbours in the images
_GRID_THREADS = 2**17  # enough to fill a large GPU


class _Tile(NamedTuple):
    struct: np.void
    blocks: int
    threads: int
    shared_bytes: int
    variant: Variant


@functools.lru_cache(maxsize=1024)
def _plan(
    down: Axis,
    across: Axis,
    images: int,
    all_channels: int,
    nhwc: bool,
    itemsize: int,
    aligned: int,
) -> _Tile | None:
    """The widest tile that fits in a block, if the tiled kernel can take these windows."""
    if down.dilation > 1 or across.dilation > 1 or down.taps > _HEIGHTS[-1]:
        return None
    taps = down.taps * across.taps
    square = (down.taps, down.stride)
    is_square = square == (across.taps, across.stride) in _SQUARES
    channels = min(all_channels, _TILE_CHANNELS[nhwc])
    if is_square and math.gcd(aligned, all_channels * taps) * itemsize == PACK_BYTES:
        channels = min(all_channels, channels * _SQUARES[square])  # longer runs waste less
    columns = ceil_div(across.pixels, ceil_div(across.pixels, _TILE_COLUMNS // channels))
    while True:
        if channels == all_channels:
            pack, pitch = math.gcd(aligned, across.windows * channels * taps), channels * taps
        else:
            pack = math.gcd(aligned, all_channels * taps)
            pitch = (channels * taps // pack | 1) * pack  # odd, to spread over the memory banks
        windows = (columns + across.taps - 2) // across.stride + 1
        buffer_length = (ceil_div(windows * pitch, pack) + 1) * pack
        buffer_bytes = buffer_length * itemsize
        if buffer_bytes <= _BUFFER_BYTES:
            break
        if halved(channels) < channels:
            channels = halved(channels)
        elif columns > across.taps:
            columns = ceil_div(columns, 2)
        else:
            return None

    # Bands of rows give more blocks, but neighbours both read the windows between them.
    bands = max(1, _GRID_THREADS // (images * all_channels * across.pixels))
    rows = max(ceil_div(down.pixels, bands), 4 * down.taps)
    rows = ceil_div(rows, down.stride) * down.stride
    counts = (
        ceil_div(all_channels, channels),
        ceil_div(across.pixels, columns),
        ceil_div(down.pixels, rows),
    )
    abreast = 1 if nhwc else columns  # so that neighbouring threads write neighbouring elements
    unrolled = is_square and pack * itemsize == PACK_BYTES
    share = _SQUARES[square] if unrolled else 1
    height = min(height for height in _HEIGHTS if height >= down.taps)
    run_length = buffer_length if channels == all_channels else channels * taps
    divisors = divisor_fields(*counts, channels, abreast, run_length // pack)
    return _Tile(
        struct(*divisors, rows, columns, pitch, buffer_length),
        blocks=images * math.prod(counts),
        threads=32 * ceil_div(channels * columns, 32 * share),
        shared_bytes=2 * buffer_bytes,
        variant=(pack, *square, share) if unrolled else (pack, height, 0, 1),
    )


def allocate(cols: Tensor, geometry: Geometry, nhwc: bool) -> Tensor:
    down, across = axes(geometry)
    return torch.empty(
        (cols.shape[0], cols.shape[3], down.pixels, across.pixels),
        dtype=cols.dtype,
        device=cols.device,
        memory_format=torch.channels_last if nhwc else torch.contiguous_format,
    )


def launch(cols: Tensor, geometry: Geometry, nhwc: bool) -> Tensor:
    x = allocate(cols, geometry, nhwc)
    if x.numel() == 0:
        return x
    down, across = axes(geometry)
    cols = cols.contiguous()
    images, channels = x.shape[:2]
    pack = shared_pack(x, cols, across)
    tile = _plan(down, across, images, channels, nhwc, x.itemsize, pack_width(cols))

    if tile is None or pack * x.itemsize == PACK_BYTES:
        _DIRECT_KERNEL.launch(
            (SCALARS[x.dtype], pack),
            ceil_div(x.numel() // pack, THREADS),
            *(cols, x, x.numel() // pack, axis_struct(down), axis_struct(across.in_packs(pack))),
            *(divisor(channels), strides_struct(x, pack)),
            extent=extent(x, cols, down, across),
        )
    else:
        _TILED_KERNEL.launch(
            (SCALARS[x.dtype], *tile.variant),
            tile.blocks,
            *(cols, x, axis_struct(down), axis_struct(across), channels, strides_struct(x)),
            tile.struct,
            extent=extent(x, cols, down, across),
            threads=tile.threads,
            shared=tile.shared_bytes,
        )
    return x
