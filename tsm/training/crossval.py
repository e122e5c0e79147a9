"""Scores a recipe on every video of a small dataset, by training once for each fold."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tsm.config import CONFIG_FILE, Config, ConfigSource, require, require_within
from tsm.data.catalog.holdout import folds_of
from tsm.data.catalog.listing import Catalog, Example, Splits, ordered
from tsm.data.catalog.split_file import write_split
from tsm.data.recordings import holds_recordings
from tsm.distributed import first_only
from tsm.errors import ArgumentError, TSMError
from tsm.files import require_unused, write_json
from tsm.progress import say
from tsm.training.network import resolve_config
from tsm.training.run_folder import CHECKPOINT_FILE, METRICS_FILE
from tsm.training.splits import with_validation
from tsm.training.stopping import resumable
from tsm.training.trainer import choose_folder, name_of, read_learnable, train_on

FOLDS, MAX_FOLDS = 5, 1000
RESULTS_FILE = "crossval.json"
VERSION = 1


def crossval(
    data: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    folds: int = FOLDS,
    config: ConfigSource = None,
    resume: bool = False,
) -> dict[str, Any]:
    """The scores of each of the `folds`, their `mean` and their `std`. A test split is left alone.

    `out` gets a run folder for each fold. The other arguments are those of `tsm.train`.
    """
    require(type(folds) is int, "folds", folds, "a whole number")
    require_within("folds", folds, 2, MAX_FOLDS)
    if resume and out is None:
        raise ArgumentError("--resume needs --out, the folder of the runs to continue")
    resumed = Path(out, "fold-1", CONFIG_FILE) if resume and out is not None else None
    config, data = resolve_config(config, resumed=resumed), Path(data)
    folder = choose_folder(out, f"{name_of(data)}-crossval", config)
    if not resume:
        first_only(lambda: require_unused(folder))
    catalog = read_learnable(data, config)
    pooled = _pooled(catalog, config)
    group, scores = config.data.group or catalog.groups, []
    for number, splits in enumerate(folds_of(pooled, folds, group, config.train.seed), 1):
        say(f"Fold {number} of {folds}")
        # An epoch and thresholds are chosen within the training part, so the fold stays unseen.
        splits = ordered(splits | with_validation(splits["train"], catalog, config))
        run = folder / f"fold-{number}"
        with resumable(folder):
            train_on(partial(_recorded, catalog, splits, run), run, config, None, resume)
        metrics = json.loads((run / METRICS_FILE).read_bytes())
        events = {name: metrics[name] for name in ("events", "live_events") if name in metrics}
        scores.append(metrics.get("test", {}) | events)
    results = {"folds": scores, "mean": _over(scores, fmean), "std": _over(scores, stdev)}
    first_only(lambda: write_json(folder / RESULTS_FILE, {"version": VERSION, **results}))
    return results


def _pooled(catalog: Catalog, config: Config) -> list[Example]:
    splits = catalog.labelled_splits()
    tested = {example.name for example in splits.pop("test", ())}
    pooled = [example for rows in splits.values() for example in rows]
    if holds_recordings(catalog, config.data) and (both := tested & {e.name for e in pooled}):
        raise TSMError(
            f"a part of {min(both)} is for the test, and its events would be taken for background; "
            "folds need whole recordings, so give it one split"
        )
    return pooled


def _recorded(catalog: Catalog, splits: Splits, run: Path) -> Catalog:
    """Or else `evaluate` and `calibrate` could not tell which videos a fold was trained on."""
    first_only(lambda: None if (run / CHECKPOINT_FILE).exists() else write_split(run, splits))
    return replace(catalog, splits=splits)


def _over(folds: list[dict[str, Any]], statistic: Callable[[list[float]], float]) -> dict[str, Any]:
    """Of each number that every fold has."""
    summary: dict[str, Any] = {}
    for name in folds[0]:
        values: list[Any] = [fold.get(name) for fold in folds]
        if all(isinstance(value, dict) for value in values):
            summary[name] = _over(values, statistic)
        elif all(type(value) in (int, float) for value in values):
            summary[name] = statistic(values)
    return summary
