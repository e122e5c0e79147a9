"""Captures CUDA graphs from inside a program that is not expecting it."""

import functools
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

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
