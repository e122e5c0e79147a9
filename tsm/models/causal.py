"""The causal shift a frame at a time: the channels that move wait in caches for the next frame."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from tsm.models.shift import ShiftedConv2d
from tsm.models.twin import twin
from tsm.ops._temporal_shift import group_ends
from tsm.ops.resnet._exchange_channels import exchange_channels, reference

# Not in the modules, so that one network serves any number of streams and threads.
_CACHES: ContextVar[tuple[Iterator[Tensor], list[Tensor]]] = ContextVar("caches")


class CachedShift(nn.Module):
    def __init__(self, channels: int, shift_ratio: float, fused: bool) -> None:
        super().__init__()
        self.width, _ = group_ends(channels, shift_ratio)
        self.fused = fused

    def forward(self, x: Tensor) -> Tensor:
        given, kept = _CACHES.get()
        exchange = exchange_channels if self.fused else reference
        out, cache = exchange(x, next(given, None), self.width)
        kept.append(cache)
        return out


def with_cached_shifts(backbone: nn.Module, fused: bool = False) -> nn.Module:
    """A twin that takes one frame of each stream, within `exchanging`."""
    backbone = twin(backbone)
    for conv in list(backbone.modules()):
        if isinstance(conv, ShiftedConv2d):
            shift = CachedShift(conv.in_channels, conv.shift.shift_ratio, fused)
            conv.add_module("shift", shift.eval())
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
