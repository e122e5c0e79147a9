"""Captures CUDA graphs from inside a program that is not expecting it."""

import functools
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tsm.ops._runtime import unpooled_stream

_ONE_AT_A_TIME = threading.RLock()
_SPARE_STREAMS: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


def own_stream(owner: object) -> torch.cuda.Stream:
    """To capture on. Freeing a graph frees its stream's cuBLAS workspace, whoever else uses it."""
    with _ONE_AT_A_TIME:
        spare = _SPARE_STREAMS[torch.cuda.current_device()]
        stream = spare.pop() if spare else unpooled_stream()
    weakref.finalize(owner, spare.append, stream)
    return stream


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """For a second branch of whichever graph is being captured."""
    with torch.cuda.device(device):
        return unpooled_stream()


class SideWork:
    """Work that nothing waits for. On a `stream` of its own, it fills the gaps of the main one."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._stream = stream
        self._running: Callable[[], Tensor] | None = None

    def start(self, work: Callable[[], Tensor]) -> Tensor:
        """Its result is ready after `join`."""
        if self._stream is None:
            return work()
        self.join()
        self._running = work  # and with it its inputs, whose memory the main stream would reuse
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            return work()

    def join(self) -> None:
        if self._stream and self._running:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._running = None


@contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any = None
) -> Iterator[None]:
    """Other threads may go on using CUDA, as a DataLoader's does to pin memory."""
    collects = gc.isenabled()
    gc.disable()  # freeing some other graph would end the capture
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with _ONE_AT_A_TIME, torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
    finally:
        if collects:
            gc.enable()
    torch.cuda.current_stream().wait_stream(stream)
