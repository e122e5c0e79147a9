"""Labelled videos as a PyTorch dataset."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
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
from tsm.data.batch import Clip
from tsm.data.catalog.listing import Catalog, Example
from tsm.data.catalog.sources import read_catalog
from tsm.data.clips import check_labels, classes_to_learn, labelled_clips
from tsm.data.directions import mirrored_labels
from tsm.data.loader import Decoding
from tsm.data.plans import Plan, Sample, Views
from tsm.data.preprocessing import Preprocessing, framing
from tsm.data.recordings import measured, recordings_of, settled, window_of
from tsm.data.sampling import DENSE_SPAN
from tsm.data.skipping import Skipped
from tsm.data.windows import Draws
from tsm.errors import ArgumentError, TSMError, VideoError


class VideoDataset(Dataset[Clip | TSMError]):
    """One clip from each video of a split. Batch it with `collate`, then use a `BatchTransform`.

    Args:
        data: A folder of class folders, an annotation file or a folder of them, or prepared data.
        split: "train", "val" or "test"; needed only if `data` has several.
        augment: Draw the frames, the crop, the mirroring and the jitter at random, from `seed`,
            the epoch and the index alone. Otherwise take the middle frames and the centre.
        classes: The names in the order of the model's outputs; by default the data's own.

    The other arguments are the settings of the same names, and any other of `data` may be given,
    such as `window`, `multi_label` or `region`.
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
        **settings: Any,
    ) -> None:
        require(num_segments >= 1, "num_segments", num_segments, "at least 1")
        require(seed >= 0, "seed", seed, "at least 0")
        require_choice("augment", augment, bool)
        require(not isinstance(classes, str), "classes", classes, "a list of names")
        if flow_fields(in_channels) and (jitter or rand_augment):
            raise ArgumentError("data.jitter and data.rand_augment would ruin optical flow")
        config = DataConfig(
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
            **settings,
        )
        catalog = data if isinstance(data, Catalog) else read_catalog(data, config)
        catalog.select(split)
        self._config = config = settled(catalog, config)
        self._steps = Preprocessing(
            num_segments=int(num_segments),
            size=int(size),
            mean=[0] * in_channels,  # it is for the caller's transform to normalise
            std=[1] * in_channels,
            **framing(config),
        )
        self._augment, self._seed = augment, seed
        # Shared, because a persistent worker never sees a later change to its copy of the dataset.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

        split = split or next(iter(catalog.splits))
        learnt = "train" if "train" in catalog.splits else split
        if config.window and not catalog.extents:
            needed = catalog.only(split, learnt if classes is None else split)
            skipped = Skipped.among(needed, 0, "remove its rows", recordings=True)
            skipped.add_missing(needed)
            catalog = measured(catalog, config, skipped, needed.splits)
        self.classes = classes_to_learn(catalog, learnt, config) if classes is None else [*classes]
        swaps = mirror and swap_directions
        self._mirrored = mirrored_labels(self.classes) if swaps else [*range(len(self.classes))]
        self._draws: Draws | None = None
        self.labels: Any
        if config.window and augment:
            check_labels(catalog, split, self.classes, config)
            recordings = recordings_of(catalog, split, config.background)
            self._draws = Draws(recordings, self.classes, config)
            examples, self.labels = [Example(r.name, None) for r in recordings], self._draws.labels
        else:
            examples, self.labels = labelled_clips(catalog, split, self.classes, config)
        self.paths = _Paths(catalog.root, [catalog.file_of(e.name) for e in examples])
        self._spans = np.array([[e.start for e in examples], [e.end for e in examples]]).T
        self._decoding = Decoding(decoder)

    def set_epoch(self, epoch: int) -> None:
        """Call before iterating over each epoch, or all epochs draw the same clips."""
        require(epoch >= 0, "epoch", epoch, "at least 0")
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Clip | TSMError:
        try:
            return next(self._decoding(self._plan(range(len(self))[index], int(self._epoch))))
        except TSMError as error:
            if get_worker_info() is None:
                raise
            # DataLoader would bury the message in the worker's traceback; the transform raises it.
            return error

    def _plan(self, index: int, epoch: int) -> Plan:
        seed = self._seed, epoch, index
        if self._draws:
            recording, start, end, label = self._draws.draw(
                index, np.random.default_rng([*seed, 1])
            )
            path = recording.path
        else:
            path, label = self.paths[index], self.labels[index]
            start, end = self._spans[index].tolist()
        if not self._augment:
            return Views(path, self._steps, start, end, label, clips=1)
        mirrored = label[self._mirrored] if isinstance(label, np.ndarray) else self._mirrored[label]
        return Sample(
            path,
            self._steps,
            start,
            end,
            label,
            config=self._config,
            seed=seed,
            mirrored_label=mirrored,
        )


def recipe_dataset(catalog: Catalog, split: str, config: Config, *, augment: bool) -> VideoDataset:
    return VideoDataset(
        catalog,
        split,
        augment=augment,
        num_segments=config.model.num_segments,
        in_channels=config.model.in_channels,
        seed=config.train.seed,
        **asdict(config.data),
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
    if dataset._config.window:
        return window_of(dataset._config)
    durations = []
    for index in range(0, len(dataset), -(-len(dataset) // probes)):
        plan = dataset._plan(index, 0)
        with suppress(VideoError):
            video = dataset._decoding.open(plan.video)
            if (seconds := min(plan.end, video.duration or 0) - plan.start) > 0:
                frames = len(video.frames_between(plan.start, plan.end))
                spanned = min(DENSE_SPAN, frames) if plan.steps.sampling == "dense" else frames
                durations.append(seconds * (spanned / frames))
    return median(durations) if durations else None
