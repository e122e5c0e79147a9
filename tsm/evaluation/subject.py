"""A model together with the split that it is to be scored on, checked before any work is done."""

from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tsm.checkpoints.model_file import ModelInfo
from tsm.checkpoints.own_model import recipe_description, unwrapped
from tsm.checkpoints.thresholds import Mode
from tsm.config import (
    CONFIG_FILE,
    NO_ACTION,
    Config,
    DataConfig,
    EvalConfig,
    Precision,
    load_config,
)
from tsm.data.catalog.intervals import has_times, with_background
from tsm.data.catalog.listing import UNSPLIT, Catalog, Splits, ordered
from tsm.data.catalog.sources import read_catalog
from tsm.data.catalog.split_file import read_split, split_again
from tsm.data.clips import check_labels, classes_to_learn
from tsm.data.recordings import (
    holds_recordings,
    measured,
    recordings_of,
    settled,
    window_of,
)
from tsm.data.skipping import Skipped
from tsm.errors import ArgumentError, TSMError
from tsm.evaluation.scoring import Scorer
from tsm.evaluation.tracks import Track, run_along
from tsm.inference.engine import Engine
from tsm.inference.recognizer import File, Model, Recognizer, as_recognizer
from tsm.onnx_extra import is_onnx
from tsm.progress import say, some

NO_ROOM = "free some, or choose another --device"
BY_RUN = "with a run folder as MODEL, those that the run held out are found again"
DATA_SETTINGS = {"window", "multi_label", "background", "region", "fit", "sampling"}


@dataclass(frozen=True)
class Subject:
    model: Any
    """A module, or the engine of an ONNX file."""
    engine: Engine
    info: ModelInfo
    catalog: Catalog
    split: str
    config: DataConfig
    """It is settled, and agrees with the model."""
    skipped: Skipped

    def scorer(self, protocol: EvalConfig, batch_size: int) -> Scorer:
        place = self.catalog, self.split, self.info
        return Scorer(*place, protocol, self.config, self.engine.device, batch_size, self.skipped)

    def tracks(self, mode: Mode) -> list[Track]:
        check_labels(self.catalog, self.split, self.info.classes, self.config)
        recordings = recordings_of(self.catalog, self.split, self.info.background)
        return run_along(
            recordings, self.engine, self.info, mode, self.config.decoder, self.skipped
        )


def open_subject(
    model: Model,
    data: File,
    config: Config,
    device: torch.device,
    precision: Precision,
    split: str | None,
    *,
    skip_unreadable: bool = False,
    events: bool = False,
    or_unseen: bool = False,
    or_unsplit: bool = False,
    description: dict[str, Any] | None = None,
) -> Subject:
    """With `or_unseen`, any videos without a split that the model has not learnt from count too.

    With `or_unsplit`, data that has no splits stands in for `split`.
    """
    file = Path(model) if isinstance(model, str | PathLike) else None
    description = dict(description or {})
    if isinstance(model, nn.Module):  # what is said of it also says how the data is to be read
        stated = {name: description.pop(name) for name in DATA_SETTINGS & description.keys()}
        config = replace(config, data=replace(config.data, **stated))
    window = config.data.window or ("auto" if events else None)
    settings = replace(config.data, window=window, sampling="uniform")  # the model's own is used
    if not isinstance(model, nn.Module):  # first, to notice a model and data in the wrong order
        place = config.device if is_onnx(model) else device  # where auto means another
        model = as_recognizer(model, place, precision, description, config.model.fused)
        settings = _as_in_training(settings, model._info())
    catalog = read_catalog(data, settings)
    if isinstance(model, Recognizer):
        catalog, settings = _with_known_background(catalog, settings, model)
    if not (events or config.data.window or has_times(catalog)):
        settings = replace(settings, window=None)
    split, catalog = _choose_split(
        catalog, file, settings, split, skip_unreadable, or_unseen, or_unsplit
    )
    is_labelled = split in catalog.labelled_splits()
    if events and not is_labelled:
        raise TSMError(f"the {split} split has no labels; `tsm timeline` finds its events")
    are_recordings = is_labelled and holds_recordings(catalog, settings)
    scored, remedy = catalog.only(split), "--skip_unreadable scores the rest"
    skipped = Skipped.among(scored, float(skip_unreadable), remedy, are_recordings)
    skipped.add_missing(scored)
    if are_recordings:
        if settings.window in (None, "auto"):
            own = model.clip_seconds if isinstance(model, Recognizer) else None
            settings = replace(settings, window=own or description.get("clip_seconds") or "auto")
        settings = settled(catalog, settings)
        catalog = measured(catalog, settings, skipped, [split])
    if isinstance(model, nn.Module):
        learnt = config.data  # from clips, if it has their length
        if "clip_seconds" not in description:
            learnt = replace(settings, sampling=config.data.sampling)
        recipe = replace(config, data=settled(replace(catalog, has_intervals=False), learnt))
        defaults = recipe_description(unwrapped(model), recipe)
        defaults["classes"] = classes_to_learn(catalog, split, settings)
        model = as_recognizer(model, device, precision, defaults | description)
    settings = _as_in_training(settings, info := model._info())
    seconds = window_of(settings) if catalog.extents else info.clip_seconds
    info = replace(info, background=settings.background, clip_seconds=seconds)
    if is_labelled:
        check_labels(catalog, split, info.classes, settings)
    return Subject(model._model, model._engine(), info, catalog, split, settings, skipped)


