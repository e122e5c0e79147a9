"""A ResNet's stem in one kernel, which never writes the convolution's result."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsm.ops._gemm import empty_nhwc, has_tensor_cores
from tsm.ops._gemm_launch import DTYPES, card_of
from tsm.ops._runtime import SCALARS, WHOLE_PACKS, Kernel, ceil_div, divisor_fields, struct

CHANNELS, THREADS = 64, 128
SHARED_BYTES = 4 * 64 * 128 + 16 * 264 * 8
HEADERS = "tensor_cores", "columns", "pixel_products", "stem_band"
_POOLED_A_STRIP, _PANEL_PACKS = 63, 4 * 64 * 8
_PANELS = Kernel("pooled_stem", "stem_panels", [(SCALARS[t],) for t in DTYPES], headers=HEADERS)
_KERNEL = Kernel(
    "pooled_stem",
    "pooled_stem",
    [(SCALARS[source], SCALARS[dtype]) for source in WHOLE_PACKS for dtype in DTYPES],
    SHARED_BYTES,
    HEADERS,
)


def suits_bands(weight: Tensor, dtype: torch.dtype) -> bool:
    return len(weight) == CHANNELS and has_tensor_cores(weight.device, dtype)


def stem_panels(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """float32 weights `[64, 3, 7, 7]`, as the kernels take them."""
    panels, arguments = weight.new_empty(8 * _PANEL_PACKS, dtype=dtype), (weight.contiguous(), bias)
    _PANELS.launch(
        (SCALARS[dtype],), _PANEL_PACKS // THREADS, *arguments, panels, extent=0, threads=THREADS
    )
    return panels


class Bands(NamedTuple):
    """How a batch of frames is shared out among blocks."""

    blocks: int
    strips: int
    plan: np.void
    extent: int

    @classmethod
    def of(cls, frames: Tensor, blocks_a_processor: int) -> "Bands":
        count, _, height, width = frames.shape
        lines, columns = pooled_size(frames)
        strips = ceil_div(max(columns - 1, 1), _POOLED_A_STRIP)
        at_once = blocks_a_processor * card_of(frames.device).processors
        band = _band_lines(count * strips, lines, at_once)
        bands = ceil_div(lines, band)
        plan = struct(*divisor_fields(strips, bands), band, height, width, *frames.stride())
        stored = frames.untyped_storage().nbytes() // frames.itemsize
        pooled = count * strips * lines * 64 * CHANNELS
        blocks = count * strips * bands
        return cls(blocks, strips, plan, max(stored, pooled, blocks * 8 * _PANEL_PACKS))

    def launch(
        self, kernel: Kernel, variant: tuple[str, ...], *args: Any, early: bool = False
    ) -> None:
        kernel.launch(
            variant,
            self.blocks,
            *args,
            self.plan,
            extent=self.extent,
            threads=THREADS,
            shared=kernel.max_shared,
            early=early,
        )


def pooled_size(frames: Tensor) -> tuple[int, int]:
    return ceil_div(frames.shape[2], 4), ceil_div(frames.shape[3], 4)


@functools.lru_cache(maxsize=1024)
def _band_lines(strips: int, lines: int, blocks_at_once: int) -> int:
    """Long bands leave the last wave half empty, and each band takes two lines' time to start."""

    def time(band: int) -> int:
        return ceil_div(strips * ceil_div(lines, band), blocks_at_once) * (band + 2)

    return min(range(1, lines + 1), key=time)


class PooledStem:
    """max_pool2d(relu(conv2d(frames, weight, bias, 2, 3)), 3, 2, 1), as packed NHWC in `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._panels = stem_panels(weight, bias.contiguous(), dtype)

    def __call__(self, frames: Tensor) -> Tensor:
        out = empty_nhwc(frames, CHANNELS, pooled_size(frames), self._panels.dtype)
        variant = SCALARS[frames.dtype], SCALARS[out.dtype]
        Bands.of(frames, 3).launch(_KERNEL, variant, frames, self._panels, out, early=True)
        return out
