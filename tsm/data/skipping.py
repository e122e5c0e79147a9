"""Keeps count of the clips that could not be read."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from tsm.data.catalog.listing import Catalog
from tsm.errors import VideoError

log = logging.getLogger(__name__)

NAMED_MISSING = 10
WHOLE = 0.0, math.inf


@dataclass(frozen=True)
class Failure:
    clip: tuple[str, float, float]
    """The path, the start and the end."""
    message: str


class Skipped:
    """Names each failure once, and raises when over `share` of `total` clips have failed.

    With `recordings` it counts those, however many events each has.
    """

    def __init__(self, total: int, share: float, remedy: str, recordings: bool = False) -> None:
        self._total, self._share, self._remedy = total, share, remedy
        self._are_recordings = recordings
        self._clips: set[tuple[str, float, float]] = set()
        self._damaged: set[str] = set()

    @classmethod
    def among(cls, catalog: Catalog, share: float, remedy: str, recordings: bool) -> "Skipped":
        total = len(catalog.names()) if recordings else sum(map(len, catalog.splits.values()))
        return cls(total, share, remedy, recordings)

    def __len__(self) -> int:
        return len(self._clips)

    def add(self, failure: Failure) -> None:
        """A window is only a part of a recording, and does not count against it."""
        if not self._are_recordings:
            self._count(failure)
        elif (path := failure.clip[0]) not in self._damaged and (path, *WHOLE) not in self._clips:
            self._damaged.add(path)
            log.warning("Skipping the windows that meet damage, as in %s", failure.message)

    def add_recording(self, path: Path, error: VideoError) -> None:
        self._count(Failure((str(path), *WHOLE), str(error)))

    def _count(self, failure: Failure) -> None:
        if failure.clip not in self._clips:
            self._clips.add(failure.clip)
            self._check(failure.message)
            log.warning("Skipping %s", failure.message)

    def merge(self, others: list["Skipped"]) -> None:
        """Counts what other processes have found, and named, as well."""
        self._clips.update(*(other._clips for other in others))
        self._check("too many videos cannot be read")

    def add_missing(self, catalog: Catalog) -> set[str]:
        """Counts the absent videos at once, so that a wrong root fails before any work is done."""
        missing = catalog.missing()
        if not missing:
            return missing
        absent = [e for examples in catalog.splits.values() for e in examples if e.name in missing]
        for name, _, start, end in absent:
            span = WHOLE if self._are_recordings else (start, end)
            self._clips.add((str(catalog.path_of(name)), *span))
        paths = [catalog.path_of(name) for name in sorted(missing)[:NAMED_MISSING]]
        hint = "" if catalog.prepared else " (--data.root says where the videos lie)"
        self._check(f"{paths[0]}: no such file or folder{hint}")
        for path in paths:
            log.warning("Skipping %s: no such file or folder", path)
        if len(missing) > len(paths):
            log.warning("Skipping %d more missing videos.", len(missing) - len(paths))
        return missing

    def _check(self, message: str) -> None:
        if len(self) > self._share * self._total:
            raise VideoError(
                f"{message}\n{len(self)} of {self._total} videos have failed so far. "
                f"`tsm inspect` looks for more; {self._remedy}."
            )
