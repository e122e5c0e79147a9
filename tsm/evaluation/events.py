"""How many events a model catches, how soon, and at how many false alarms."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

import numpy as np

from tsm.checkpoints.model_file import ModelInfo
from tsm.checkpoints.thresholds import Mode
from tsm.evaluation.metrics import Scores
from tsm.evaluation.segments import segment_scores
from tsm.evaluation.tracks import Track, Verdict, detect, judge
from tsm.inference.events import Detector, Event

MAP_IOUS = 0.3, 0.4, 0.5, 0.6, 0.7
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Detections:
    """What a model's own thresholds make of `tracks`."""

    tracks: Sequence[Track]
    info: ModelInfo
    mode: Mode
    iou: float

    @cached_property
    def found(self) -> list[list[Event]]:
        return detect(self.tracks, Detector.of(self.info, self.mode))

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return judge(self.tracks, self.found, self.info.classes, self.iou)

    @cached_property
    def hours(self) -> float:
        return sum(track.seconds for track in self.tracks) / 3600

    def scores(self) -> Scores:
        tracks, classes, counts = self.tracks, self.info.classes, count(self.verdicts, self.hours)
        precisions = {
            f"{iou:g}": mean_average_precision(judge(tracks, self.found, classes, iou))
            for iou in MAP_IOUS
        }
        by_class = _by_class(self.verdicts)
        return {
            "mode": self.mode,
            "iou": self.iou,
            "recordings": len(tracks),
            "hours": self.hours,
            **counts,
            "false_alarms_per_hour_at_most": poisson_bound(counts["false_alarms"]) / self.hours,
            "map": precisions | {"mean": fmean(precisions.values())},
            **({} if self.info.multi_label else segment_scores(tracks, self.found, classes)),
            "classes": {classes[n]: count(by_class[n], self.hours) for n in sorted(by_class)},
        }

    def at(self, threshold: float) -> Scores:
        """The counts if every class started at `threshold`."""
        found = detect(self.tracks, Detector.of(self.info, self.mode, threshold))
        return count(judge(self.tracks, found, self.info.classes, self.iou), self.hours)


def count(verdicts: Sequence[Verdict], hours: float) -> Scores:
    """The delay is the median, from an event's start until its alarm could have been raised."""
    delays = [
        found.alarm + track.series.lag - truth.start
        for track, _, truth, found in verdicts
        if truth and found and found.alarm is not None
    ]
    hits, events = len(delays), sum(bool(verdict.truth) for verdict in verdicts)
    false_alarms = len(verdicts) - events
    return {
        "precision": hits / max(hits + false_alarms, 1),
        "recall": hits / max(events, 1),
        "f1": 2 * hits / max(events + hits + false_alarms, 1),
        "events": events,
        "hits": hits,
        "false_alarms": false_alarms,
        "false_alarms_per_hour": false_alarms / hours,
        "delay": median(delays) if delays else None,
    }


def mean_average_precision(verdicts: Sequence[Verdict]) -> float:
    """As ActivityNet and THUMOS have it, over the classes that have events."""
    precisions = []
    for own in _by_class(verdicts).values():
        ranked = sorted((-v.found.confidence, bool(v.truth)) for v in own if v.found)
        is_hit = np.array([hit for _, hit in ranked], bool)
        precision = is_hit.cumsum() / np.arange(1, len(ranked) + 1)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        if events := sum(bool(verdict.truth) for verdict in own):
            precisions.append(best_from_here[is_hit].sum() / events)
    return fmean(precisions or [0])


def poisson_bound(seen: int) -> float:
    """The highest expected count under which to see so few is still plausible: 3 for none."""
    from scipy.special import gammaincinv  # slow to import

    return float(gammaincinv(seen + 1, CONFIDENCE))


def _by_class(verdicts: Sequence[Verdict]) -> dict[int, list[Verdict]]:
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[verdict.label].append(verdict)
    return groups
