"""Finds when each action happens in a long video."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tsm.inference.events import Detector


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


def find_segments(
    edges: np.ndarray, rows: Iterable[np.ndarray], detector: Detector, classes: list[str]
) -> list[Segment]:
    events = detector.follow(edges, rows)
    return [Segment(e.start, e.end, classes[e.label], e.confidence) for e in events]
