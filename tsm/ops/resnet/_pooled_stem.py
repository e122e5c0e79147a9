"""A ResNet's stem for inference in one kernel, which never writes the convolution's result."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from tsm.ops._gemm_launch import DTYPES, as_panels, card_of
from tsm.ops._runtime import SCALARS, WHOLE_PACKS, Kernel, ceil_div, divisor_fields, struct

_POOLED_A_STRIP, _BLOCKS_AT_ONCE = 63, 3
_SHARED_BYTES = 4 * 64 * 128 + 16 * 264 * 8
_KERNEL = Kernel(
    "pooled_stem",
    "pooled_stem",
    [(SCALARS[source], SCALARS[dtype]) for source in WHOLE_PACKS for dtype in DTYPES],
    _SHARED_BYTES,
    headers=("tensor_cores", "columns"),
)


class PooledStem:
    """max_pool2d(relu(conv2d(frames, weight, bias, 2, 3)), 3, 2, 1), as packed NHWC in `dtype`."""

    CHANNELS = 64

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        taps = pad(weight.cpu().movedim(1, 3), (0, 1, 0, 1, 0, 1))
        taps[:, 3, 3, 3] = bias.cpu()
        # A thread sums rows that lie eight apart, and writes neighbouring channels.
        rows = taps.flatten(1).unflatten(0, (4, 8, 2)).transpose(1, 2).flatten(0, 2)
        self._weights = as_panels(rows.to(dtype)).contiguous().to(weight.device)

    def __call__(self, frames: Tensor) -> Tensor:
        count, _, height, width = frames.shape
        lines, columns = ceil_div(height, 4), ceil_div(width, 4)
        out = self._weights.new_empty(count, lines, columns, self.CHANNELS).permute(0, 3, 1, 2)
        strips = ceil_div(max(columns - 1, 1), _POOLED_A_STRIP)
        band = _band_lines(count * strips, lines, card_of(frames.device).processors)
        bands = ceil_div(lines, band)
        _KERNEL.launch(
            (SCALARS[frames.dtype], SCALARS[out.dtype]),
            count * strips * bands,
            *(frames, self._weights, out),
            struct(*divisor_fields(strips, bands), band, height, width, *frames.stride()),
            extent=max(out.numel(), frames.untyped_storage().nbytes() // frames.itemsize),
            threads=128,
            shared=_SHARED_BYTES,
            early=True,
        )
        return out


@functools.lru_cache(maxsize=1024)
def _band_lines(strips: int, lines: int, processors: int) -> int:
    """Long bands leave the last wave half empty, and each band takes two lines' time to start."""

    def time(band: int) -> int:
        return ceil_div(strips * ceil_div(lines, band), _BLOCKS_AT_ONCE * processors) * (band + 2)

    return min(range(1, lines + 1), key=time)
