"""Feeds training and evaluation with batches, and steps over the videos that cannot be read."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, islice

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from tsm.data.batch import Batch, Clip, collate
from tsm.data.dataset import VideoDataset
from tsm.data.skipping import Failure, Skipped
from tsm.data.workers import default_workers, start_worker
from tsm.errors import TSMError, VideoError

Draw = tuple[int, int]
"""An index and an epoch."""


class Loader:
    """Yields an item for each list of draws: a batch, or None if none of its clips could be read.

    With `refill`, other clips of a batch take the place of unreadable ones. It is for training,
    where a short batch would upset BatchNorm and make cuDNN tune its kernels again.
    """

    def __init__(
        self,
        dataset: VideoDataset,
        draws: Iterable[list[Draw]],
        workers: int,
        device: torch.device,
        skipped: Skipped,
        *,
        refill: bool,
    ) -> None:
        self.clips, self._skipped = len(dataset), skipped
        self._loader = DataLoader(
            _Draws(dataset),
            batch_sampler=draws,
            collate_fn=partial(_collate_readable, refill=refill),
            num_workers=workers,
            worker_init_fn=start_worker,
            # Training makes a single pass, but validation one in each epoch.
            persistent_workers=workers > 0 and not refill,
            pin_memory=device.type == "cuda",
            # With the global generator, dropout would depend on how often workers are started.
            generator=torch.Generator(),
        )

    def __iter__(self) -> Iterator[Batch | None]:
        for batch, failures in self._loader:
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
) -> Loader:
    """All epochs in one pass, so that the workers start on the next before this one has ended.

    Whole batches only: a few leftover clips would give BatchNorm wild statistics.
    """

    def draws() -> Iterator[list[Draw]]:
        # Its order depends on the seed and the epoch alone.
        sampler: DistributedSampler[int] = DistributedSampler(dataset, 1, 0, seed=seed)
        for epoch in epochs:
            sampler.set_epoch(epoch)
            for indices in BatchSampler(sampler, batch_size, drop_last=True):
                yield [(index, epoch) for index in indices]

    if workers is None:
        workers = _workers(dataset, batch_size, len(epochs) * (len(dataset) // batch_size))
    return Loader(dataset, draws(), workers, device, skipped, refill=True)


def ordered_loader(
    dataset: VideoDataset,
    batch_size: int,
    workers: int | None,
    device: torch.device,
    skipped: Skipped,
) -> Loader:
    batches = BatchSampler(range(len(dataset)), batch_size, drop_last=False)
    draws = [[(index, 0) for index in indices] for indices in batches]
    if workers is None:
        workers = _workers(dataset, batch_size, len(draws))
    return Loader(dataset, draws, workers, device, skipped, refill=False)


def _workers(dataset: VideoDataset, batch_size: int, batches: int) -> int:
    return default_workers(batches, batch_size * dataset._clip_bytes)


class _Draws(Dataset[Clip | Failure | TSMError]):
    def __init__(self, dataset: VideoDataset) -> None:
        self._dataset = dataset

    def __getitem__(self, draw: Draw) -> Clip | Failure | TSMError:
        dataset, (index, epoch) = self._dataset, draw
        try:
            return dataset._clip(index, epoch)
        except VideoError as error:
            start, end = dataset._spans[index].tolist()
            return Failure((str(dataset.paths[index]), start, end), str(error))
        except TSMError as error:
            return error


def _collate_readable(
    samples: list[Clip | Failure | TSMError], refill: bool
) -> tuple[Batch | TSMError | None, list[Failure]]:
    clips = [sample for sample in samples if not isinstance(sample, Failure)]
    if refill:
        clips = list(islice(cycle(clips), len(samples)))
    failures = [sample for sample in samples if isinstance(sample, Failure)]
    return collate(clips) if clips else None, failures
