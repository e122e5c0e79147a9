"""Which videos a run trains on and is scored on, when it starts and when it is resumed."""

import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tsm.config import NO_ACTION, Config
from tsm.data.catalog.holdout import (
    check_groups_apart,
    hold_out,
    hold_out_by_time,
    warn_of_shared_sources,
)
from tsm.data.catalog.intervals import has_times
from tsm.data.catalog.listing import UNSPLIT, Catalog, Example, Splits, ordered
from tsm.data.catalog.split_file import read_split, write_split
from tsm.data.clips import check_labels, classes_to_learn
from tsm.data.recordings import holds_recordings, measured, settled
from tsm.data.skipping import Skipped
from tsm.distributed import processes, rank
from tsm.errors import TSMError
from tsm.progress import say, some
from tsm.training import run_folder
from tsm.training.checkpoint import read_checkpoint
from tsm.training.origin import (
    describe_origin,
    require_same_origin,
    require_same_videos,
    unpack_videos,
)

WINDOWS = "If the rows are events in long recordings, give --data.window auto."


def check_learnable(catalog: Catalog, config: Config, data: Path) -> None:
    if not catalog.labelled_splits().keys() & {"train", UNSPLIT}:
        present = " and ".join(catalog.splits)
        raise TSMError(f"{data} has {present} videos, but no labelled ones in a train split")
    if holds_recordings(catalog, config.data) or config.data.multi_label:
        if not set(catalog.classes) - {config.data.background}:
            raise TSMError(f"{data} has no events to learn")
    elif len(catalog.classes) < 2:
        remedy = (
            WINDOWS if has_times(catalog) else "If a file lists the labels, give that file as DATA."
        )
        raise TSMError(
            f"{data} has one class, {catalog.classes[0]!r}; training needs at least two. {remedy}"
        )
    else:
        if has_times(catalog):
            say(f"Each row is one clip, however long, and unlabelled time is not used. {WINDOWS}")
        if (name := config.data.background) not in (NO_ACTION, *catalog.classes):
            classes = some(catalog.classes)
            say(f"data.background {name!r} is none of the classes ({classes}), so all are events.")


def new_splits(listed: Catalog, config: Config, out: Path) -> tuple[Catalog, Skipped]:
    catalog, skipped = skip_missing(choose_splits(listed, config, out), config)
    settings = settled(catalog, config.data)
    if settings.window:
        catalog = measured(catalog, settings, skipped, catalog.splits)
    classes = classes_to_learn(catalog, "train", settings)
    if len(classes) < 2 and not settings.multi_label:
        raise TSMError(
            f"{classes[0]!r} fills the training recordings, so there is nothing to tell it from; "
            "add a recording without it, as a row with a path and no label"
        )
    for split in catalog.splits:  # now, and not after the cache has been filled
        check_labels(catalog, split, classes, settings)
    return replace(catalog, classes=classes), skipped


def choose_splits(catalog: Catalog, config: Config, out: Path) -> Catalog:
    """Recordings always get a validation split, on which their thresholds are chosen."""
    splits, group = catalog.labelled_splits(), config.data.group or catalog.groups
    if len(splits) > 1 and group:
        check_groups_apart(splits, group)
    if len(splits) == 1 or (holds_recordings(catalog, config.data) and "val" not in splits):
        (_, examples), *others = splits.items()
        made = with_validation(examples, catalog, config)
        if rank() == 0 and not (out / run_folder.CHECKPOINT_FILE).exists():
            write_split(out, made)
        splits = ordered(made | dict(others))
    if not group and rank() == 0:
        warn_of_shared_sources(splits)
    return replace(catalog, splits=splits)


def with_validation(examples: list[Example], catalog: Catalog, config: Config) -> Splits:
    fraction, group = config.data.val_fraction, config.data.group or catalog.groups
    splits = hold_out(examples, fraction, group, config.train.seed)
    has_events = any(example.label != config.data.background for example in splits.get("val", []))
    if fraction and not (group or has_events) and holds_recordings(catalog, config.data):
        splits = hold_out_by_time(examples, fraction)
        if "val" in splits:
            say("No whole recording with events can be spared, so the end of each is held out.")
    learnt = {example.label for example in splits["train"]}
    if unlearnt := {str(e.label) for e in examples if e.label not in learnt}:
        say(f"These classes have no event left to train on: {some(sorted(unlearnt))}.")
    return splits


def resumed_splits(
    listed: Catalog, config: Config, out: Path, ignored: Collection[str]
) -> tuple[Catalog, Skipped, bool]:
    """And whether the run has a cache. Videos that are gone keep their places in the order."""
    state = read_checkpoint(path := out / run_folder.CHECKPOINT_FILE)
    try:
        origin, is_cached = dict(state["origin"]), state["metrics"].get("cached", False)
        packed = state["videos"].numpy().tobytes() if "videos" in state else b""
        kept = unpack_videos(packed, listed) if packed else None
    except (AttributeError, KeyError, zlib.error) as error:
        raise TSMError(f"{path} is damaged: {error!r}") from None
    if kept is None:  # an older checkpoint has only hashes
        if gone := sorted(set().union(*read_split(out).values()) - {*listed.names()}):
            raise TSMError(
                f"cannot resume {out}: the data no longer has {some(gone)}. "
                "Put them back, or empty files of their names, which are skipped."
            )
        kept, skipped = new_splits(listed, config, out)
    require_same_origin(out, origin, describe_origin(config, kept, processes()), ignored)
    if packed:
        splits = {"never there": require_same_videos(out, kept, listed), **kept.splits}
        _, skipped = skip_missing(replace(kept, splits=splits), config)
    return kept, skipped, is_cached


def skip_missing(catalog: Catalog, config: Config) -> tuple[Catalog, Skipped]:
    """A split that is scored keeps its missing videos, so that its scores count them."""
    share = config.data.max_unreadable
    remedy = f"--data.max_unreadable allows a share of {share:g}"
    skipped = Skipped.among(catalog, share, remedy, holds_recordings(catalog, config.data))
    missing = skipped.add_missing(catalog)
    splits = {
        split: present if split == "train" else examples
        for split, examples in catalog.splits.items()
        if (present := [example for example in examples if example.name not in missing])
    }
    if "train" not in splits:
        raise TSMError("every training video is missing; --data.root says where the videos lie")
    return replace(catalog, splits=splits), skipped
