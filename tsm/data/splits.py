"""Finds the labelled videos in a folder of class folders."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from tsm.data.video import is_video
from tsm.errors import ArgumentError, TSMError

log = logging.getLogger(__name__)

UNSPLIT = "all"
SPLIT_FOLDERS = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
LAYOUT = "expected CLASS/VIDEO, or the same under train/, val/ and test/"


class Example(NamedTuple):
    path: Path
    label: str


Splits = dict[str, list[Example]]


def find_splits(data: str | PathLike[str]) -> Splits:
    """The videos of each split that has any. Without split folders there is one, "all"."""
    root = Path(data)
    if not root.is_dir():
        raise TSMError(f"{root} is not a folder; {LAYOUT}")
    folders: dict[str, Path] = {}
    for entry in filter(_is_split_folder, _entries(root)):
        name = SPLIT_FOLDERS[entry.name.lower()]
        if folders.setdefault(name, entry) != entry:
            raise TSMError(f"{folders[name]} and {entry} are both the {name} split; keep one")
    if folders:
        _warn_of_strays([entry for entry in _entries(root) if entry not in folders.values()])
    found = {name: _examples(folder) for name, folder in (folders or {UNSPLIT: root}).items()}
    splits = {name: found[name] for name in ("train", "val", "test", UNSPLIT) if found.get(name)}
    if set(class_names(splits)) <= SPLIT_FOLDERS.keys():
        raise TSMError(f"{root} has no videos in class folders; {LAYOUT}")
    return splits


def select_split(splits: Splits, name: str | None) -> list[Example]:
    if name is None and len(splits) == 1:
        (name,) = splits
    if name not in splits:
        raise ArgumentError(f"split must be one of {', '.join(splits)} for this data, not {name!r}")
    return splits[name]


def class_names(splits: Splits) -> list[str]:
    """The classes that there are videos to learn from, sorted."""
    sources = [splits["train"]] if "train" in splits else splits.values()
    return sorted({example.label for examples in sources for example in examples})


def number_labels(examples: Sequence[Example], classes: Sequence[str]) -> list[int]:
    numbers = {name: number for number, name in enumerate(classes)}
    for path, label in examples:
        if label not in numbers:
            known = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
            raise TSMError(
                f"{path} is of class {label!r}, which is not one of the model's ({known}); "
                "rename or remove its class folder"
            )
    return [numbers[example.label] for example in examples]


def _is_split_folder(entry: Path) -> bool:
    # "train" can be a class too, but a class holds videos where a split holds folders of them.
    return (
        entry.name.lower() in SPLIT_FOLDERS
        and entry.is_dir()
        and any(child.is_dir() and not is_video(child) for child in _entries(entry))
    )


def _examples(folder: Path) -> list[Example]:
    examples = []
    _warn_of_strays([entry for entry in _entries(folder) if not entry.is_dir()])
    for class_folder in filter(Path.is_dir, _entries(folder)):
        # macOS and Linux may spell one accented name with different code points.
        label = unicodedata.normalize("NFC", class_folder.name)
        found = [Example(path, label) for path in _videos(_entries(class_folder))]
        if not found:
            log.warning("Ignoring %s: it holds no videos.", class_folder)
        examples += found
    return examples


def _videos(entries: list[Path]) -> Iterator[Path]:
    for entry in entries:
        if is_video(entry):
            yield entry
        elif entry.is_dir():
            yield from _videos(_entries(entry))


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise TSMError(f"cannot list {folder}: {error.strerror}") from None
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def _warn_of_strays(entries: list[Path]) -> None:
    if strays := list(_videos(entries)):
        log.warning("Ignoring %d video(s), such as %s: %s.", len(strays), strays[0], LAYOUT)
