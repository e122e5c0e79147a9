"""Finds the videos in a folder or a table, for jobs that need no labels."""

import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeVar

from tsm.config import DataConfig
from tsm.data.catalog.class_folders import holds_frames, videos_under
from tsm.data.catalog.clip_table import find_clip_table, read_clips
from tsm.data.catalog.listing import Example
from tsm.data.catalog.locator import Locator
from tsm.data.catalog.manifest import MANIFEST
from tsm.data.catalog.sources import TABLE_SUFFIXES, read_catalog
from tsm.data.catalog.tools.formats import is_exported_table
from tsm.errors import TSMError

Entry = TypeVar("Entry")


class Span(NamedTuple):
    """A part of a video, in seconds."""

    video: str
    start: float
    end: float


def videos_in(entry: Entry, root: str | PathLike[str] | None = None) -> list[Entry | str | Span]:
    """Whatever is not a table or a folder of videos is itself the video."""
    if not isinstance(entry, str | PathLike):
        return [entry]
    path = Path(entry)
    if (path / MANIFEST).exists() or (path.suffix.lower() in TABLE_SUFFIXES and path.is_file()):
        return list(_listed(path, Path(root).expanduser() if root else path.parent))
    if not path.is_dir():
        return [entry]
    if found := [str(path / name) for name in videos_under(path)]:
        return list(found)
    if holds_frames(path):
        return [entry]
    raise TSMError(f"{path} holds no videos and no numbered frames")


def _listed(data: Path, root: Path) -> Iterator[str | Span]:
    rows: list[tuple[Path, Example]]
    is_own_file = data.is_file() and not is_exported_table(data)
    if is_own_file and (table := find_clip_table(data, is_test=True)):
        examples = read_clips(table, "test", Locator(root), DataConfig(), labels=False)
        rows = [(root / example.name, example) for _, _, example in examples]
    else:
        catalog = read_catalog(data, DataConfig(root=str(root)))
        rows = [(catalog.path_of(e.name), e) for split in catalog.splits.values() for e in split]
    if not rows:
        raise TSMError(f"{data} lists no videos")
    for path, (_, _, start, end) in rows:
        yield str(path) if end == math.inf else Span(str(path), start, end)
