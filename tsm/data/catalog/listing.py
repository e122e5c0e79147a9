"""What a `DATA` lists, whichever form it has: classes, and the examples of each split."""

import functools
import hashlib
import math
import os
import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from tsm.errors import ArgumentError, TSMError
from tsm.video.video import PREPARED_SUFFIX

UNSPLIT = "all"
SPLIT_ORDER = ("train", "val", "test", UNSPLIT)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Example(NamedTuple):
    name: str
    """The video's path from the catalog's root, with forward slashes; or an absolute one."""
    label: str | None
    """None throughout a split whose labels are not published."""
    start: float = 0.0
    end: float = math.inf


Splits = dict[str, list[Example]]
Extents = dict[str, tuple[float, float]]
"""By a recording's name, the seconds of it that belong to a split."""


@dataclass(frozen=True)
class Tally:
    """What a file of intervals lists, and what did not reach the catalog as it was written."""

    recordings: int
    intervals: int
    left_out: Counter[str] = field(default_factory=Counter)
    """By reason, as is `shortened`."""
    shortened: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    """The known lengths of the recordings: the video's own, or else what the file states."""
    opened: frozenset[str] = frozenset()
    """Those whose length is the video's own."""


@dataclass(frozen=True)
class Catalog:
    root: Path
    classes: list[str]
    splits: Splits
    prepared: bool = False
    """Prepared data keeps its source's names, so that splits and groups come out the same."""
    has_intervals: bool = False
    """Its rows are events in recordings, as a labelling tool's are, and not clips."""
    groups: dict[str, str] = field(default_factory=dict)
    """By a video's name, what `data.group_by` puts it with."""
    extents: dict[str, Extents] = field(default_factory=dict)
    """For each split, once its recordings have been measured."""
    grouped_by: str | None = None
    """`folder`, or the column that `groups` come from."""
    background: str | None = None
    """The label of rows in which nothing happens, where that is not one of `classes`."""
    tally: Tally | None = field(default=None, compare=False)

    def file_of(self, name: str) -> str:
        """Where the video `name` lies, from the root."""
        return prepared_name(name) if self.prepared else name

    def path_of(self, name: str) -> Path:
        return self.root / self.file_of(name)

    def names(self) -> list[str]:
        """Each video once, however many clips are cut from it."""
        return list(dict.fromkeys(e.name for examples in self.splits.values() for e in examples))

    def labelled_splits(self) -> Splits:
        return {name: rows for name, rows in self.splits.items() if rows[0].label is not None}

    def only(self, *splits: str) -> "Catalog":
        return replace(self, splits={split: self.splits[split] for split in splits})

    def select(self, split: str | None) -> list[Example]:
        if split is None and len(self.splits) == 1:
            (split,) = self.splits
        if split not in self.splits:
            choices = ", ".join(self.splits)
            raise ArgumentError(f"split must be one of {choices} for this data, not {split!r}")
        if split not in self.labelled_splits():
            raise TSMError(
                f"the {split} split has no labels; `tsm evaluate --out DIR` predicts them"
            )
        return self.splits[split]

    def missing(self) -> set[str]:
        """The names that have no file. It lists each folder once, which suits a network disk."""
        entries = functools.cache(lambda folder: set(list_folder(self.root / folder)))

        def exists(file: str) -> bool:
            folder, slash, entry = file.rpartition("/")
            return entry in entries(folder + slash)

        return {name for name in self.names() if not exists(self.file_of(name))}

    def number_labels(self, examples: Sequence[Example], classes: Sequence[str]) -> list[int]:
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        for name, label, _, _ in examples:
            if label not in numbers:
                known = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
                close = get_close_matches(str(label), classes, n=1)
                remedy = f"did you mean {close[0]!r}?" if close else "rename or remove the class"
                if str(label).isdecimal() and not classes[0].isdecimal():
                    remedy = "a classes.txt beside a list gives its numbers their names"
                raise TSMError(
                    f"{self.path_of(name)} is of class {label!r}, which is not one of the model's "
                    f"({known}); {remedy}"
                )
        return [numbers[example.label] for example in examples]


def ordered(splits: Splits) -> Splits:
    return {name: splits[name] for name in SPLIT_ORDER if splits.get(name)}


def labels_to_learn(splits: Splits) -> set[str]:
    sources: Iterable[list[Example]] = [splits["train"]] if "train" in splits else splits.values()
    return {e.label for examples in sources for e in examples if e.label is not None}


def in_class_order(labels: Collection[str]) -> list[str]:
    if all(map(str.isdecimal, labels)):
        return sorted(labels, key=lambda label: (int(label), label))
    return sorted(labels)


def prepared_name(name: str) -> str:
    """A name that would lead out of the prepared folder gets a place inside it."""
    if name.startswith("/") or ":" in name[:2] or (".." in name and ".." in name.split("/")):
        folder, entry = posixpath.split(name)
        name = f"elsewhere/{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}/{entry}"
    return name + PREPARED_SUFFIX


def list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (a Path for each entry takes ten times as long)
    except (OSError, ValueError):
        return []
