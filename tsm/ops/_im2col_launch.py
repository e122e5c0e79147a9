"""Chooses im2col's kernel and tile, and launches it."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsm.ops._dispatch import memory_format_of
from tsm.ops._runtime import (
    FLOAT_WORD_PACKS,
    PACK_BYTES,
    SHARED_BYTES,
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

_RGB = 3
_DIRECT_KERNEL = Kernel(
    "im2col",
    "im2col_direct",
    [(*variant, 1) for variant in FLOAT_WORD_PACKS]
    + [(WORDS[size], PACK_BYTES // size, _RGB) for size in (2, 4, 8)],
)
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
_TILE_THREADS = 512
_LEAST_THREADS = 128  # a tile may have far more to read than to write
_WARP = _BANKS = 32
_BANK_BYTES = 4


class _Tile(NamedTuple):
    struct: np.void
    blocks_an_image: int
    threads: int
    shared_bytes: int
    written: int
    """The elements in a pack of the columns."""


class _Gather(NamedTuple):
    """How a row of a tile's windows reads its pixels from shared memory."""

    taps_down: int
    taps_across: int
    dilation_down: int
    dilation_across: int
    stride: int
    planes: int
    depth: int

    def lengths(self) -> tuple[int, int, int, int]:
        """Of an element, a row of taps, a channel and a window."""
        taps = self.taps_down * self.taps_across
        return 1, self.taps_across, taps, taps * self.planes * self.depth

    def steps(self, row_pitch: Any, plane_pitch: Any) -> tuple[Any, ...]:
        """What the start of each of those adds to the address. The pitches may be arrays."""
        tap, tap_row = self.dilation_across * self.depth, self.dilation_down * row_pitch
        channel = plane_pitch if self.depth == 1 else 1
        return (
            tap,
            tap_row - self.taps_across * tap,
            channel - self.taps_down * tap_row,
            self.stride * self.depth - self.planes * self.depth * channel,
        )


@functools.lru_cache(maxsize=1024)
def _pitches(
    gather: _Gather, rows: int, row_length: int, lead: int, written: int, itemsize: int
) -> tuple[int, int]:
    """Of rows and planes: the smallest with which a few warps meet the fewest bank conflicts.

    They are found by trial, as no rule suits all windows. Odd pitches, for one, leave up to five
    threads on a bank where the best have one or two.
    """
    unit = ceil_div(_BANK_BYTES, itemsize)
    spare = unit * np.arange(_BANKS)
    row_pitch = ceil_div(row_length, unit) * unit + spare[:, None]
    plane_pitch = rows * row_pitch + (spare if gather.planes > 1 else 0)
    fits = gather.planes * plane_pitch * itemsize <= min(2 * _TILE_BYTES, SHARED_BYTES)
    row_pitch, plane_pitch = np.broadcast_to(row_pitch, fits.shape)[fits], plane_pitch[fits]

    # [pitches, read, thread]
    packs = np.arange(4 * _WARP * written).reshape(-1, _WARP, written)
    elements = packs.swapaxes(1, 2).reshape(-1, _WARP)
    steps = gather.steps(row_pitch[:, None, None], plane_pitch[:, None, None])
    terms = (elements // n * step for n, step in zip(gather.lengths(), steps, strict=True))
    words = np.sort(np.asarray(sum(terms, lead) * itemsize // _BANK_BYTES, np.int32))
    reads = np.arange(words.size // _WARP).reshape(len(words), -1, 1)
    distinct = np.diff(words, prepend=-1) != 0  # threads that want the same word share it
    queues = np.bincount((reads * _BANKS + words % _BANKS)[distinct], minlength=words.size)
    turns = queues.reshape(words.shape).max(axis=2).sum(axis=1)
    best = np.lexsort((plane_pitch, turns))[0]
    return int(row_pitch[best]), int(plane_pitch[best])


@functools.lru_cache(maxsize=1024)
def _plan(
    down: Axis, across: Axis, all_planes: int, depth: int, itemsize: int, pack: int
) -> _Tile | None:
    """The largest tile that fits in shared memory, if any does."""
    planes, window_columns = all_planes, across.windows
    window_rows = ceil_div(down.windows, ceil_div(down.windows, _TILE_ROWS))
    taps = down.taps * across.taps
    window_length = all_planes * depth * taps
    column_unit = 8 // math.gcd(8, window_length)
    while True:
        rows = down.span(window_rows)
        row_packs = ceil_div(across.span(window_columns) * depth + pack - 1, pack)
        read_bytes = planes * rows * row_packs * pack * itemsize
        line_length = window_columns * planes * depth * taps
        if read_bytes <= _TILE_BYTES and window_rows * line_length * itemsize <= _WRITTEN_BYTES:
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

    unbroken = window_length * (1 if planes < all_planes else across.windows)
    written = math.gcd(PACK_BYTES // itemsize, unbroken)
    # A dilation or stride that is never taken may be of any size.
    dilations = [axis.dilation if axis.taps > 1 else 1 for axis in (down, across)]
    stride = across.stride if window_columns > 1 else 1
    gather = _Gather(down.taps, across.taps, dilations[0], dilations[1], stride, planes, depth)
    lead = -across.before * depth % pack
    pitches = _pitches(gather, rows, row_packs * pack, lead, written, itemsize)
    counts = (
        ceil_div(all_planes, planes),
        ceil_div(across.windows, window_columns),
        ceil_div(down.windows, window_rows),
    )
    divisors = divisor_fields(*counts, rows, row_packs, *gather.lengths()[2:])
    tile = struct(*divisors, planes, window_rows, window_columns, *pitches, *gather.steps(*pitches))
    # Every warp gets as much to do, since a block holds its place until the last has finished.
    warps = ceil_div(line_length, written * _WARP)
    threads = _WARP * ceil_div(warps, ceil_div(warps * _WARP, _TILE_THREADS))
    threads = max(threads, _LEAST_THREADS)
    return _Tile(tile, math.prod(counts), threads, planes * pitches[1] * itemsize, written)


def _direct_pack(x: Tensor, cols: Tensor, across: Axis, depth: int) -> int:
    """The widest pack of neighbouring pixels that a row of taps takes whole."""
    if depth != _RGB or across.dilation > 1:
        return shared_pack(x, cols, across)
    pack = pack_width(x, across.pixels, across.taps, across.stride, across.before)
    return pack if pack * x.itemsize == PACK_BYTES else 1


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
    pack, read = _direct_pack(x, cols, across, depth), pack_width(x, across.pixels * depth)
    whole = pack * x.itemsize == PACK_BYTES
    tile = None if whole else _plan(down, across, planes, depth, x.itemsize, read)

    if tile is None:
        together = depth if whole else 1
        threads = cols.numel() // (pack * together)
        _DIRECT_KERNEL.launch(
            (WORDS[x.itemsize], pack, together),
            ceil_div(threads, THREADS),
            *(x, cols, threads, axis_struct(down), axis_struct(across.in_packs(pack))),
            *(divisor(channels // together), strides_struct(x, pack * together)),
            extent=extent(x, cols, down, across),
        )
    else:
        _TILED_KERNEL.launch(
            (WORDS[x.itemsize], read, tile.written),
            images * tile.blocks_an_image,
            *(x, cols, axis_struct(down), axis_struct(across), planes, depth, tile.struct),
            extent=extent(x, cols, down, across),
            threads=tile.threads,
            shared=tile.shared_bytes,
        )
    return cols
