"""Finds when each action happens in a long video."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tsm.inference.engine import Engine, check_finite
from tsm.inference.ranking import NO_ACTION
from tsm.inference.windows import Windows

OVERLAPPING_WINDOWS = 8


class Segment(NamedTuple):
    start: float
    end: float
    label: str
    confidence: float


def find_segments(
    windows: Windows, engine: Engine, classes: list[str], threshold: float
) -> list[Segment]:
    """Runs of slots that have one likeliest class. Where there is no action, there is a gap."""
    best = (probabilities.max(0) for probabilities in _slot_probabilities(windows, engine))
    votes = ((classes[label] if p >= threshold else NO_ACTION, p.item()) for p, label in best)
    segments, first = [], 0
    for label, run in groupby(votes, key=lambda vote: vote[0]):
        confidences = [p for _, p in run]
        stop = first + len(confidences)
        if label != NO_ACTION:
            start, end = windows.edges[[first, stop]].tolist()
            segments.append(Segment(start, end, label, sum(confidences) / len(confidences)))
        first = stop
    return segments


def _slot_probabilities(windows: Windows, engine: Engine) -> Iterator[Tensor]:
    """The mean over the windows that hold a slot, weighted by how sure each is.

    A window that straddles two actions is unlike any training clip, and mostly unsure.
    """
    length = windows.length
    pending, done = torch.zeros(length, 1), 0
    for first, clip in windows.slide(max(1, length // OVERLAPPING_WINDOWS)):
        passed, done = first - done, first
        yield from _normalised(pending[:passed])
        pending = torch.nn.functional.pad(pending[passed:], (0, 0, 0, passed))
        probabilities = check_finite(engine(clip).cpu()).softmax(1)
        pending = pending + probabilities.max() * probabilities
    yield from _normalised(pending)


def _normalised(sums: Tensor) -> Tensor:
    return sums / sums.sum(1, keepdim=True)
