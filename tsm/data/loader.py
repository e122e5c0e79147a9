"""DataLoaders sized for the CPUs that this process may use."""

import math

import torch
from torch.utils.data import DataLoader, Sampler

from tsm.data.batch import collate
from tsm.data.dataset import VideoDataset
from tsm.data.workers import allowed_cpus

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
