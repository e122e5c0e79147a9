"""One HTML page of a run or an evaluation, which needs no other file and runs no script."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template
from torch import Tensor

from tsm.evaluation.predictions import Predictions
from tsm.files import write_file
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
) -> None:
    """`frames` reads the clip of one of the predictions' examples."""
    source = (files("tsm.evaluation") / "report.html.jinja").read_text(encoding="utf-8")
    template = Template(source, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    results = _results(predictions, frames) if predictions and frames else None
    page = template.render(title=title, curves=list(_curves(epochs)), results=results)
    write_file(folder / REPORT_FILE, page.encode(errors="replace"), replace=True)


def _curves(epochs: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    series = {
        "Training loss": [epoch["loss"] for epoch in epochs],
        "Validation top-1, %": [100 * epoch["val"]["top1"] for epoch in epochs if epoch["val"]],
        "Learning rate": [epoch["lr"] for epoch in epochs],
    }
    for name, values in series.items():
        if values:
            yield {"name": name, "points": values, "top": max(values) or 1}


def _results(predictions: Predictions, frames: Callable[[int], Tensor]) -> dict[str, Any]:
    classes, confusion = predictions.classes, predictions.confusion
    present = [scores for scores in predictions.per_class() if scores.videos]
    totals = confusion.sum(1).tolist()
    cells = [
        {"true": true, "said": said, "count": int(confusion[true, said]), "of": totals[true]}
        for true, said in confusion.nonzero().tolist()
    ]
    confusions = [cell for cell in cells if cell["true"] != cell["said"]]
    return {
        "classes": classes,
        "scores": predictions.scores(),
        "absent_classes": predictions.absent_classes,
        "backward_top1": predictions.backward_top1(),
        "cells": cells,
        "confusions": sorted(confusions, key=lambda cell: -cell["count"])[:LISTED],
        "weakest": sorted(present, key=lambda scores: scores.recall or 0)[:LISTED],
        "mistakes": list(_mistakes(predictions, frames)),
    }


def _mistakes(
    predictions: Predictions, frames: Callable[[int], Tensor]
) -> Iterator[dict[str, Any]]:
    order = predictions.confidences.argsort(descending=True, stable=True)
    for at in order[(predictions.guesses != predictions.labels)[order]][:LISTED].tolist():
        row = predictions.rows[at]
        strip = resize(frames(row), STRIP_HEIGHT).permute(2, 0, 3, 1).flatten(1, 2)
        yield {
            "example": predictions.examples[row],
            "said": predictions.classes[predictions.guesses[at]],
            "confidence": predictions.confidences[at].item(),
            "jpeg": b64encode(encode_jpeg(strip.numpy(), STRIP_QUALITY)).decode(),
        }
