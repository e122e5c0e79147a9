"""How the benchmarks measure."""

import functools
import statistics
import time
from collections.abc import Callable
from importlib import import_module

import torch


def environment() -> str:
    return (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"CuPy {import_module('cupy').__version__}"
    )


@functools.cache
def _filler() -> torch.Tensor:
    return torch.empty(2**29, dtype=torch.uint8, device="cuda")


def gpu_microseconds(run: Callable[[], object], repeats: int = 25) -> float:
    """The median time on the GPU, from a cold L2 cache."""
    run()
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(repeats)]
    for start, end in events:
        torch.cuda._sleep(4_000_000)  # about 2 ms, for the host to queue all of `run`
        _filler().zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events)


def wall_microseconds(run: Callable[[], object], calls: int, repeats: int = 7) -> float:
    """The median time a call in a run of calls: the host's or the GPU's, whichever is more."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(times[1:])
