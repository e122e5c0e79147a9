"""Which videos each step of training draws."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, WeightedRandomSampler

from tsm.config import TrainConfig
from tsm.data.dataset import VideoDataset
from tsm.data.loader import Loader
from tsm.data.plans import Plan
from tsm.data.skipping import Failure, Skipped
from tsm.data.workers import default_workers
from tsm.distributed import processes, rank
from tsm.training.features import TrainingFeatures


def training_batches(
    dataset: VideoDataset,
    settings: TrainConfig,
    workers: int | None,
    device: torch.device,
    skipped: Skipped,
    first_epoch: int = 1,
    steps_done: int = 0,
    features: TrainingFeatures | None = None,
) -> Iterator[Any]:
    """Batches of pixels, or else of `features`; None for one of which nothing could be read.

    All epochs in one pass, so that the workers start on the next before this one has ended.
    Whole steps only: a few leftover clips would give BatchNorm wild statistics. The processes
    share out the clips that a single one would take in a step as large as theirs together.
    """
    batch_size, epochs = settings.batch_size, range(first_epoch, settings.epochs + 1)
    step_size = batch_size * settings.accumulate * processes()

    def plans() -> Iterator[list[Plan]]:
        for epoch in epochs:
            for step in BatchSampler(_order(dataset, settings, epoch), step_size, True):
                for indices in BatchSampler(step[rank() :: processes()], batch_size, True):
                    yield [dataset._plan(index, epoch) for index in indices]

    if workers is None and not features:
        batches = len(epochs) * (len(dataset) // step_size) * settings.accumulate
        workers = default_workers(batches, batch_size * dataset._steps.clip_bytes)
    remaining = islice(plans(), steps_done * settings.accumulate, None)
    loaded: Iterable[Any] = (
        features.load(remaining)
        if features
        else Loader(remaining, dataset._decoding, device, workers or 0, refill=True)
    )
    for batch, outcomes in loaded:
        for failure in outcomes:
            if isinstance(failure, Failure):
                skipped.add(failure)
        yield batch


def _order(dataset: VideoDataset, settings: TrainConfig, epoch: int) -> Iterable[int]:
    """It depends on the seed and the epoch alone."""
    if settings.balance:
        labels = torch.as_tensor(np.array(dataset.labels))
        if labels.dim() == 2:  # a clip counts as its rarest class, and "none" as one more
            labels = torch.cat([labels, 1 - labels.amax(1, keepdim=True)], 1)
            labels = (labels / labels.sum(0).clamp(1)).argmax(1)
        weights = (1 / labels.bincount())[labels].tolist()
        generator = torch.Generator().manual_seed(settings.seed + epoch)
        return WeightedRandomSampler(weights, len(dataset), generator=generator)
    sampler: DistributedSampler[int] = DistributedSampler(dataset, 1, 0, seed=settings.seed)
    sampler.set_epoch(epoch)
    return sampler
