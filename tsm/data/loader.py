"""DataLoaders sized for the CPUs that this process may use."""

import math
import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Sampler

from tsm.data.batch import collate
from tsm.data.dataset import VideoDataset

MAX_DEFAULT_WORKERS = 16


def make_loader(
    dataset: VideoDataset,
    batch_size: int,
    workers: int | None,
    device: torch.device,
    *,
    sampler: Sampler[int] | None = None,
    drop_last: bool = False,
) -> DataLoader:
    if workers is None:
        batches = math.ceil(len(dataset) / batch_size)
        workers = min(allowed_cpus() - 1, batches - 1, MAX_DEFAULT_WORKERS)
    return DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        drop_last=drop_last,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        # With the global generator, dropout would depend on how often workers are started.
        generator=torch.Generator(),
    )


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
