"""The geometry of sliding windows, which im2col and col2im share."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsm.errors import ArgumentError
from tsm.ops._checks import check_int
from tsm.ops._dispatch import memory_format_of
from tsm.ops._runtime import ceil_div, divisor_fields, pack_width, struct

Sizes = int | Sequence[int]

Geometry = Sequence[int]
"""Both axes' fields in one flat list, which is how a torch op can take them."""


class Axis(NamedTuple):
    """Windows along one side of an image, which is padded `before` and `after`."""

    pixels: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def padded(self) -> int:
        """Not a property, which torch 2.10 cannot compile."""
        return self.before + self.pixels + self.after

    @property
    def windows(self) -> int:
        return (self.padded() - self.span()) // self.stride + 1

    def span(self, windows: int = 1) -> int:
        """The pixels from the first tap of some neighbouring windows to the last."""
        return (windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def in_packs(self, pack: int) -> "Axis":
        pixels, taps, stride, _, before, after = (length // pack for length in self)
        return Axis(pixels, taps, stride, self.dilation, before, after)


def axes(geometry: Geometry) -> tuple[Axis, Axis]:
    """Down and across."""
    return Axis(*geometry[:6]), Axis(*geometry[6:])


def checked_pair(name: str, value: Sizes, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(values) != 2:
        raise ArgumentError(f"{name} must be a number or (height, width), got {value!r}")
    for each in values:
        check_int(name, each, least)
    return values


def checked_geometry(
    size: Sequence[int], kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    if not isinstance(padding, (tuple, list)) or len(padding) == 2:
        before = after = checked_pair("padding", padding, 0)
    elif len(padding) == 4:
        before, after = (checked_pair("padding", half, 0) for half in (padding[:2], padding[2:]))
    else:
        raise ArgumentError(
            f"padding must be a number, (h, w) or (top, left, bottom, right), got {padding!r}"
        )
    pairs = (
        size,
        checked_pair("kernel_size", kernel_size, 1),
        checked_pair("stride", stride, 1),
        checked_pair("dilation", dilation, 1),
        before,
        after,
    )
    geometry = [pair[side] for side in (0, 1) for pair in pairs]
    down, across = axes(geometry)
    if down.span() > down.padded() or across.span() > across.padded():
        raise ArgumentError(
            f"kernel_size={kernel_size} with dilation={dilation} does not fit "
            f"an image that is {down.padded()}x{across.padded()} with its padding"
        )
    return geometry


@functools.lru_cache(maxsize=1024)
def axis_struct(axis: Axis) -> np.void:
    """The header's `Axis`."""
    lengths = (axis.pixels, axis.windows, axis.taps, axis.stride, axis.dilation)
    return struct(*divisor_fields(*lengths), axis.before)


def shared_pack(images: Tensor, cols: Tensor, across: Axis) -> int:
    """The widest pack whose elements lie side by side in both the images and the columns."""
    if memory_format_of(images) == torch.channels_last or across.dilation > 1:
        return 1
    lengths = (across.pixels, across.taps, across.stride, across.before)
    return pack_width(images, pack_width(cols, *lengths))


def extent(images: Tensor, cols: Tensor, down: Axis, across: Axis) -> int:
    """A bound on the kernels' indices, which may lie in the padding."""
    padded = images.shape[0] * images.shape[1] * down.padded() * across.padded()
    return max(cols.numel(), padded, *down, *across)


def strides_struct(images: Tensor, pack: int = 1) -> np.void:
    """The header's `ImageStrides`, in packs."""
    return struct(*(ceil_div(stride, pack) for stride in images.stride()))


def halved(length: int, unit: int = 8) -> int:
    """About half of a tile's length, in units that start every tile on a pack's boundary."""
    return min(length, unit * ceil_div(length, 2 * unit))
