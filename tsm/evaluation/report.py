"""One HTML page of a run or an evaluation, which needs no other file and runs no script."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from tsm.evaluation.event_report import event_results
from tsm.evaluation.events import Detections
from tsm.evaluation.predictions import Predictions
from tsm.files import write_file
from tsm.models.tasks import ONE_CLASS
from tsm.ops._transform_clips import resize
from tsm.video.images import encode_jpeg

REPORT_FILE = "report.html"
LISTED = 10
STRIP_HEIGHT = 112
STRIP_QUALITY = 85


def write_report(
    folder: Path,
    title: str,
    epochs: Sequence[dict[str, Any]] = (),
    predictions: Predictions | None = None,
    frames: Callable[[int], Tensor] | None = None,
    detections: Detections | None = None,
) -> None:
    """`frames` reads the clip of one of the predictions' examples."""
    pages = Environment(
        loader=PackageLoader("tsm", "evaluation"),
        autoescape=True,
        trim_blocks=True,
        undefined=StrictUndefined,
    )
    page = pages.get_template("report.html.jinja").render(
        title=title,
        curves=list(_curves(epochs)),
        results=_results(predictions, frames) if predictions and frames else None,
        events=event_results(detections) if detections else None,
    )
    write_file(folder / REPORT_FILE, page.encode(errors="replace"), replace=True)


def _curves(epochs: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    series = {
        "Training loss": [epoch["loss"] for epoch in epochs],
        **{
            f"Validation {name}, %": [
                100 * e["val"][key] for e in epochs if key in (e["val"] or ())
            ]
            for key, name in [("top1", "top-1"), ("mean_average_precision", "mAP")]
        },
        "Learning rate": [epoch["lr"] for epoch in epochs],
    }
    for name, values in series.items():
        if values:
            yield {"name": name, "points": values, "top": max(values) or 1}


def _results(predictions: Predictions, frames: Callable[[int], Tensor]) -> dict[str, Any]:
    present = [scores for scores in predictions.per_class() if scores.videos]
    cells = _cells(predictions.confusion) if predictions.task == ONE_CLASS else []
    confusions = [cell for cell in cells if cell["true"] != cell["said"]]
    return {
        "classes": predictions.classes,
        "scores": predictions.final_scores(),
        "absent_classes": predictions.absent_classes,
        "backward_top1": predictions.backward_top1(),
        "cells": cells,
        "confusions": sorted(confusions, key=lambda cell: -cell["count"])[:LISTED],
        "weakest": sorted(present, key=lambda scores: scores.recall or 0)[:LISTED],
        "mistakes": list(_mistakes(predictions, frames)),
        "trade_offs": _trade_offs(predictions),
    }


def _cells(confusion: Tensor) -> list[dict[str, int]]:
    totals = confusion.sum(1).tolist()
    return [
        {"true": true, "said": said, "count": int(confusion[true, said]), "of": totals[true]}
        for true, said in confusion.nonzero().tolist()
    ]


def _trade_offs(predictions: Predictions) -> dict[str, Any] | None:
    if (pairs := predictions.yes_or_no()) is None:
        return None
    from sklearn.metrics import precision_recall_curve, roc_curve  # slow to import

    def points(x: np.ndarray, y: np.ndarray, *_: object) -> list[tuple[float, float]]:
        return list(dict.fromkeys(zip(x.round(3).tolist(), y.round(3).tolist(), strict=True)))

    precision, recall, _ = precision_recall_curve(*pairs)
    is_single = predictions.task == ONE_CLASS
    return {
        "of": predictions.classes[predictions.positive] if is_single else "all labels",
        "roc": points(*roc_curve(*pairs)),
        "precision": points(recall, precision),
    }


def _mistakes(
    predictions: Predictions, frames: Callable[[int], Tensor]
) -> Iterator[dict[str, Any]]:
    sureness = predictions.confidences
    if predictions.task == ONE_CLASS:
        is_wrong = predictions.guesses != predictions.labels
    else:
        errors = predictions.task.probabilities(predictions.logits) - predictions.truth
        is_wrong = (sureness := errors.abs().nan_to_num().amax(1)) > 0.5
    order = sureness.argsort(descending=True, stable=True)
    for at in order[is_wrong[order]][:LISTED].tolist():
        row = predictions.rows[at]
        strip = resize(frames(row), STRIP_HEIGHT).permute(2, 0, 3, 1).flatten(1, 2)
        yield {
            "example": predictions.examples[row],
            "said": predictions.answer(at),
            "confidence": sureness[at].item(),
            "jpeg": b64encode(encode_jpeg(strip.numpy(), STRIP_QUALITY)).decode(),
        }
