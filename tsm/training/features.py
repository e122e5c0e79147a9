"""Feeds training with a frozen backbone's features, in place of pixels."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tsm.config import Config, DataConfig, TrainConfig
from tsm.data.batch import Label
from tsm.data.catalog.listing import Catalog
from tsm.data.dataset import VideoDataset
from tsm.data.plans import Plan, Views
from tsm.data.preprocessing import Preprocessing
from tsm.data.recordings import window_of
from tsm.data.skipping import Failure
from tsm.errors import ArgumentError
from tsm.inference.encodings import Encodings
from tsm.inference.engine import Engine

# Anything else would make a frame's features differ from one step to the next, or needs pixels.
REQUIRED = {
    **{"model.freeze": "backbone", "model.shift": "none", "model.non_local": False},
    **{"model.temporal_pool": False, "model.in_channels": 3},
    **{"data.multi_scale": False, "data.mirror": False, "data.rand_augment": 0, "data.jitter": 0},
    **{"train.mixup": 0, "train.cutmix": 0, "train.teacher": None},
}

FeatureBatch = list[tuple[Tensor, Label]]


def require_fixed_features(config: Config, model: nn.Module | None) -> None:
    """`model` is the user's own, if there is one. No flag can change that, so it comes first."""
    if model is not None and not Engine(model).encodes_frames:
        raise ArgumentError(
            "train.on_features runs the backbone on each frame alone, so it needs a tsm.TSM with "
            'shift="none", without non_local or temporal_pool, and without hooks or modules of '
            "your own"
        )
    settings = config.dotted()
    wrong = [
        f"--{name} {'null' if value is None else str(value).lower()}"
        for name, value in REQUIRED.items()
        if (settings[name] or None) != (value or None)
    ]
    if wrong:
        raise ArgumentError(
            "train.on_features computes each frame's features once, so it needs "
            f"{' '.join(wrong)}; or give --train.on_features false"
        )


class TrainingFeatures:
    """A clip has the frames that evaluation takes.

    A recording is cut into windows end to end, and a drawn one takes the nearest of their frames.
    """

    def __init__(
        self, catalog: Catalog, steps: Preprocessing, config: DataConfig, device: torch.device
    ) -> None:
        self.encodings = Encodings(config)
        self._steps, self._device = steps, device
        self._edges: dict[object, np.ndarray] = {}
        for name, (start, end) in catalog.extents.get("train", {}).items():
            count = max(round((end - start) / window_of(config)), 1)
            self._edges[catalog.path_of(name)] = np.linspace(start, end, count + 1)

    def fill(
        self, model: Any, dataset: VideoDataset, scored: list[Views], settings: TrainConfig
    ) -> None:
        """Encodes what is `scored`, and what training draws: of a long recording, only a part."""
        spans = {
            (plan.video, *span)
            for epoch in range(1, (settings.epochs if self._edges else 1) + 1)
            for plan in (dataset._plan(index, epoch) for index in range(len(dataset)))
            for span in self._sources(plan)[0]
        }
        drawn = [self._views(*span) for span in sorted(spans)]
        self.encodings.fill(drawn + scored, model, settings.precision)

    def load(
        self, batches: Iterable[Sequence[Plan]]
    ) -> Iterator[tuple[FeatureBatch | None, list[Failure]]]:
        """As in the loader, other clips of a batch take the place of unreadable ones."""
        for plans in batches:
            clips = [(self._clip(plan), plan.label) for plan in plans]
            sound = [(clip, label) for clip, label in clips if isinstance(clip, Tensor)]
            failures = [clip for clip, _ in clips if isinstance(clip, Failure)]
            yield list(islice(cycle(sound), len(plans))) or None, failures

    def collate(self, batch: FeatureBatch) -> tuple[Tensor, Tensor]:
        """Features `[B, T, D]` and labels, on the device."""
        clips, labels = zip(*batch, strict=True)
        return torch.stack(clips).to(self._device), torch.tensor(np.array(labels)).to(self._device)

    def _clip(self, plan: Plan) -> Tensor | Failure:
        spans, rows = self._sources(plan)
        parts = []
        for span in spans:
            if isinstance(part := self.encodings[self._views(plan.video, *span)], Failure):
                return part
            parts.append(part[0])
        return torch.cat(parts)[rows]

    def _sources(self, plan: Plan) -> tuple[list[tuple[float, float]], list[int]]:
        """The spans that a clip takes its frames from, and which of their frames, end to end."""
        length = self._steps.num_segments
        if (edges := self._edges.get(plan.video)) is None:
            return [(plan.start, plan.end)], list(range(length))
        times = plan.start + (np.arange(length) + 0.5) * (plan.end - plan.start) / length
        slots = ((times - edges[0]) / (edges[1] - edges[0]) * length).astype(int)
        first, last = slots[[0, -1]] // length
        return list(pairwise(edges[first : last + 2].tolist())), (slots - first * length).tolist()

    def _views(self, video: Any, start: float, end: float) -> Views:
        return Views(video, self._steps, start, end, clips=1)