def _as_in_training(config: DataConfig, info: ModelInfo) -> DataConfig:
    return replace(
        config,
        multi_label=info.multi_label,
        background=info.background if config.background == NO_ACTION else config.background,
        window=config.window or ("auto" if info.from_recordings else None),
    )


def _with_known_background(
    catalog: Catalog, config: DataConfig, model: Recognizer
) -> tuple[Catalog, DataConfig]:
    """A name that only the data has must not turn the model's own background into an event."""
    if config.background in (model.background, *model.classes):
        return catalog, config
    say(
        f"data.background {config.background!r} is none of the model's classes "
        f"({some(model.classes)}), so it only names the rows in which nothing happens."
    )
    catalog = with_background(catalog, model.background) if catalog.background else catalog
    return catalog, replace(config, background=model.background)


def _choose_split(
    catalog: Catalog,
    model: Path | None,
    config: DataConfig,
    split: str | None,
    skip_missing: bool,
    or_unseen: bool,
    or_unsplit: bool,
) -> tuple[str, Catalog]:
    run = model and (model if model.is_dir() else model.parent)
    if run and not catalog.prepared:
        _compare_folds(run, config.fold)
    labelled = catalog.labelled_splits()
    is_lone = len(labelled) == 1 and split not in catalog.splits.keys() - labelled.keys()
    if run and (is_lone or (split in ("train", "val") and labelled.keys() == {"train", "test"})):
        recorded = _apply_recorded_split(catalog, run, split, skip_missing, or_unseen)
        catalog = replace(catalog, splits=recorded)
    splits = catalog.labelled_splits() or catalog.splits
    if or_unseen and UNSPLIT in splits:
        say(f"All the recordings are used, so the model must have been trained on none; {BY_RUN}.")
    if (or_unseen or or_unsplit) and UNSPLIT in splits:
        return UNSPLIT, catalog
    if or_unseen and split not in splits:
        raise TSMError(
            "thresholds need recordings that are neither for training nor for the test, but the "
            f"data has only {' and '.join(splits)}. Add a {split} split; {BY_RUN}."
        )
    split = split or next(name for name in ("test", "val", "train", UNSPLIT) if name in splits)
    if split not in catalog.splits:
        catalog.select(split)
    return split, catalog


def _compare_folds(run: Path, fold: int) -> None:
    with suppress(ArgumentError):  # a model file need not lie in a run folder
        if (trained := load_config(run / CONFIG_FILE).data.fold) != fold:
            say(
                f"{run} was trained on fold {trained}, whose training videos include the test "
                f"videos of fold {fold}; --data.fold {trained} leaves them out."
            )


def _apply_recorded_split(
    catalog: Catalog, run: Path, split: str | None, skip: bool, with_new: bool
) -> Splits:
    """Finds again the videos that a run held out, or warns that its training videos are scored."""
    (_, examples), *others = catalog.labelled_splits().items()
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
    splits, known = split_again(run, examples), set().union(*recorded.values())
    if with_new and (new := [example for example in examples if example.name not in known]):
        say(f"Also using what is new since the run: {some(sorted({e.name for e in new}))}.")
        splits["val"] = splits.get("val", []) + new
    return ordered(splits | dict(others))
