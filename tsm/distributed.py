"""The processes that torchrun starts. Without it, everything here serves a single one.

They talk through gloo on the host, so that agreeing never waits for a GPU.
"""

import atexit
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from tsm.device import choose_device
from tsm.errors import ArgumentError, Stopped, TSMError
from tsm.files import locked, require_unused

# One process may be at a day's recording, or at the cache, for hours. One that dies is noticed.
PATIENCE = timedelta(days=7)

Result = TypeVar("Result")


def join(device_name: str | None) -> torch.device:
    """Meets the other processes, and returns this one's device."""
    device = choose_device(device_name)
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        return device
    if device.type == "cuda":
        if device.index is not None and int(os.environ["LOCAL_WORLD_SIZE"]) > 1:
            raise ArgumentError(
                f"every process would take {device}; choose GPUs with CUDA_VISIBLE_DEVICES"
            )
        device = choose_device(f"cuda:{device.index or os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)
    return device


def rank() -> int:
    return distributed.get_rank() if _joined() else 0


def processes() -> int:
    return distributed.get_world_size() if _joined() else 1


def everyone(work: Callable[[], Result]) -> list[Result]:
    """Each process's result of `work`. If one fails or is stopped, all raise, so none waits."""
    if not _joined():
        return [work()]
    outcome: object
    try:
        outcome = work()
    except (TSMError, OSError, Stopped) as error:
        outcome = error
    outcomes: list[Any] = [None] * processes()
    distributed.all_gather_object(outcomes, outcome, _host_group())
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def first_only(work: Callable[[], Result]) -> Result:
    """The first process does `work`, such as writing, and all get the result."""
    results: list[Any] = everyone(lambda: work() if rank() == 0 else None)
    return results[0]


@contextmanager
def new_folder(folder: Path | None) -> Iterator[None]:
    """Claims an unused folder, if one is given, for as long as it is written."""

    def claim() -> None:
        if folder:
            ending.enter_context(locked(folder))
            require_unused(folder)

    with ExitStack() as ending:
        first_only(claim)
        yield


def parallel(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model) if _joined() else model


def share_buffers(model: nn.Module) -> None:
    """Each process has its own BatchNorm statistics, but all must score the model that is saved."""
    if _joined():
        for buffer in model.buffers():
            distributed.broadcast(buffer, 0)


def _joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@functools.cache
def _host_group() -> Any:
    return distributed.new_group(backend="gloo", timeout=PATIENCE)
