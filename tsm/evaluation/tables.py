"""Predictions and the classes' scores as CSV."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from tsm.csv_text import as_csv
from tsm.evaluation.predictions import Predictions
from tsm.files import write_file

PREDICTIONS_FILE = "predictions.csv"
CLASSES_FILE = "classes.csv"
PREDICTION_COLUMNS = "video", "start", "end", "label", "prediction", "probability", "top5"
CLASS_COLUMNS = "class", "videos", "precision", "recall"


def write_tables(folder: Path, predictions: Predictions) -> None:
    _write(folder / PREDICTIONS_FILE, [PREDICTION_COLUMNS, *_prediction_rows(predictions)])
    if predictions.is_labelled:
        _write(folder / CLASSES_FILE, [CLASS_COLUMNS, *predictions.per_class()])


def _prediction_rows(predictions: Predictions) -> Iterator[tuple[object, ...]]:
    """A video that could not be read keeps its row, without a prediction."""
    classes, places = predictions.classes, {row: at for at, row in enumerate(predictions.rows)}
    guesses, confidences = predictions.guesses.tolist(), predictions.confidences.tolist()
    leaders = predictions.logits.topk(min(5, len(classes))).indices.tolist()
    for row, (name, label, start, end) in enumerate(predictions.examples):
        answer: tuple[object, ...] = None, None, None
        if (at := places.get(row)) is not None:
            answer = classes[guesses[at]], confidences[at], " ".join(map(str, leaders[at]))
        yield name, start, end if end < math.inf else None, label, *answer


def _write(path: Path, rows: Iterable[Iterable[object]]) -> None:
    write_file(path, as_csv(rows), replace=True)
