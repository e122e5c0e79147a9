"""Labelled videos as a PyTorch dataset."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from tsm.config import (
    Config,
    DataConfig,
    Decoder,
    ModelConfig,
    Sampling,
    flow_fields,
    require,
    require_choice,
)
from tsm.data.augmentation import centre_view, multi_scale_view, random_jitter, random_view
from tsm.data.batch import Clip
from tsm.data.catalog.listing import Catalog
from tsm.data.catalog.sources import read_catalog
from tsm.data.directions import mirrored_labels
from tsm.data.flow import negate_x, read_inputs
from tsm.data.rand_augment import rand_augment
from tsm.data.sampling import DENSE_SPAN, fixed_clips, random_clip
from tsm.errors import ArgumentError, TSMError, VideoError
from tsm.files import scratch_folder
from tsm.video.readers import open_reader
from tsm.video.video import Video


class VideoDataset(Dataset[Clip | TSMError]):
    """One clip from each video of a split. Batch it with `collate`, then use a `BatchTransform`.

    Args:
        data: A folder of class folders, an annotation file or a folder of them, or prepared data.
        split: "train", "val" or "test"; needed only if `data` has several.
        augment: Draw the frames, the crop, the mirroring and the jitter at random, from `seed`,
            the epoch and the index alone. Otherwise take the middle frames and the centre.
        classes: The names in the order of the model's outputs; by default the data's own.

    The other arguments are the settings of the same names.
    """

    def __init__(
        self,
        data: str | PathLike[str] | Catalog,
        split: str | None = None,
        *,
        augment: bool = False,
        classes: Sequence[str] | None = None,
        root: str | PathLike[str] | None = None,
        fold: int = DataConfig.fold,
        num_segments: int = ModelConfig.num_segments,
        in_channels: int = ModelConfig.in_channels,
        size: int = DataConfig.size,
        sampling: Sampling = DataConfig.sampling,
        crop_scale: tuple[float, float] = DataConfig.crop_scale,
        multi_scale: bool = DataConfig.multi_scale,
        mirror: bool = DataConfig.mirror,
        swap_directions: bool = DataConfig.swap_directions,
        rand_augment: int = DataConfig.rand_augment,
        jitter: float = DataConfig.jitter,
        decoder: Decoder = DataConfig.decoder,
        seed: int = 0,
    ) -> None:
        require(num_segments >= 1, "num_segments", num_segments, "at least 1")
        require(seed >= 0, "seed", seed, "at least 0")
        require_choice("augment", augment, bool)
        require(not isinstance(classes, str), "classes", classes, "a list of names")
        self._fields = flow_fields(in_channels)
        if self._fields and (jitter or rand_augment):
            raise ArgumentError("data.jitter and data.rand_augment would ruin optical flow")
        self._config = DataConfig(
            root=None if root is None else os.fspath(root),
            fold=fold,
            size=size,
            crop_scale=crop_scale,
            sampling=sampling,
            multi_scale=multi_scale,
            mirror=mirror,
            swap_directions=swap_directions,
            rand_augment=rand_augment,
            jitter=jitter,
            decoder=decoder,
        )
        self._num_segments, self._augment, self._seed = num_segments, augment, seed
        self._clip_bytes = num_segments * max(self._fields, 1) * size * size * 3
        # Shared, because a persistent worker never sees a later change to its copy of the dataset.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

        catalog = data if isinstance(data, Catalog) else read_catalog(data, self._config)
        examples = catalog.select(split)
        self.classes = list(catalog.classes if classes is None else classes)
        self.labels = catalog.number_labels(examples, self.classes)
        swaps = mirror and swap_directions
        self._mirrored = mirrored_labels(self.classes) if swaps else range(len(self.classes))
        self.paths = _Paths(catalog.root, [catalog.file_of(e.name) for e in examples])
        self._spans = np.array([[e.start for e in examples], [e.end for e in examples]]).T
        weakref.finalize(self, (ending := ExitStack()).close)
        self._index_folder = ending.enter_context(scratch_folder())

    def set_epoch(self, epoch: int) -> None:
        """Call before iterating over each epoch, or all epochs draw the same clips."""
        require(epoch >= 0, "epoch", epoch, "at least 0")
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Clip | TSMError:
        try:
            return self._clip(range(len(self))[index], int(self._epoch))
        except TSMError as error:
            if get_worker_info() is None:
                raise
            # DataLoader would bury the message in the worker's traceback; the transform raises it.
            return error

    def _open(self, index: int) -> Video:
        return open_reader(self.paths[index], self._config.decoder, self._index_folder)

    def _read(self, index: int, choose: Callable[[int], list[int]]) -> Tensor:
        with self._open(index) as video:
            span = video.frames_between(*self._spans[index])
            return read_inputs(video, span, self._fields, choose)

    def _clip(self, index: int, epoch: int) -> Clip:
        if self._augment:
            return self._random_clip(index, np.random.default_rng([self._seed, epoch, index]))
        config = self._config
        frames = self._read(index, lambda n: fixed_clips(n, self._num_segments, config.sampling, 1))
        view = centre_view(frames.shape[1], frames.shape[2], fmean(config.crop_scale))
        return Clip(frames, view, config.size, self.labels[index]).compact()

    def _random_clip(self, index: int, rng: np.random.Generator) -> Clip:
        config, segments = self._config, self._num_segments
        frames = self._read(index, lambda n: random_clip(n, segments, config.sampling, rng))
        _, height, width, _ = frames.shape
        if config.multi_scale:
            view = multi_scale_view(height, width, config.mirror, rng)
        else:
            view = random_view(height, width, config.crop_scale, config.mirror, rng)
        label = self._mirrored[self.labels[index]] if view.mirror else self.labels[index]
        clip = Clip(frames, view, config.size, label, random_jitter(config.jitter, rng)).compact()
        if self._fields and view.mirror:
            return replace(clip, frames=negate_x(clip.frames))
        return rand_augment(clip, config.rand_augment, rng) if config.rand_augment else clip


def recipe_dataset(catalog: Catalog, split: str, config: Config, *, augment: bool) -> VideoDataset:
    return VideoDataset(
        catalog,
        split,
        augment=augment,
        num_segments=config.model.num_segments,
        in_channels=config.model.in_channels,
        size=config.data.size,
        sampling=config.data.sampling,
        crop_scale=config.data.crop_scale,
        multi_scale=config.data.multi_scale,
        mirror=config.data.mirror,
        swap_directions=config.data.swap_directions,
        rand_augment=config.data.rand_augment,
        jitter=config.data.jitter,
        decoder=config.data.decoder,
        seed=config.train.seed,
    )


class _Paths(Sequence[Path]):
    """Paths in one buffer. A worker would copy each object as it counted a reference to it."""

    def __init__(self, root: Path, names: list[str]) -> None:
        self._root, self._text = root, "".join(names)
        self._ends = np.cumsum([0, *map(len, names)])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(at := range(len(self))[index], range):
            return [self[i] for i in at]
        return self._root / self._text[self._ends[at] : self._ends[at + 1]]


def typical_duration(dataset: VideoDataset, probes: int = 25) -> float | None:
    """The median length in seconds of clips spread over the dataset; None if none has a length."""
    durations = []
    for index in range(0, len(dataset), -(-len(dataset) // probes)):
        start, end = dataset._spans[index].tolist()
        with suppress(VideoError):
            if (end := min(end, dataset._open(index).duration or 0)) > start:
                durations.append((end - start) * _share_of_clip(dataset, index))
    return median(durations) if durations else None


def _share_of_clip(dataset: VideoDataset, index: int) -> float:
    """How much of its video a clip spans."""
    if dataset._config.sampling == "uniform":
        return 1
    return min(DENSE_SPAN / len(dataset._open(index).frames_between(*dataset._spans[index])), 1)
