"""Finds the files that an annotation means."""

import functools
import logging
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from tsm.data.catalog.class_folders import Entry, holds_frames, visible_entries
from tsm.data.catalog.listing import list_folder
from tsm.errors import TSMError, masked
from tsm.video.video import has_video_suffix

log = logging.getLogger(__name__)


class Locator:
    """Turns a path as it was typed into that on the disk, listing each folder only once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries = functools.cache(lambda folder: set(list_folder(root / folder)))
        self._loose_entries = functools.cache(self._by_loose_name)
        self._folder = functools.cache(self._resolve_folder)

    def find(self, typed: str) -> str:
        """Forgives backslashes, case, the spelling of accents, and a missing extension."""
        if not typed:
            raise ValueError("the path is missing")
        if "\n" in typed or "\0" in typed:
            raise ValueError(f"{typed!r} is not a path")
        return self._resolve(posixpath.normpath(masked(typed).replace("\\", "/")))

    def has(self, name: str) -> bool:
        folder, slash, entry = name.rpartition("/")
        return entry in self._entries(folder + slash)

    def _resolve(self, path: str) -> str:
        folder, slash, entry = path.rpartition("/")
        folder = self._folder(folder + slash)
        if entry not in self._entries(folder):
            entry, *others = self._loose_entries(folder).get(loose(entry), [entry])
            if others:
                raise ValueError(f"{path} could be {entry} or {others[0]}")
        return folder + entry

    def _resolve_folder(self, folder: str) -> str:
        return f"{self._resolve(folder[:-1])}/" if folder.strip("/") else folder

    def _by_loose_name(self, folder: str) -> dict[str, list[str]]:
        entries = defaultdict(list)
        for entry in sorted(self._entries(folder)):
            for name in {entry, stem_of(entry)}:
                entries[loose(name)].append(entry)
        return entries


def loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] if has_video_suffix(name) else name


def find_by_stem(root: Path, stems: Collection[str] | None = None) -> dict[str, list[str]]:
    """The videos and frame folders at any depth under `root` that are named by one of `stems`.

    Without `stems`, every video file.
    """

    def search(folder: Path | Entry, prefix: str) -> Iterator[tuple[str, str]]:
        for entry in visible_entries(folder):
            if not entry.is_dir():
                if has_video_suffix(entry.name) and (stems is None or stem_of(entry.name) in stems):
                    yield stem_of(entry.name), prefix + entry.name
            elif entry.name in (stems or ()):
                yield entry.name, prefix + entry.name
            elif not holds_frames(entry):
                try:
                    yield from search(entry, f"{prefix}{entry.name}/")
                except TSMError as error:
                    log.warning("Not looking for videos in %s: %s.", entry.path, error)

    found = defaultdict(list)
    for stem, name in search(root, ""):
        found[stem].append(name)
    return found
