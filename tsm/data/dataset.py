"""Labelled videos as a PyTorch dataset."""

from collections.abc import Sequence
from os import PathLike
from statistics import fmean, median

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from tsm.config import DataConfig, Decoder, ModelConfig, require
from tsm.data.augmentation import centre_view, random_view
from tsm.data.batch import Clip
from tsm.data.sampling import sample_segments
from tsm.data.splits import Splits, class_names, find_splits, number_labels, select_split
from tsm.data.video import open_video
from tsm.errors import TSMError


class VideoDataset(Dataset[Clip | TSMError]):
    """One clip from each video of a split. Batch it with `collate`, then use a `BatchTransform`.

    Args:
        data: A folder of class folders, optionally under train/, val/ and test/.
        split: "train", "val" or "test"; needed only if `data` has several.
        augment: Draw the frames, the crop and the mirroring at random. The draw depends on `seed`,
            the epoch and the index alone. Otherwise take the middle frames and the centre.
        classes: The names in the order of the model's outputs; by default those of the training
            split, sorted.

    The other arguments are the settings of the same names.
    """

    def __init__(
        self,
        data: str | PathLike[str] | Splits,
        split: str | None = None,
        *,
        augment: bool = False,
        classes: Sequence[str] | None = None,
        num_segments: int = ModelConfig.num_segments,
        size: int = DataConfig.size,
        crop_scale: tuple[float, float] = DataConfig.crop_scale,
        mirror: bool = DataConfig.mirror,
        decoder: Decoder = DataConfig.decoder,
        seed: int = 0,
    ) -> None:
        require(num_segments >= 1, "num_segments", num_segments, "at least 1")
        require(seed >= 0, "seed", seed, "at least 0")
        self._config = DataConfig(size=size, crop_scale=crop_scale, mirror=mirror, decoder=decoder)
        self._num_segments, self._augment, self._seed = num_segments, augment, seed
        # Shared, because a persistent worker never sees a later change to its copy of the dataset.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

        splits = data if isinstance(data, dict) else find_splits(data)
        examples = select_split(splits, split)
        self.classes = class_names(splits) if classes is None else list(classes)
        self.paths = [example.path for example in examples]
        self.labels = number_labels(examples, self.classes)

    def set_epoch(self, epoch: int) -> None:
        """Call before iterating over each epoch, or all epochs draw the same clips."""
        require(epoch >= 0, "epoch", epoch, "at least 0")
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Clip | TSMError:
        try:
            return self._read(range(len(self))[index])
        except TSMError as error:
            if get_worker_info() is None:
                raise
            # DataLoader would bury the message in the worker's traceback; the transform raises it.
            return error

    def _read(self, index: int) -> Clip:
        config = self._config
        rng = (
            np.random.default_rng([self._seed, int(self._epoch), index]) if self._augment else None
        )
        with open_video(self.paths[index], decoder=config.decoder) as video:
            frames = video.read(sample_segments(len(video), self._num_segments, rng))
        _, height, width, _ = frames.shape
        if rng is None:
            view = centre_view(height, width, fmean(config.crop_scale))
        else:
            view = random_view(height, width, config.crop_scale, config.mirror, rng)
        return Clip(frames, view, config.size, self.labels[index]).compact()


def typical_duration(dataset: VideoDataset, probes: int = 25) -> float | None:
    """The median length in seconds of videos spread over the dataset; None if none has a length."""
    durations = []
    for path in dataset.paths[:: -(-len(dataset) // probes)]:
        with open_video(path, decoder=dataset._config.decoder) as video:
            if video.duration:
                durations.append(video.duration)
    return median(durations) if durations else None
