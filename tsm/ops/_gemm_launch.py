"""Lays the tensor cores' products over the GPU in tiles, and launches them."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsm.errors import ArgumentError
from tsm.ops._runtime import (
    SCALARS,
    Kernel,
    Variant,
    ceil_div,
    divisor_fields,
    has_launch_options,
    has_wgmma,
    struct,
)
from tsm.ops._temporal_shift import Groups

DTYPES = (torch.float16, torch.bfloat16)
PACK, STEP, MAX_TAPS = 8, 64, 8


class Tile(NamedTuple):
    """The template arguments of `Tile` in kernels/tensor_cores.cuh."""

    groups: int
    down: int
    columns: int
    stages: int

    @property
    def rows(self) -> int:
        return STEP * self.groups * self.down

    def shared_bytes(self, steps: int = 2**31) -> int:
        return min(steps, self.stages) * (self.rows + self.columns) * STEP * 2


class Window(NamedTuple):
    """Each field is down and across. The result's size says how far the windows go."""

    taps: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)

    @classmethod
    def of(cls, conv: Any) -> "Window":
        return cls(tuple(conv.weight.shape[2:]), conv.stride, conv.dilation, conv.padding)

    def fits(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """How often, with as much padding after an image as before it."""
        return tuple(
            (pixels + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for pixels, taps, stride, dilation, padding in zip(size, *self, strict=True)
        )


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def fields(self) -> list[int]:
        return [self.strides[dim] // PACK for dim in (0, 2, 3)]

    @property
    def extent(self) -> int:
        return max(size * stride for size, stride in zip(*self, strict=True))


class _Launch(NamedTuple):
    tile: Tile
    blocks: int
    steps: int
    extent: int
    plan: np.void
    parts: int = 1
    """The blocks that share a tile's sum. Each takes `steps` steps."""

    @property
    def shared_bytes(self) -> int:
        if self.parts == 1:
            return self.tile.shared_bytes(self.steps)
        return self.tile.shared_bytes() + (self.parts - 1) * self.tile.rows * self.tile.columns * 4


_NOTHING = Layout((0, 0, 0, 0), (0, 0, 0, 0))
# Chosen on Hopper, over the shapes of ResNet-18 and ResNet-50.
_SQUARE, _WIDE, _TALL = Tile(2, 1, 128, 3), Tile(2, 1, 256, 4), Tile(1, 2, 64, 3)
_SHORT, _DEEP = Tile(1, 1, 128, 3), Tile(1, 1, 128, 6)
_SHALLOW, _SMALL = Tile(1, 1, 64, 4), Tile(1, 1, 64, 6)
TILES = [_SQUARE, _WIDE, _TALL, _SHORT, _DEEP, _SHALLOW, _SMALL]
TILES_OVER_ROWS = [_SQUARE, _WIDE, _SMALL]
_MOST_PARTS, _STEPS_A_PART = 4, 8


def _kernel(name: str, tiles: list[Tile], *modes: Variant) -> Kernel:
    variants = [(SCALARS[t], *mode, *tile) for t in DTYPES for mode in modes for tile in tiles]
    shared = max(tile.shared_bytes() for tile in tiles)
    return Kernel(name, name, variants, shared, headers=("tensor_cores", "columns", "parts"))


GEMM = _kernel("gemm", TILES, ("FORWARD",), ("BACKWARD",))
OVER_ROWS = _kernel("gemm_over_rows", TILES_OVER_ROWS, ())


class Card(NamedTuple):
    generation: int
    processors: int
    shared_bytes: int
    has_wgmma: bool
    has_clusters: bool = False

    def holds(self, shared_bytes: int) -> bool:
        return shared_bytes <= self.shared_bytes


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # the tests' emulator
        return Card(9, 2, 227 * 1024, True, True)
    found: Any = torch.cuda.get_device_properties(device)
    sizes = found.multi_processor_count, found.shared_memory_per_block_optin
    is_hopper = has_wgmma(device)
    return Card(found.major, *sizes, is_hopper, is_hopper and has_launch_options(device))


def layout_of(x: Tensor | None) -> Layout:
    return _NOTHING if x is None else Layout(x.shape, x.stride())


def run(kernel: Kernel, mode: Variant, launch: _Launch, x: Tensor, *tensors: Tensor | None) -> None:
    tile, blocks, _, extent, plan, parts = launch
    kernel.launch(
        (SCALARS[x.dtype], *mode, *tile),
        blocks,
        *(x, *tensors, plan),
        extent=extent,
        threads=128 * tile.groups,
        shared=launch.shared_bytes,
        early=True,
        cluster=parts,
    )


def shift_fields(shift: Groups) -> tuple[int, ...]:
    return *(end // PACK for end in shift.ends), *shift.steps


def _gather_fields(
    x: Layout, out: Layout, window: Window, shift: Groups, segments: int
) -> Iterator[int]:
    """`Rows` and `Columns`."""
    (frames, _, height, width), (down, across), packs = out.shape, window.taps, x.shape[1] // PACK
    yield from (*divisor_fields(width, height, segments), frames * height * width)
    yield from (*divisor_fields(packs, across), down, down * across * packs, *x.shape[2:])
    yield from (*window.stride, *window.dilation, *window.padding)
    yield from (*x.fields, *shift_fields(shift))


def _reach(x: Layout, out: Layout, window: Window) -> int:
    """A bound on the offsets of taps, which may lie far out in the padding."""
    sides = zip(out.shape[2:], x.strides[2:], *window, strict=True)
    return x.extent + sum(
        pitch * (size * stride + taps * abs(dilation) + abs(padding))
        for size, pitch, taps, stride, dilation, padding in sides
    )


def _choose_tile(rows: int, columns: int, steps: int, card: Card) -> Tile:
    def waves(tile: Tile) -> float:
        return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) / card.processors

    # With a block or less for each processor, the time goes into the bytes that one block reads.
    if waves(_DEEP) <= 1 < waves(_SMALL) and card.holds(_DEEP.shared_bytes()):
        return _DEEP
    if waves(_SMALL) <= 2:
        return _SMALL
    if columns <= STEP:
        return _SHALLOW if waves(_SHALLOW) <= 3 else _TALL
    if steps <= 2 or waves(_SQUARE) <= 2:  # more blocks on a processor hide each other's waiting
        return _SHORT
    is_long = steps > 8 and columns % _WIDE.columns == 0 and waves(_WIDE) > 2
    return _WIDE if is_long and card.holds(_WIDE.shared_bytes()) else _SQUARE


def _choose_parts(tiles: int, steps: int, card: Card) -> int:
    usable = card.processors * 7 // 8  # a cluster needs neighbours, which leaves a few over
    return max(min(_MOST_PARTS, usable // tiles, steps // _STEPS_A_PART), 1)


def _choose_over_rows(height: int, width: int, card: Card) -> tuple[Tile, int]:
    """A tile, and the blocks that run at once."""
    if min(height, width) <= STEP:
        return _SMALL, 2 * card.processors
    if width % _WIDE.columns == 0 and card.holds(_WIDE.shared_bytes()):
        return _WIDE, card.processors
    return _SQUARE, 2 * card.processors


@functools.lru_cache(maxsize=4096)
def plan_gemm(
    x: Layout,
    side: Layout,
    skip: Layout,
    out: Layout,
    weight: tuple[int, ...],
    window: Window,
    shift: Groups,
    unshift: Groups,
    relu: bool,
    has_fixed_weights: bool,
    card: Card,
) -> _Launch:
    frames, outputs, height, width = out.shape
    columns, rows = window.taps[0] * window.taps[1] * x.shape[1], frames * height * width
    halved = frames, outputs, ceil_div(height, 2), ceil_div(width, 2)
    if (
        (x.shape[0], *weight) != (frames, outputs, columns + side.shape[1])
        or skip.shape not in (_NOTHING.shape, out.shape, halved)
        or side.shape not in (_NOTHING.shape, (frames, side.shape[1], height, width))
        or columns % (STEP if side.shape[1] else PACK)
    ):
        raise ArgumentError(
            f"a block's layers do not fit: weights {list(weight)} meet the input {list(x.shape)} "
            f"and the skip {list(max(skip.shape, side.shape))}"
        )
    steps = ceil_div(weight[1], STEP)
    tile = _choose_tile(rows, outputs, steps, card)
    column_tiles = ceil_div(outputs, tile.columns)
    tiles = ceil_div(rows, tile.rows) * column_tiles
    # A cluster's launch takes more Python, so it is for inference, which replays graphs.
    may_part = has_fixed_weights and tile == _SMALL and card.has_clusters
    parts = _choose_parts(tiles, steps, card) if may_part else 1
    steps = ceil_div(steps, parts)
    plan = struct(
        *_gather_fields(x, out, window, shift, max(shift.num_segments, unshift.num_segments)),
        *(*divisor_fields(column_tiles, parts), steps, outputs // PACK, side.shape[1] // PACK),
        *(skip.shape != out.shape, relu, has_fixed_weights),
        *(*side.fields, *skip.fields, *out.fields, *shift_fields(unshift)),
    )
    weights = column_tiles * tile.columns * weight[1]
    extent = max(_reach(x, out, window), side.extent, skip.extent, out.extent, weights)
    return _Launch(tile, tiles * parts, steps, extent, plan, parts)


@functools.lru_cache(maxsize=4096)
def plan_over_rows(
    left: Layout,
    x: Layout,
    window: Window,
    shift: Groups,
    centred: bool,
    summed: bool,
    card: Card,
) -> tuple[_Launch, tuple[int, int]]:
    height, width = left.shape[1], window.taps[0] * window.taps[1] * x.shape[1]
    all_steps = ceil_div(left.shape[0] * left.shape[2] * left.shape[3], STEP)
    tile, blocks = _choose_over_rows(height, width, card)
    down, across = ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    # A band writes as much as it reads in a few steps, so a shorter one would not pay.
    steps = max(ceil_div(all_steps, max(blocks // (down * across), 1)), min(all_steps, 4))
    bands, size = ceil_div(all_steps, steps), height * (width + summed)
    plan = struct(
        *_gather_fields(x, left, window, shift, shift.num_segments),
        *(*left.fields, *divisor_fields(across, down), height // PACK, steps, centred, summed),
    )
    extent = max(_reach(x, left, window), left.extent, bands * size)
    return _Launch(tile, bands * down * across, steps, extent, plan), (bands, size)


def in_line_order(weight: Tensor) -> Tensor:
    """The rows as the header's `channel_in` orders them."""
    return weight.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2).flatten(0, 3)


def as_panels(matrix: Tensor) -> Tensor:
    """`[down, across, 64 * 64]` on the host: its panels as they lie in shared memory."""
    packs = matrix.cpu().reshape(len(matrix) // STEP, STEP, -1, STEP // PACK, PACK).transpose(1, 2)
    line = torch.arange(STEP, device="cpu")[:, None]
    return packs[:, :, line, line[:PACK].T ^ line % PACK].flatten(2)
