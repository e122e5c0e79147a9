"""Chooses im2col's kernel and tile, and launches it."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsm.ops._dispatch import memory_format_of
from tsm.ops._runtime import (
    FLOAT_WORD_PACKS,
    PACK_BYTES,
    THREADS,
    WORDS,
    Kernel,
    ceil_div,
    divisor,
    divisor_fields,
    pack_width,
    pack_widths,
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

_DIRECT_KERNEL = Kernel("im2col", "im2col_direct", FLOAT_WORD_PACKS)
_TILED_KERNEL = Kernel(
    "im2col",
    "im2col_tiled",
    [
        (WORDS[size], read, written)
        for size in (2, 4, 8)
        for read in pack_widths(size)
        for written in pack_widths(size)
    ],
)
_TILE_BYTES = 16 * 1024
_WRITTEN_BYTES = 48 * 1024  # larger tiles finish too unevenly
_TILE_ROWS = 8
_TILE_PLANES = 16


class _Tile(NamedTuple):
    struct: np.void
    blocks_an_image: int
    shared_bytes: int
    splits_planes: bool


def _odd_pitch(length: int, itemsize: int) -> int:
    """A length rounded up to an odd number of words, which spreads rows over the memory banks."""
    word = ceil_div(4, itemsize)
    return (ceil_div(length, word) | 1) * word


@functools.lru_cache(maxsize=1024)
def _plan(
    down: Axis, across: Axis, all_planes: int, depth: int, itemsize: int, pack: int
) -> _Tile | None:
    """The largest tile that fits in shared memory, if any does."""
    planes, window_rows, window_columns = all_planes, min(down.windows, _TILE_ROWS), across.windows
    taps = down.taps * across.taps
    column_unit = 8 // math.gcd(8, all_planes * depth * taps)
    while True:
        rows = down.span(window_rows)
        row_packs = ceil_div(across.span(window_columns) * depth + pack - 1, pack)
        row_pitch = _odd_pitch(row_packs * pack, itemsize)
        plane_pitch = _odd_pitch(rows * row_pitch, itemsize)
        shared_bytes = planes * plane_pitch * itemsize
        written_bytes = window_rows * window_columns * planes * depth * taps * itemsize
        if shared_bytes <= _TILE_BYTES and written_bytes <= _WRITTEN_BYTES:
            break
        if planes > _TILE_PLANES:
            planes = halved(planes)
        elif halved(window_columns, column_unit) < window_columns:
            window_columns = halved(window_columns, column_unit)
        elif halved(planes) < planes:
            planes = halved(planes)
        elif window_rows > 1:
            window_rows //= 2
        else:
            return None
    counts = (
        ceil_div(all_planes, planes),
        ceil_div(across.windows, window_columns),
        ceil_div(down.windows, window_rows),
    )
    fields = (planes, window_rows, window_columns, row_pitch, plane_pitch)
    tile = struct(*divisor_fields(*counts, rows, row_packs, taps), *fields)
    return _Tile(tile, counts[0] * counts[1] * counts[2], shared_bytes, planes < all_planes)


def allocate(x: Tensor, geometry: Geometry) -> Tensor:
    down, across = axes(geometry)
    return x.new_empty(x.shape[0], down.windows, across.windows, x.shape[1], down.taps, across.taps)


def launch(x: Tensor, geometry: Geometry) -> Tensor:
    cols = allocate(x, geometry)
    if x.numel() == 0:
        return cols.zero_()
    down, across = axes(geometry)
    memory_format = memory_format_of(x)
    x = x.contiguous(memory_format=memory_format)
    images, channels = x.shape[:2]
    planes, depth = (1, channels) if memory_format == torch.channels_last else (channels, 1)
    pack, read = shared_pack(x, cols, across), pack_width(x, across.pixels * depth)
    tile = _plan(down, across, planes, depth, x.itemsize, read)

    if tile is None or pack * x.itemsize == PACK_BYTES:
        _DIRECT_KERNEL.launch(
            (WORDS[x.itemsize], pack),
            ceil_div(cols.numel() // pack, THREADS),
            *(x, cols, cols.numel() // pack, axis_struct(down), axis_struct(across.in_packs(pack))),
            *(divisor(channels), strides_struct(x, pack)),
            extent=extent(x, cols, down, across),
        )
    else:
        written = pack_width(cols, cols.stride(2 if tile.splits_planes else 1))
        _TILED_KERNEL.launch(
            (WORDS[x.itemsize], read, written),
            images * tile.blocks_an_image,
            *(x, cols, axis_struct(down), axis_struct(across), planes, depth, tile.struct),
            extent=extent(x, cols, down, across),
            shared=tile.shared_bytes,
        )
    return cols
