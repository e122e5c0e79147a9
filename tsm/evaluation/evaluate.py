"""Scores a model, or an ensemble, on a split."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from tsm.checkpoints.own_model import recipe_description, unwrapped
from tsm.config import (
    CONFIG_FILE,
    Config,
    ConfigSource,
    DataConfig,
    Precision,
    load_config,
    parse_ensemble,
)
from tsm.data.catalog.listing import UNSPLIT, Catalog, Splits, ordered
from tsm.data.catalog.sources import read_catalog
from tsm.data.catalog.split_file import read_split
from tsm.data.skipping import Skipped
from tsm.device import explaining_memory
from tsm.distributed import first_only, join, new_folder
from tsm.errors import ArgumentError, TSMError
from tsm.evaluation.predictions import Predictions, combine
from tsm.evaluation.report import write_report
from tsm.evaluation.scoring import Scorer
from tsm.evaluation.tables import write_tables
from tsm.inference.engine import Engine
from tsm.inference.recognizer import File, Model, as_recognizer
from tsm.inference.videos import BATCH_SIZE
from tsm.progress import say, some


def evaluate(
    model: Model,
    data: File,
    split: str | None = None,
    *,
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
        config: A recipe's name, a YAML file or a nested dict, for `eval`, `data` and `device`.
        skip_unreadable: Leave out and count the videos that fail.
        ensemble: Further models, as in [{"model": "runs/flow", "weight": 1.5, "data": "flow"}].
        out: A new folder for the report and the tables.
        description: For a module, the arguments of `tsm.save`. The classes default to the data's.
    """
    config, members, folder = (
        load_config(config),
        parse_ensemble(ensemble),
        Path(out) if out else None,
    )
    job = Evaluation(config, precision, split, skip_unreadable)
    with new_folder(folder), explaining_memory("free some, or choose another --device"):
        job.add(model, data, config.data.root, description)
        for member in members:
            root = member.root or (None if member.data else config.data.root)
            job.add(member.model, member.data or data, root, {}, member.weight)
        if not (folder or job.is_labelled):
            raise TSMError(f"the {job.split} split has no labels; --out DIR writes its predictions")
        predictions = job.predict(backwards=bool(folder and job.is_labelled))
        if folder:
            first_only(lambda: write_tables(folder, predictions))
        if folder and job.is_labelled:
            name = str(model) if isinstance(model, str | PathLike) else "A model"
            names = " + ".join([name, *(member.model for member in members)])
            title = f"{names} on {data}, {job.split} videos"
            first_only(lambda: write_report(folder, title, (), predictions, job.scorers[0].frames))
    return {**_summary(predictions), "split": job.split}


class Evaluation:
    """Checks every model and its data before any is run."""

    def __init__(
        self,
        config: Config,
        precision: Precision = "auto",
        split: str | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        self._config, self._precision, self._skips = config, precision, skip_unreadable
        self._device, self.split, self.is_labelled = join(config.device), split, True
        self.scorers: list[Scorer] = []
        self._members: list[tuple[Engine, float]] = []

    def add(
        self,
        model: Model,
        data: File,
        root: str | None,
        description: dict[str, Any],
        weight: float = 1,
    ) -> None:
        config, file = self._config, Path(model) if isinstance(model, str | PathLike) else None
        if not isinstance(model, nn.Module):  # first, to notice a model and data in the wrong order
            model = as_recognizer(
                model, self._device, self._precision, description, config.model.fused
            )
        split, catalog = _read_split(
            file, data, replace(config.data, root=root), self.split, self._skips
        )
        if isinstance(model, nn.Module):
            defaults = {"classes": catalog.classes} | recipe_description(unwrapped(model), config)
            model = as_recognizer(model, self._device, self._precision, defaults | description)
        remedy = "--skip_unreadable scores the rest"
        skipped = Skipped(len(catalog.splits[split]), float(self._skips), remedy)
        engine, info = model._engine(), model._info()
        self.scorers.append(
            Scorer(
                catalog, split, info, config.eval, config.data, engine.device, BATCH_SIZE, skipped
            )
        )
        skipped.add_missing(catalog)
        self.split, self.is_labelled = split, bool(catalog.labelled_splits())
        self._members.append((engine, weight))

    def predict(self, backwards: bool = False) -> Predictions:
        engines, weights = zip(*self._members, strict=True)
        pairs = zip(self.scorers, engines, strict=True)
        return combine([s.predict(engine, backwards=backwards) for s, engine in pairs], weights)


def _summary(predictions: Predictions) -> dict[str, Any]:
    if not predictions.is_labelled:
        read = len(predictions.rows)
        return {"videos": read, "skipped": len(predictions.examples) - read}
    extras = {
        "absent_classes": predictions.absent_classes or None,
        "reversed_top1": predictions.backward_top1(),
    }
    return {**predictions.scores(), **{k: v for k, v in extras.items() if v is not None}}


def _read_split(
    model: Path | None, data: File, config: DataConfig, split: str | None, skip_missing: bool
) -> tuple[str, Catalog]:
    """The split's name, and a catalog of that split alone."""
    catalog, run = read_catalog(data, config), model and (model if model.is_dir() else model.parent)
    if run and not catalog.prepared:
        _compare_folds(run, config.fold)
    labelled = catalog.labelled_splits()
    if run and len(labelled) == 1 and split not in catalog.splits.keys() - labelled.keys():
        catalog = replace(catalog, splits=_apply_recorded_split(catalog, run, split, skip_missing))
    splits = catalog.labelled_splits() or catalog.splits
    split = split or next(name for name in ("test", "val", "train", UNSPLIT) if name in splits)
    return split, replace(
        catalog, splits={split: catalog.splits.get(split) or catalog.select(split)}
    )


def _compare_folds(run: Path, fold: int) -> None:
    with suppress(ArgumentError):  # a model file need not lie in a run folder
        if (trained := load_config(run / CONFIG_FILE).data.fold) != fold:
            say(
                f"{run} was trained on fold {trained}, whose training videos include the test "
                f"videos of fold {fold}; --data.fold {trained} leaves them out."
            )


def _apply_recorded_split(catalog: Catalog, run: Path, split: str | None, skip: bool) -> Splits:
    """Finds again the videos that a run held out, or warns that its training videos are scored."""
    (examples,) = catalog.labelled_splits().values()
    recorded, present = read_split(run), set(catalog.names())
    trained = len(present & recorded.get("train", set()))
    if not trained:
        return catalog.splits
    if split in recorded and (missing := recorded[split] - present):
        paths = some([str(catalog.path_of(name)) for name in sorted(missing)])
        message = f"{paths} is missing from the {split} split that {run} recorded"
        if not skip:
            raise TSMError(f"{message}; --skip_unreadable scores the rest")
        say(f"{message}, and is left out.")
    if split in (None, UNSPLIT):
        remedy = "; --split val leaves them out" if "val" in recorded else ""
        say(f"The model was trained on {trained} of these videos{remedy}.")
        return catalog.splits
    return ordered({s: [e for e in examples if e.name in names] for s, names in recorded.items()})
