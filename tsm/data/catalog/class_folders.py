"""Finds the labelled videos in a folder of class folders."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tsm.data.catalog.listing import (
    SPLIT_NAMES,
    UNSPLIT,
    Catalog,
    Example,
    labels_to_learn,
    list_folder,
    ordered,
)
from tsm.data.catalog.text import clean_label, escaped
from tsm.errors import TSMError
from tsm.video.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, has_video_suffix

log = logging.getLogger(__name__)

LAYOUT = "expected CLASS/VIDEO, or the same under train/, val/ and test/"
VIDEO_ENDINGS = tuple(VIDEO_SUFFIXES)
LITTER = (".", "__MACOSX", "Thumbs.db", "desktop.ini")
NAMED_FILES = 10

Entry = os.DirEntry[str]


def read_class_folders(root: Path) -> Catalog:
    """Without split folders there is one split, "all"."""
    entries = visible_entries(root)
    folders: dict[str, Entry] = {}
    for entry in filter(_is_split_folder, entries):
        split = SPLIT_NAMES[entry.name.lower()]
        if folders.setdefault(split, entry) != entry:
            twins = f"{folders[split].path} and {entry.path}"
            raise TSMError(f"{twins} are both the {split} split; keep one")
    if folders:
        _warn_of_strays(root, [entry for entry in entries if entry not in folders.values()])
    prefixes = {split: f"{entry.name}/" for split, entry in folders.items()} or {UNSPLIT: ""}
    splits = ordered({split: _examples(root, prefix) for split, prefix in prefixes.items()})
    if (classes := labels_to_learn(splits)) <= SPLIT_NAMES.keys():
        raise TSMError(
            f"{root} has no videos in class folders; {LAYOUT}. "
            "If a file lists the labels, give that file as DATA."
        )
    return Catalog(root, sorted(classes), splits)


def has_class_folders(root: Path) -> bool:
    return any(
        has_class_folders(folder)
        if folder.name.lower() in SPLIT_NAMES
        else any(videos_under(folder))
        for folder in map(Path, filter(os.DirEntry.is_dir, visible_entries(root)))
    )


def visible_entries(folder: Path | Entry) -> list[Entry]:
    """It refuses a link that would take a walk through the folders round in a circle."""
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(LITTER)]
        links = [Path(entry) for entry in visible if entry.is_symlink() and entry.is_dir()]
    except OSError as error:
        raise TSMError(f"cannot list {error.filename}: {error.strerror}") from None
    if links:
        above = {path.resolve() for path in Path(os.path.normpath(links[0].absolute())).parents}
        if loop := next((link for link in links if link.resolve() in above), None):
            raise TSMError(f"{loop} is a symbolic link that leads in a loop; remove it")
    return sorted(visible, key=lambda entry: entry.name)


def holds_frames(folder: Path | Entry) -> bool:
    """Images beside a video file are its thumbnails, or a phone's photos."""
    names = [name.lower() for name in list_folder(Path(folder)) if name[0] != "."]
    return not any(name.endswith(VIDEO_ENDINGS) for name in names) and any(
        name.endswith(IMAGE_SUFFIXES) and re.search(r"\d", name) for name in names
    )


def _is_split_folder(entry: Entry) -> bool:
    # "train" can be a class too, but a class holds videos where a split holds folders of them.
    return (
        entry.name.lower() in SPLIT_NAMES
        and entry.is_dir()
        and any(child.is_dir() and not holds_frames(child) for child in visible_entries(entry))
    )


def _examples(root: Path, prefix: str) -> list[Example]:
    examples, entries = [], visible_entries(root / prefix)
    _warn_of_strays(root / prefix, [entry for entry in entries if not entry.is_dir()])
    others: list[str] = []
    for folder in filter(os.DirEntry.is_dir, entries):
        if (label := escaped(clean_label(folder.name))) != clean_label(folder.name):
            log.warning("The name of %r is not plain UTF-8; its class is %s.", folder.path, label)
        names = _videos(visible_entries(folder), f"{prefix}{folder.name}/", others)
        if not (found := [Example(name, label) for name in names]):
            log.warning("Ignoring %s: it holds no videos.", folder.path)
        examples += found
    if others:
        # One of each extension comes first, or a thousand thumbnails would hide a video.
        kinds = {name.rpartition(".")[2].lower(): name for name in reversed(others)}
        named = list(dict.fromkeys([*reversed(kinds.values()), *others]))[:NAMED_FILES]
        log.warning(
            "Ignoring %d file(s) in %s without a video's extension, such as %s. "
            "A table can list a video of any name.",
            *(len(others), root, ", ".join(named)),
        )
    return examples


def _videos(entries: list[Entry], prefix: str, others: list[str]) -> Iterator[str]:
    """The files that it passes over go into `others`."""
    for entry in entries:
        if holds_frames(entry) if entry.is_dir() else has_video_suffix(entry.name):
            yield prefix + entry.name
        elif entry.is_dir():
            yield from _videos(visible_entries(entry), f"{prefix}{entry.name}/", others)
        else:
            others.append(prefix + entry.name)


def _warn_of_strays(folder: Path, entries: list[Entry]) -> None:
    if strays := list(_videos(entries, "", [])):
        log.warning(
            "Ignoring %d video(s), such as %s: %s.", len(strays), folder / strays[0], LAYOUT
        )


def videos_under(folder: Path) -> Iterator[str]:
    """At any depth, by their paths from `folder`."""
    return _videos(visible_entries(folder), "", [])
