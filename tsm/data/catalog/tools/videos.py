"""Finds the videos that a tool names, mostly by their place on somebody else's computer."""

import functools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from tsm.config import DataConfig
from tsm.data.catalog.intervals import length_of
from tsm.data.catalog.locator import find_by_stem, loose, stem_of
from tsm.data.catalog.text import escaped
from tsm.errors import TSMError

Paths = tuple[str, ...]
EXACT = 1000


class Match(NamedTuple):
    folders: int
    """How many of the folders around the video are as the file says."""
    name: str


class Videos:
    def __init__(self, folder: Path, root: Path, config: DataConfig) -> None:
        """`folder` holds the tool's files."""
        self._folder, self._root, self._config = folder, root, config
        self._find = functools.cache(self._search)

    def seconds_of(self, path: str) -> float | None:
        match = self._find((path,))
        length = match and length_of(self._root / match.name, self._config.decoder)
        return length.seconds if length else None

    def names(self, listed: Iterable[Paths]) -> dict[Paths, str]:
        """An absent video gets its file's name or, if that would make two one, its whole path."""
        matches = {paths: self._find(paths) for paths in listed}
        # If day1/cam.mp4 is there, it does not stand in for day2/cam.mp4.
        best = {match.name: match for match in sorted(filter(None, matches.values()))}
        plain = {paths: posixpath.basename(spellings(paths[-1])[-1]) for paths in matches}
        uses = Counter(plain.values())
        names = {}
        for paths, match in matches.items():
            if match and match == best[match.name]:
                names[paths] = match.name
            else:
                is_plain = uses[plain[paths]] == 1 and not match
                names[paths] = escaped(plain[paths] if is_plain else spellings(paths[0])[-1])
        return names

    def _search(self, paths: Paths) -> Match | None:
        written = [spelling for path in paths for spelling in spellings(path)]
        places = [base / path for path in written for base in (self._root, self._folder)]
        exact = [self._name_of(p) for p in places if os.path.isfile(p)]  # noqa: PTH113 (no errors)
        for name in exact:
            if self._config.root is None or not (
                name.startswith("../") or Path(name).is_absolute()
            ):
                return Match(EXACT, name)
        for path in written:
            if match := self._by_name(path):
                return match
        return Match(EXACT, exact[0]) if exact else None

    def _name_of(self, place: Path) -> str:
        """The path from the root, unless that leads out of it and so depends on links."""
        place, root = Path(os.path.normpath(place.absolute())), self._root.absolute()
        for inner, outer in (place, root), (place.parent.resolve() / place.name, root.resolve()):
            if inner.is_relative_to(outer):
                return inner.relative_to(outer).as_posix()
        return place.as_posix()

    def _by_name(self, path: str) -> Match | None:
        *folders, entry = loose(path).split("/")
        ranked = defaultdict(list)
        for name in self._by_stem.get(stem_of(entry), ()):
            *own_folders, own_entry = loose(name).split("/")
            shared = sum(takewhile(bool, map(eq, folders[::-1], own_folders[::-1])))
            ranked[shared, shared == len(own_folders), own_entry == entry].append(name)
        if not ranked:
            return None
        first, *others = ranked[rank := max(ranked)]
        if others:
            raise TSMError(
                f"{path} could be {self._root / first} or {self._root / others[0]}; "
                "give --data.root a folder that holds only one of them"
            )
        return Match(rank[0], first)

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = defaultdict(list)
        for stem, found in find_by_stem(self._root).items():
            uploaded = re.sub(r"[^-\w.]", "", loose(stem).strip().replace(" ", "_"))
            for key in {loose(stem), uploaded}:
                names[key] += found
        return names


def spellings(written: str) -> list[str]:
    """The paths that an address or a path of any system may mean. A login and a query go."""
    path = written.strip().replace("\\", "/")
    if path.lower().startswith("file:"):
        path = re.sub(r"^file:(//localhost|//(?=/|\w:|\.))?(/(?=\w:))?", "", path, flags=re.I)
    elif re.match(r"\w\w+://", path):
        path = urlsplit(re.sub(r"//[^/]*", "//host", path, count=1)).path.lstrip("/")
    return [posixpath.normpath(each) for each in dict.fromkeys([path, unquote(path)])]
