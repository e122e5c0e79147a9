"""Feeds training and evaluation with batches, and steps over the videos that cannot be read."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    WeightedRandomSampler,
)

from tsm.data.batch import Batch, Clip, collate
from tsm.data.dataset import VideoDataset
from tsm.data.skipping import Failure, Skipped
from tsm.data.workers import default_workers, start_steadfast
from tsm.errors import TSMError, VideoError

Draw = tuple[int, int]
"""An index and an epoch."""
Reader = Callable[[VideoDataset, int, int], list[Clip]]
"""The clips of a draw."""


class Loader:
    """Yields an item for each list of draws: a batch, or None if none of its clips could be read.

    With `refill`, other clips of a batch take the place of unreadable ones. It is for training,
    where a short batch would upset BatchNorm and make cuDNN tune its kernels again.
    """

    def __init__(
        self,
        dataset: VideoDataset,
        read: Reader,
        draws: Iterable[list[Draw]],
        workers: int,
        device: torch.device,
        skipped: Skipped,
        *,
        refill: bool,
    ) -> None:
        self._skipped = skipped
        self._loader = DataLoader(
            _Draws(dataset, read),
            batch_sampler=draws,
            collate_fn=partial(_collate_readable, refill=refill),
            num_workers=workers,
            # Training makes a single pass, but validation one in each epoch.
            persistent_workers=workers > 0 and not refill,
            pin_memory=device.type == "cuda",
            # With the global generator, dropout would depend on how often workers are started.
            generator=torch.Generator(),
        )

    def __iter__(self) -> Iterator[Batch | None]:
        for batch, failures in start_steadfast(self._loader):
            if isinstance(batch, TSMError):
                raise batch
            for failure in failures:
                self._skipped.add(failure)
            yield batch


def training_loader(
    dataset: VideoDataset,
    batch_size: int,
    workers: int | None,
    device: torch.device,
    skipped: Skipped,
    *,
    epochs: range,
    seed: int,
    balance: bool = False,
    accumulate: int = 1,
    rank: int = 0,
    processes: int = 1,
    steps_done: int = 0,
) -> Loader:
    """All epochs in one pass, so that the workers start on the next before this one has ended.

    Whole steps only: a few leftover clips would give BatchNorm wild statistics. The processes
    share out the clips that a single one would take in a step as large as theirs together.
    """
    step_size = batch_size * accumulate * processes

    def draws() -> Iterator[list[Draw]]:
        for epoch in epochs:
            for step in BatchSampler(_order(dataset, seed, epoch, balance), step_size, True):
                for indices in BatchSampler(step[rank::processes], batch_size, True):
                    yield [(index, epoch) for index in indices]

    if workers is None:
        batches = len(epochs) * (len(dataset) // step_size) * accumulate
        workers = default_workers(batches, batch_size * dataset._clip_bytes)
    remaining = islice(draws(), steps_done * accumulate, None)
    return Loader(dataset, _one_clip, remaining, workers, device, skipped, refill=True)


def _order(dataset: VideoDataset, seed: int, epoch: int, balance: bool) -> Iterable[int]:
    """It depends on the seed and the epoch alone."""
    if balance:
        labels = torch.tensor(dataset.labels)
        weights = (1 / labels.bincount())[labels].tolist()
        generator = torch.Generator().manual_seed(seed + epoch)
        return WeightedRandomSampler(weights, len(dataset), generator=generator)
    sampler: DistributedSampler[int] = DistributedSampler(dataset, 1, 0, seed=seed)
    sampler.set_epoch(epoch)
    return sampler


def _one_clip(dataset: VideoDataset, index: int, epoch: int) -> list[Clip]:
    return [dataset._clip(index, epoch)]


class _Draws(Dataset[list[Clip] | Failure | TSMError]):
    def __init__(self, dataset: VideoDataset, read: Reader) -> None:
        self._dataset, self._read = dataset, read

    def __getitem__(self, draw: Draw) -> list[Clip] | Failure | TSMError:
        dataset, (index, epoch) = self._dataset, draw
        try:
            return self._read(dataset, index, epoch)
        except VideoError as error:
            start, end = dataset._spans[index].tolist()
            return Failure((str(dataset.paths[index]), start, end), str(error))
        except TSMError as error:
            return error


def _collate_readable(
    samples: list[list[Clip] | Failure | TSMError], refill: bool
) -> tuple[Batch | TSMError | None, list[Failure]]:
    if error := next((sample for sample in samples if isinstance(sample, TSMError)), None):
        return error, []
    clips = [clip for sample in samples if isinstance(sample, list) for clip in sample]
    if refill:
        clips = list(islice(cycle(clips), len(samples)))
    failures = [sample for sample in samples if isinstance(sample, Failure)]
    return collate(clips) if clips else None, failures
