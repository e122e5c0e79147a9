"""The causal shift a frame at a time: the channels that move wait in caches for the next frame."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from tsm.models.shift import GatedShift, Layout, Shifted, ShiftedConv2d, layout_of
from tsm.models.twin import twin
from tsm.ops._temporal_shift import as_images, from_images, group_ends
from tsm.ops.resnet._exchange_channels import exchange_channels, reference

# Not in the modules, so that one network serves any number of streams and threads.
_CACHES: ContextVar[tuple[Iterator[Tensor], list[Tensor]]] = ContextVar("caches")


class CachedShift(nn.Module):
    def __init__(self, layout: Layout, shift_ratio: float, fused: bool) -> None:
        super().__init__()
        self.width, _ = group_ends(layout.channels, shift_ratio)
        self.channel_dim, self.fused = layout.channel_dim, fused

    def forward(self, x: Tensor) -> Tensor:
        given, kept = _CACHES.get()
        exchange = exchange_channels if self.fused else reference
        is_images = (x.dim(), self.channel_dim) == (4, 1)  # even a view takes the host some time
        images = x if is_images else as_images(x, self.channel_dim)
        out, cache = exchange(images, next(given, None), self.width)
        kept.append(cache)
        return out if is_images else from_images(out, x, self.channel_dim)


def with_cached_shifts(backbone: nn.Module, fused: bool = False) -> nn.Module:
    """A twin that takes one frame of each stream, within `exchanging`."""
    backbone = twin(backbone)
    for layer in list(backbone.modules()):
        if isinstance(layer, ShiftedConv2d | Shifted) and (layout := layout_of(layer)):
            owner = layer.shift if isinstance(layer.shift, GatedShift) else layer
            owner.add_module("shift", CachedShift(layout, owner.shift.shift_ratio, fused).eval())
    return backbone


@contextmanager
def exchanging(caches: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Hands the shifts their caches, none at a stream's start, and collects the next ones."""
    kept: list[Tensor] = []
    token = _CACHES.set((iter(caches), kept))
    try:
        yield kept
    finally:
        _CACHES.reset(token)
