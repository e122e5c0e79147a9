"""Finds when each action happens in a long video."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from tsm.config import NO_ACTION
from tsm.inference.engine import Engine
from tsm.inference.windows import Windows
from tsm.models.tasks import Task

OVERLAPPING_WINDOWS = 8


class Segment(NamedTuple):
    start: float
    end: float
    label: str
    confidence: float

    @property
    def caption(self) -> str:
        return " ".join([*self.label.split(), f"{self.confidence:.0%}"])


class Timeline(list[Segment]):
    """Segments in order. `gaps` has the (start, end) of each stretch that was lost to damage."""

    def __init__(
        self, segments: Iterable[Segment] = (), gaps: Iterable[tuple[float, float]] = ()
    ) -> None:
        super().__init__(segments)
        self.gaps = list(gaps)


def slot_probabilities(windows: Windows, engine: Engine, task: Task) -> Iterator[np.ndarray]:
    """The mean over the windows that hold a slot, weighted by how sure each is; NaN if none does.

    A window that straddles two actions is unlike any training clip, and mostly unsure.
    """
    outputs = windows.run(engine, stride=max(1, windows.length // OVERLAPPING_WINDOWS))
    holding: deque[tuple[int, np.ndarray]] = deque()
    first, logits = next(outputs)
    for slot in range(len(windows.middles)):
        if holding and holding[0][0] + windows.length == slot:
            holding.popleft()
        if first == slot:
            holding.append((first, task.probabilities(logits).numpy()))
            first, logits = next(outputs, (-1, logits))
        if holding:
            rows = np.stack([row for _, row in holding])
            yield rows.max(1) @ rows / rows.max(1).sum()
        else:
            yield torch.full_like(logits, torch.nan).numpy()


def find_segments(
    edges: np.ndarray, series: Iterable[np.ndarray], classes: list[str], threshold: float
) -> Iterator[Segment]:
    """Runs of slots that have one likeliest class. Where there is no action, there is none."""
    best = ((classes[row.argmax()], row.max().item()) for row in series)
    votes = ((label if p >= threshold else NO_ACTION, p) for label, p in best)
    first = 0
    for label, run in groupby(votes, key=lambda vote: vote[0]):
        confidences = [p for _, p in run]
        stop = first + len(confidences)
        if label != NO_ACTION:
            start, end = edges[[first, stop]].tolist()
            yield Segment(start, end, label, sum(confidences) / len(confidences))
        first = stop
