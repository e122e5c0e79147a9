"""Scores a model, or an ensemble, on a split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

from tsm.checkpoints.thresholds import Mode
from tsm.config import ConfigSource, Precision, load_config, parse_ensemble
from tsm.device import explaining_memory, explaining_small_frames
from tsm.distributed import everyone, first_only, join, new_folder
from tsm.errors import ArgumentError, TSMError
from tsm.evaluation.events import Detections
from tsm.evaluation.predictions import Predictions, combine
from tsm.evaluation.report import write_report
from tsm.evaluation.subject import NO_ROOM, open_subject
from tsm.evaluation.tables import write_tables
from tsm.inference.recognizer import File, Model
from tsm.inference.videos import BATCH_SIZE


def evaluate(
    model: Model,
    data: File,
    split: str | None = None,
    events: bool = False,
    *,
    live: bool = False,
    config: ConfigSource = None,
    precision: Precision = "auto",
    skip_unreadable: bool = False,
    ensemble: str | Sequence[Mapping[str, Any]] = (),
    out: File | None = None,
    **description: Any,
) -> dict[str, Any]:
    """The scores that `tsm evaluate --json` prints.

    Args:
        model: A model file, a run folder, what `tsm.load` returns, or a module.
        data: A folder of class folders, an annotation file or a folder of them, or prepared data.
        split: By default test, else val, else what there is.
        events: Also find the events in whole recordings, and score them.
        live: Find them as a camera would, never looking ahead.
        config: A recipe's name, a YAML file or a nested dict, for `eval`, `data` and `device`.
        skip_unreadable: Leave out and count the videos that fail.
        ensemble: Further models, as in [{"model": "runs/flow", "weight": 1.5, "data": "flow"}].
        out: A new folder for the report and the tables.
        description: For a module, the arguments of `tsm.save`. The classes default to the data's.
    """
    config, members = load_config(config), parse_ensemble(ensemble)
    folder = Path(out) if out else None
    if live and not events:
        raise ArgumentError("--live is a way to score events; add --events")
    if events and members:
        raise ArgumentError("--events scores one model, whose thresholds it uses; drop --ensemble")
    device, mode = join(config.device), cast(Mode, "live" if live else "recorded")
    options: dict[str, Any] = {"skip_unreadable": skip_unreadable, "events": events}
    with new_folder(folder), explaining_memory(NO_ROOM), explaining_small_frames():
        first = open_subject(
            model, data, config, device, precision, split, description=description, **options
        )
        subjects, split = [first], first.split
        window = first.config.window if first.catalog.extents else config.data.window  # for all
        for member in members:
            root = member.root or (None if member.data else config.data.root)
            own = replace(config, data=replace(config.data, root=root, window=window))
            place = member.model, member.data or data
            subjects.append(open_subject(*place, own, device, precision, split, **options))
        is_labelled = split in first.catalog.labelled_splits()
        if not (folder or is_labelled):
            raise TSMError(f"the {split} split has no labels; --out DIR writes its predictions")

        scorers = [subject.scorer(config.eval, BATCH_SIZE) for subject in subjects]
        predictions = detections = None
        if all(scorers) or not events:
            parts = [
                scorer.predict(subject.engine, backwards=bool(folder and is_labelled))
                for scorer, subject in zip(scorers, subjects, strict=True)
            ]
            predictions = combine(parts, [1, *(member.weight for member in members)])
        if events:
            detections = Detections(first.tracks(mode), first.info, mode, config.eval.iou)
        if folder:
            first_only(lambda: write_tables(folder, predictions, detections))
        if folder and is_labelled:
            name = str(model) if isinstance(model, str | PathLike) else "A model"
            names = " + ".join([name, *(member.model for member in members)])
            title, frames = f"{names} on {data}, {split} videos", scorers[0].frames
            first_only(lambda: write_report(folder, title, (), predictions, frames, detections))
    scores = _summary(predictions) if predictions else {}
    if first.catalog.extents:  # one that cannot be read has no windows to count as skipped
        first.skipped.merge(everyone(lambda: first.skipped))
        scores["skipped_recordings"] = len(first.skipped)
    return {**scores, **({"events": detections.scores()} if detections else {}), "split": split}


def _summary(predictions: Predictions) -> dict[str, Any]:
    if not predictions.is_labelled:
        read = len(predictions.rows)
        return {"videos": read, "skipped": len(predictions.examples) - read}
    extras = {
        "absent_classes": predictions.absent_classes or None,
        "reversed_top1": predictions.backward_top1(),
    }
    return {**predictions.final_scores(), **{k: v for k, v in extras.items() if v is not None}}
