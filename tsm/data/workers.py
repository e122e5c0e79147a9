"""Worker processes, and the CPUs and the shared memory that they have."""

import ctypes
import gc
import logging
import math
import multiprocessing
import os
import platform
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from tsm.errors import TSMError

log = logging.getLogger(__name__)

MAX_DEFAULT_WORKERS = 16
# Two are queued for each; the third stands for those in use and for larger frames.
BATCHES_A_WORKER = 3
FAREWELL_SECONDS = 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h
SHARED_MEMORY = Path("/dev/shm")
ENLARGE = "enlarge it, in Docker with --shm-size 8g"
MORE_ROOM = f"{ENLARGE}, or lower --data.workers (0 needs none)"
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}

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


def default_workers(batches: int, batch_bytes: int) -> int:
    """As many as there are CPUs and batches for, and room in shared memory."""
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine
    wanted = max(min(allowed_cpus() // sharers - 1, batches - 1, MAX_DEFAULT_WORKERS), 0)
    free = _free_shared_bytes() / sharers
    workers = int(min(wanted, free / (BATCHES_A_WORKER * batch_bytes)))
    if workers < wanted:
        log.warning(
            "%s has %d MB free, which is room for %d of %d workers; %s.",
            *(SHARED_MEMORY, free / 1e6, workers, wanted, ENLARGE),
        )
    return workers


def shared_bytes(count: int) -> torch.Tensor:
    """Memory that the parent process can map. Any other would be copied there on sending."""
    # Asked first, since torch may learn of it only by a bus error.
    if _free_shared_bytes() >= count:
        with suppress(RuntimeError):
            storage = torch.UntypedStorage._new_shared(count)
            return torch.empty(0, dtype=torch.uint8).set_(storage)
    raise TSMError(f"{SHARED_MEMORY} has no room for a batch of {count / 1e6:.0f} MB; {MORE_ROOM}")


def _free_shared_bytes() -> float:
    if SHARED_MEMORY.is_dir() and (usage := shutil.disk_usage(SHARED_MEMORY)).total:
        return usage.free
    return math.inf


def start_worker(_: int) -> None:
    # A collection writes to every object, which would copy the parent's memory into each worker.
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        # It would give each batch's memory back, and spend a sixth of the next on page faults.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**28)


def start_steadfast(loader: DataLoader[Any]) -> Iterator[Any]:
    """Terminals and schedulers signal every process, but workers must last until a run is saved.

    They are born with the signals blocked, which covers their start and their libraries' threads.
    """
    loader.worker_init_fn = partial(_start_steadfast_worker, os.getpid())
    if sys.platform != "linux" or not loader.num_workers:
        return iter(loader)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if multiprocessing.get_start_method() != "fork":
            # A fork server is shared with the rest of the program, and its death ends its workers.
            loader.multiprocessing_context = "spawn"
            resource_tracker.ensure_running()  # now, as its start unblocks the signals
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_steadfast_worker(parent: int, number: int) -> None:
    start_worker(number)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":

        def obey_only_parent() -> None:
            while os.getppid() == parent:
                if (sent := signal.sigtimedwait({signal.SIGTERM}, 1)) and sent.si_pid == parent:
                    break
            os._exit(0)

        threading.Thread(target=obey_only_parent, daemon=True).start()
    elif sys.platform != "win32":  # macOS does not tell who sent a signal
        os.setpgrp()


def _start_tidy_worker(number: int) -> None:
    """When stopped it removes the file that it is writing, and torch takes that for no crash."""
    start_worker(number)
    for stop in STOP_SIGNALS:
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda *_: sys.exit())
    # At its end it would wait for ever to send results to a parent that is stopped or killed.
    leave = threading.Timer(FAREWELL_SECONDS, os._exit, [0])
    leave.daemon = True
    Finalize(None, leave.start, exitpriority=0)


def map_unordered(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None,
    chunk: int = 1,
    in_order: bool = False,
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result. A DataLoader is the pool: its workers end with their parent."""
    chunks = math.ceil(len(items) / chunk)
    workers = min(allowed_cpus() if workers is None else workers, chunks if chunks > 1 else 0)
    pool: DataLoader[Any] = DataLoader(
        items,  # type: ignore[arg-type]
        chunk,
        collate_fn=partial(_work_through, work),
        num_workers=workers,
        worker_init_fn=_start_tidy_worker,
        in_order=in_order or not workers,
        generator=torch.Generator(),  # or a seeded run would depend on whether this was called
    )
    with explaining_deaths():
        for results in pool:
            if isinstance(results, TSMError):
                raise results
            yield from results


def threads_for(share: float, workers: int | None) -> int:
    """For a worker's video that is this share of all the work, so that it does not finish last."""
    cpus = min(allowed_cpus(), MAX_DEFAULT_WORKERS) if workers is None else workers
    share = share if get_worker_info() else 1  # the main process takes one video at a time
    return max(min(round(2 * share * cpus), cpus), 1)


@contextmanager
def explaining_deaths() -> Iterator[None]:
    """torch reports the death of a worker from a signal handler, so at any line."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise TSMError(
            f"a worker process died, most likely for lack of memory or of room in {SHARED_MEMORY}; "
            f"{MORE_ROOM}. torch says: {str(error).strip()}"
        ) from None


def _work_through(
    work: Callable[[Item], Result], items: list[Item]
) -> list[tuple[Item, Result]] | TSMError:
    try:
        return [(item, work(item)) for item in items]
    except TSMError as error:
        # DataLoader would bury the message in the worker's traceback.
        return error
