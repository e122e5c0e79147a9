"""Clip plans: which frames of which video a job wants, and which part of them. They hold no pixels.

Training samples, evaluation views and a long recording's frames differ in their plans alone.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.nn.functional import interpolate

from tsm.config import DataConfig
from tsm.data.augmentation import (
    View,
    fixed_views,
    multi_scale_view,
    random_jitter,
    random_part,
    random_view,
)
from tsm.data.batch import Clip, Label
from tsm.data.flow import negate_x, read_inputs
from tsm.data.preprocessing import Preprocessing
from tsm.data.rand_augment import rand_augment
from tsm.data.sampling import DENSE_CLIPS, fixed_clips, random_clip
from tsm.video.in_memory import on_host
from tsm.video.video import MAX_PIXELS, Video

LOST = -2
"""The label of what stands in for a damaged frame."""


@dataclass(frozen=True)
class Plan(ABC):
    video: Path | Video
    steps: Preprocessing
    start: float = 0.0
    end: float = math.inf
    label: Label = -1

    @abstractmethod
    def cut(self, video: Video) -> Iterator[Clip]:
        """Its clips, from its video once that is open."""

    def _read(self, video: Video, choose: Callable[[int], list[int]]) -> Tensor:
        span = video.frames_between(self.start, self.end)
        return read_inputs(video, span, self.steps.flow_fields, choose)


@dataclass(frozen=True, kw_only=True)
class Sample(Plan):
    """One training clip, whose frames, crop, mirroring and colours follow from `seed` alone."""

    config: DataConfig
    seed: tuple[int, ...]
    mirrored_label: Label

    def cut(self, video: Video) -> Iterator[Clip]:
        config, steps, rng = self.config, self.steps, np.random.default_rng(self.seed)
        frames = self._read(
            video, lambda n: random_clip(n, steps.num_segments, steps.sampling, rng)
        )
        _, height, width, _ = (frames := steps.framed(frames)).shape
        if config.multi_scale:
            view = multi_scale_view(height, width, config.mirror, rng)
        else:
            draw = random_view if steps.fit == "crop" else random_part
            view = draw(height, width, config.crop_scale, config.mirror, rng)
        label = self.mirrored_label if view.mirror else self.label
        clip = Clip(frames, view, steps.size, label, random_jitter(config.jitter, rng)).compact()
        if steps.flow_fields and view.mirror:
            clip = replace(clip, frames=negate_x(clip.frames))
        yield rand_augment(clip, config.rand_augment, rng) if config.rand_augment else clip


@dataclass(frozen=True, kw_only=True)
class Views(Plan):
    """The clips and crops that stand for a whole video."""

    clips: int | None = None
    crops: int = 1

    @property
    def most(self) -> int:
        return self.crops * (self.clips or (DENSE_CLIPS if self.steps.sampling == "dense" else 1))

    def cut(self, video: Video) -> Iterator[Clip]:
        steps = self.steps
        frames = self._read(
            video, lambda n: fixed_clips(n, steps.num_segments, steps.sampling, self.clips)
        )
        for clip in frames.split(steps.pictures):
            yield from (view.compact() for view in cut_views(clip, steps, self.crops, self.label))


@dataclass(frozen=True, kw_only=True)
class Stretch(Plan):
    """Ascending frames of a recording, each a clip of its own. It holds one at a time."""

    numbers: list[int]

    def cut(self, video: Video) -> Iterator[Clip]:
        repeats = Counter(self.numbers)
        for number, picture in video.pictures(list(repeats), MAX_PIXELS, skip_damage=True):
            pixels = np.zeros((1, 1, 3), np.uint8) if picture is None else picture
            label = LOST if picture is None else self.label
            (view,) = cut_views(on_host(pixels)[None], self.steps, label=label)
            yield from [view.compact()] * repeats[number]


def cut_views(
    frames: Tensor, steps: Preprocessing, crops: int = 1, label: Label = -1
) -> list[Clip]:
    """The crops of one clip `[T, H, W, 3]`. Three take in the whole short side."""
    scale, size, frames = steps.crop_scale, steps.size, steps.framed(frames)
    _, rows, columns, _ = frames.shape
    if crops == 3:
        scale, size = 1, steps.three_crop_size or size
    if steps.fit == "crop":
        views = fixed_views(rows, columns, scale, crops)
    else:  # of ten crops, only the mirror is left
        views = [View(0, 0, rows, columns, mirror) for mirror in (False, True)[: 1 + (crops == 10)]]
    clips = []
    for top, left, height, width, mirror in views:
        box = frames[:, top : top + height, left : left + width]
        if mirror and steps.flow_fields:
            box = negate_x(box)
        if not steps.antialias:  # as in the code that an imported model comes from
            box = interpolate(box.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)
        clips.append(Clip(box, View(0, 0, box.shape[1], box.shape[2], mirror), size, label))
    return clips
