"""Worker processes, as many as the CPUs that this process may use."""

import gc
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from tsm.errors import TSMError

Item = TypeVar("Item")
Result = TypeVar("Result")


def allowed_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs left by the affinity mask (SLURM, taskset) and by a container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
        except OSError:
            continue
        if quota.isdigit():
            cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


def start_worker(_: int) -> None:
    # A collection writes to every object, which would copy the parent's memory into each worker.
    gc.freeze()


def map_unordered(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int | None, chunk: int = 1
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result. A DataLoader is the pool: its workers end with their parent."""
    chunks = math.ceil(len(items) / chunk)
    workers = min(allowed_cpus() if workers is None else workers, chunks if chunks > 1 else 0)
    pool: DataLoader[Any] = DataLoader(
        items,  # type: ignore[arg-type]
        chunk,
        collate_fn=partial(_work_through, work),
        num_workers=workers,
        worker_init_fn=start_worker,
        in_order=not workers,
    )
    for results in surviving(pool):
        if isinstance(results, TSMError):
            raise results
        yield from results


def surviving(loader: DataLoader[Any]) -> Iterator[Any]:
    """Iterates, and explains the death of a worker."""
    try:
        yield from loader
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise TSMError(
            f"a worker process died, most likely for lack of memory or of room in /dev/shm "
            f"({str(error).strip()}); lower --data.workers, or give a container --shm-size 8g"
        ) from None


def _work_through(
    work: Callable[[Item], Result], items: list[Item]
) -> list[tuple[Item, Result]] | TSMError:
    try:
        return [(item, work(item)) for item in items]
    except TSMError as error:
        # DataLoader would bury the message in the worker's traceback.
        return error
