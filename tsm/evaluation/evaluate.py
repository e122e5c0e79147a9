"""Scores a saved model, or an ensemble, on a split."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from tsm.checkpoints.model_file import load_model
from tsm.config import Config, DataConfig, Member, Precision, load_config
from tsm.data.catalog.listing import UNSPLIT, Catalog, Splits, ordered
from tsm.data.catalog.sources import read_catalog
from tsm.data.skipping import Skipped
from tsm.device import place
from tsm.distributed import first_only, join
from tsm.errors import ArgumentError, TSMError
from tsm.evaluation.predictions import Predictions, combine
from tsm.evaluation.report import write_report
from tsm.evaluation.scoring import Scorer
from tsm.evaluation.tables import write_tables
from tsm.inference.engine import Engine
from tsm.models.network import TSM
from tsm.progress import say, some
from tsm.training.run_folder import CONFIG_FILE, new_folder, read_split, require_unused
from tsm.training.stopping import explaining_memory

BATCH_SIZE = 8


@explaining_memory("free some, or choose another --device")
def evaluate(
    path: Path,
    data: Path,
    split: str | None,
    config: Config,
    precision: Precision = "auto",
    *,
    skip_unreadable: bool = False,
    ensemble: Sequence[Member] = (),
    out: Path | None = None,
) -> tuple[str, Predictions]:
    """Scores the model at `path` on `split`: by default test, else val, else what there is."""
    device = join(config.device)
    if out:
        first_only(lambda: require_unused(out))
    members = [Member(model=str(path)), *ensemble]
    engines, scorers = [], []
    for member in members:
        model, info = load_model(Path(member.model))
        place(model, device)
        cast(TSM, model).fused = config.model.fused
        root = member.root or (None if member.data else config.data.root)
        source = Path(member.data or data), replace(config.data, root=root)
        split, catalog = _read_split(Path(member.model), *source, split, skip_unreadable)
        if not out and not catalog.labelled_splits():
            raise TSMError(f"the {split} split has no labels; --out DIR writes its predictions")
        remedy = "--skip_unreadable scores the rest"
        skipped = Skipped(len(catalog.splits[split]), float(skip_unreadable), remedy)
        scorers.append(
            Scorer(catalog, split, info, config.eval, config.data, device, BATCH_SIZE, skipped)
        )
        skipped.add_missing(catalog)
        engines.append(Engine(model, precision))
    backwards = bool(out and catalog.labelled_splits())
    with new_folder(out):
        results = [s.predict(e, backwards=backwards) for s, e in zip(scorers, engines, strict=True)]
        predictions = combine(results, [member.weight for member in members])
        if out:
            first_only(lambda: write_tables(out, predictions))
            if predictions.is_labelled:
                title = (
                    f"{' + '.join(member.model for member in members)} on {data}, {split} videos"
                )
                first_only(lambda: write_report(out, title, (), predictions, scorers[0].frames))
    return str(split), predictions


def _read_split(
    model: Path, data: Path, config: DataConfig, split: str | None, skip_missing: bool
) -> tuple[str, Catalog]:
    """The split's name, and a catalog of that split alone."""
    catalog, run = read_catalog(data, config), model if model.is_dir() else model.parent
    if not catalog.prepared:
        _compare_folds(run, config.fold)
    if (
        len(labelled := catalog.labelled_splits()) == 1
        and split not in catalog.splits.keys() - labelled.keys()
    ):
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
