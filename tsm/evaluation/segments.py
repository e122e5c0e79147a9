"""The scores of action segmentation (Lea et al., CVPR 2017), where each moment has one class."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from tsm.evaluation.metrics import Scores
from tsm.evaluation.tracks import Track, overlaps
from tsm.inference.events import Event

IOUS = 0.1, 0.25, 0.5
BACKGROUND = -1


def segment_scores(
    tracks: Sequence[Track], found: Sequence[list[Event]], classes: list[str]
) -> Scores:
    """Where events overlap, the shorter truth and the surer detection have the moment."""
    pairs, lengths = [], []
    for (recording, (edges, _, _)), events in zip(tracks, found, strict=True):
        truths = sorted(recording.events, key=lambda e: e.start - e.end)
        detections = sorted(events, key=lambda e: e.confidence)
        truth = _paint(edges, ((classes.index(str(e.label)), e.start, e.end) for e in truths))
        pairs.append((truth, _paint(edges, ((e.label, e.start, e.end) for e in detections))))
        lengths.append(np.diff(edges))
    is_right = np.concatenate([truth == said for truth, said in pairs])
    weights = np.concatenate(lengths)
    return {
        "frame_accuracy": float(is_right @ weights / (weights.sum() or 1)),
        "segment_f1": {f"{iou:g}": segment_f1(pairs, iou) for iou in IOUS},
        "edit": fmean(edit_score(truth, said) for truth, said in pairs),
    }


def _paint(edges: np.ndarray, spans: Iterable[tuple[int, float, float]]) -> np.ndarray:
    middles, labels = (edges[:-1] + edges[1:]) / 2, np.full(len(edges) - 1, BACKGROUND)
    for label, start, end in spans:
        labels[slice(*middles.searchsorted([start, end]))] = label
    return labels


def _runs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class and the span `[N, 2]` of each that is not background."""
    edges = np.r_[0, np.flatnonzero(np.diff(labels)) + 1, len(labels)]
    is_event = labels[edges[:-1]] != BACKGROUND
    return labels[edges[:-1]][is_event], np.stack([edges[:-1], edges[1:]], 1)[is_event]


def segment_f1(pairs: Sequence[tuple[np.ndarray, np.ndarray]], iou: float) -> float:
    """A run finds the true run of its class that it overlaps most, unless another has."""
    hits = runs = 0
    for truth, said in pairs:
        (labels, spans), (said_labels, said_spans) = _runs(truth), _runs(said)
        shares = [
            overlaps(spans, *span) * (labels == label)
            for label, span in zip(said_labels, said_spans, strict=True)
        ]
        hits += len({row.argmax() for row in shares if row.max(initial=0) >= iou})
        runs += len(labels) + len(said_labels)
    return 2 * hits / max(runs, 1)


def edit_score(truth: np.ndarray, said: np.ndarray) -> float:
    """One less the Levenshtein distance between the runs' classes, as a share of the longer."""
    first, second = _runs(truth)[0], _runs(said)[0]
    distances = steps = np.arange(len(second) + 1)
    for label in first:
        kept = np.minimum(distances[1:] + 1, distances[:-1] + (second != label))
        distances = np.minimum.accumulate(np.r_[distances[0] + 1, kept] - steps) + steps
    return float(1 - distances[-1] / max(len(first), len(second), 1))
