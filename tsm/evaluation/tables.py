"""Predictions and the classes' scores as CSV."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from tsm.csv_text import as_csv
from tsm.evaluation.events import Detections
from tsm.evaluation.predictions import Predictions
from tsm.files import write_file

PREDICTIONS_FILE = "predictions.csv"
CLASSES_FILE = "classes.csv"
PREDICTION_COLUMNS = "video", "start", "end", "label", "prediction", "probability", "top5"
CLASS_COLUMNS = "class", "videos", "precision", "recall"
EVENTS_FILE = "events.csv"
EVENT_COLUMNS = (
    "video",
    "label",
    "verdict",
    "start",
    "end",
    "detected_start",
    "detected_end",
    "confidence",
)


def write_tables(
    folder: Path, predictions: Predictions | None, detections: Detections | None = None
) -> None:
    if predictions:
        _write(folder / PREDICTIONS_FILE, [PREDICTION_COLUMNS, *_prediction_rows(predictions)])
    if predictions and predictions.is_labelled:
        _write(folder / CLASSES_FILE, [CLASS_COLUMNS, *predictions.per_class()])
    if detections:
        _write(folder / EVENTS_FILE, [EVENT_COLUMNS, *_event_rows(detections)])


def _event_rows(detections: Detections) -> Iterator[tuple[object, ...]]:
    for verdict in sorted(detections.verdicts, key=lambda v: (v.track.recording.name, v.span)):
        track, label, truth, found = verdict
        yield (
            *(track.recording.name, detections.info.classes[label], verdict.kind),
            *((truth.start, truth.end) if truth else (None, None)),
            *((found.start, found.end, found.confidence) if found else (None, None, None)),
        )


def _prediction_rows(predictions: Predictions) -> Iterator[tuple[object, ...]]:
    """A video that could not be read keeps its row, without a prediction."""
    classes, places = predictions.classes, {row: at for at, row in enumerate(predictions.rows)}
    confidences = predictions.confidences.tolist()
    leaders = predictions.logits.topk(min(5, len(classes))).indices.tolist()
    for row, (name, label, start, end) in enumerate(predictions.examples):
        answer: tuple[object, ...] = None, None, None
        if (at := places.get(row)) is not None:
            answer = predictions.answer(at), confidences[at], " ".join(map(str, leaders[at]))
        yield name, start, end if end < math.inf else None, label, *answer


def _write(path: Path, rows: Iterable[Iterable[object]]) -> None:
    write_file(path, as_csv(rows), replace=True)
