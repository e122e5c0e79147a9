"""What a run was started with, which must be the same for it to continue."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsm.config import Config
from tsm.data.catalog.listing import Catalog, Example
from tsm.errors import TSMError
from tsm.progress import some
from tsm.training.teacher import teacher_digest

MAY_CHANGE = (
    *("device", "data.root", "data.workers", "data.max_unreadable", "data.cache", "data.cache_gb"),
    *("train.checkpoint_seconds", "eval.crops", "eval.clips", "eval.size", "eval.iou"),
    "train.teacher",  # whose content counts, and not its place
)


def fixed_settings(config: Config) -> dict[str, Any]:
    fixed = {k: v for k, v in config.dotted().items() if k not in MAY_CHANGE}
    if config.data.decoder == "nvdec":  # whose frames are the same
        fixed["data.decoder"] = "pyav"
    return json.loads(json.dumps(fixed))


def describe_origin(config: Config, catalog: Catalog, processes: int) -> dict[str, Any]:
    """Where the data lies is no part of it."""
    lists = {f"the {split} split": rows for split, rows in catalog.splits.items()}
    return {
        **fixed_settings(config),
        "the number of processes": processes,
        **({"the teacher": teacher_digest(teacher)} if (teacher := config.train.teacher) else {}),
        "the list of classes": _digest(catalog.classes, "names"),
        **{name: _digest(rows, "videos") for name, rows in lists.items()},
    }


def require_same_origin(
    folder: Path, before: dict[str, Any], now: dict[str, Any], ignored: Collection[str]
) -> None:
    # A setting that is newer than the checkpoint was at its default.
    before = fixed_settings(Config()) | before
    differences = [
        f"{name} was {before.get(name)} and is now {now.get(name)}"
        for name in before | now
        if before.get(name) != now.get(name) and name not in ignored
    ]
    if differences:
        raise TSMError(
            f"cannot resume {folder}: {'; '.join(differences)}. "
            "Repeat the run's data and settings, or choose another --out."
        )


def pack_videos(catalog: Catalog) -> bytes:
    stored = {"classes": catalog.classes, "splits": catalog.splits, "extents": catalog.extents}
    return zlib.compress(json.dumps(stored).encode())


def unpack_videos(packed: bytes, listed: Catalog) -> Catalog:
    """The run's own classes and splits, in the place where `listed` lies."""
    stored = json.loads(zlib.decompress(packed))
    splits = {split: [Example(*row) for row in rows] for split, rows in stored["splits"].items()}
    extents = {
        split: {name: (start, end) for name, (start, end) in own.items()}
        for split, own in stored.get("extents", {}).items()
    }
    return replace(listed, classes=stored["classes"], splits=splits, extents=extents)


def require_same_videos(folder: Path, kept: Catalog, listed: Catalog) -> list[Example]:
    """Only videos that training has to skip may differ. Returns the new rows."""
    given = listed.labelled_splits().keys()

    def source(split: str) -> str:
        """The run may have made its validation split, or both, out of one."""
        return split if split in given else next(iter(given))

    before, now = (
        Counter((source(split), row) for split, rows in splits.items() for row in rows)
        for splits in (kept.splits, listed.labelled_splits())
    )
    missing = kept.missing() | listed.missing()
    if kept.extents and listed.tally:  # events are cut at the end of a video only if it opens
        missing |= {*listed.names()} - listed.tally.opened
    if odd := {row.name for _, row in (before - now) + (now - before)} - missing:
        raise TSMError(
            f"cannot resume {folder}: since it began, the data has gained, dropped or changed "
            f"{some(sorted(odd))}. Undo that, or start a new run with --model.start_from {folder}."
        )
    return [row for _, row in now - before]


def _digest(items: list[Any], noun: str) -> str:
    return (
        f"{len(items)} {noun} (hash {hashlib.sha256(json.dumps(items).encode()).hexdigest()[:12]})"
    )
