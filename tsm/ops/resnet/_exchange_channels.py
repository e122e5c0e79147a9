"""One step of the causal shift, for inference: a frame's first channels swap with a cache's."""

import torch
from torch import Tensor

from tsm.ops._runtime import (
    FLOAT_WORD_PACKS,
    THREADS,
    WORDS,
    Kernel,
    ceil_div,
    divisor,
    pack_width,
    packed_nhwc,
)

_KERNEL = Kernel("exchange_channels", "exchange_channels", FLOAT_WORD_PACKS)


def reference(x: Tensor, cache: Tensor | None, width: int) -> tuple[Tensor, Tensor]:
    """The shifted frames and the next cache, which holds `width` channels."""
    moving = x[:, :width]
    arriving = torch.zeros_like(moving) if cache is None else cache
    return torch.cat([arriving, x[:, width:]], 1), moving.clone()


def exchange_channels(x: Tensor, cache: Tensor | None, width: int) -> tuple[Tensor, Tensor]:
    """As `reference`, in one launch where that takes three."""
    x, cache = packed_nhwc(x), None if cache is None else packed_nhwc(cache)
    frames, channels, *sides = x.shape
    out, next_cache = torch.empty_like(x), x.new_empty(frames, *sides, width).permute(0, 3, 1, 2)
    pack = pack_width(x, channels, width)
    count = x.numel() // pack
    _KERNEL.launch(
        (WORDS[x.itemsize], pack),
        ceil_div(count, THREADS),
        *(x, cache, out, next_cache, count, divisor(channels // pack), width // pack),
        extent=x.numel(),
    )
    return out, next_cache
