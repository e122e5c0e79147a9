"""Fits intervals to their recordings, and counts what does not fit."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tsm.config import DataConfig, Decoder
from tsm.data.catalog.listing import Catalog, Example, Tally
from tsm.data.workers import map_unordered
from tsm.errors import VideoError
from tsm.video.readers import open_video

log = logging.getLogger(__name__)

POINT = "point events"
REVERSED = "intervals that end before they start"
UNLABELLED = "intervals without a label"
EARLY = "intervals that end before their video starts"
LATE = "intervals that start past their video's end"
STARTS_EARLY = "intervals that start before their video"
ENDS_LATE = "intervals that end past their video"
VIDEOS_A_WORKER = 16


class Length(NamedTuple):
    seconds: float
    frames: int = 0
    """0 if a file of labels states the length, and the video is not there."""
    times: np.ndarray | None = None

    @property
    def period(self) -> float:
        return self.seconds / self.frames if self.frames else 0.0


def length_of(path: Path, decoder: Decoder, with_times: bool = False) -> Length | None:
    try:
        with open_video(path, decoder=decoder) as video:
            times = np.array(video.times) if with_times else None
            return Length(video.duration, len(video), times) if video.duration else None
    except VideoError:  # whoever reads its frames says why
        return None


def measure(catalog: Catalog, config: DataConfig, with_times: bool = False) -> dict[str, Length]:
    """The labelled recordings that are there and can be read."""
    labelled = {e.name for rows in catalog.labelled_splits().values() for e in rows}
    names = {catalog.path_of(name): name for name in sorted(labelled - catalog.missing())}
    work = partial(length_of, decoder=config.decoder, with_times=with_times)
    found = map_unordered(work, list(names), config.workers, VIDEOS_A_WORKER)
    return {names[path]: length for path, length in found if length}


def with_background(catalog: Catalog, background: str) -> Catalog:
    """Its rows get today's name for it, which is not a class."""
    names = {background.casefold(), (catalog.background or background).casefold()}
    splits = {
        split: [
            row._replace(label=background) if (row.label or "").casefold() in names else row
            for row in rows
        ]
        for split, rows in catalog.splits.items()
    }
    classes = [name for name in catalog.classes if name.casefold() not in names]
    return replace(catalog, classes=classes, splits=splits, background=background)


def has_times(catalog: Catalog) -> bool:
    rows = (row for examples in catalog.splits.values() for row in examples)
    return (
        catalog.has_intervals
        or catalog.tally is not None
        or any(row.end < math.inf for row in rows)
    )


def tally_of(catalog: Catalog) -> Tally:
    """A row that only lists its recording is no interval."""
    rows = (row for examples in catalog.labelled_splits().values() for row in examples)
    intervals = sum(row != Example(row.name, catalog.background) for row in rows)
    return catalog.tally or Tally(len(catalog.names()), intervals)


def fit_to_videos(catalog: Catalog, config: DataConfig, lengths: Mapping[str, Length]) -> Catalog:
    """Each recording keeps the intervals that lie in it, or else one row that lists it as empty."""
    catalog = with_background(catalog, config.background)
    tally = replace(
        tally_of(catalog),
        seconds={name: length.seconds for name, length in lengths.items()},
        opened=frozenset(name for name, length in lengths.items() if length.frames),
    )
    splits, lost = dict(catalog.splits), set()
    for split, rows in catalog.labelled_splits().items():
        kept = []
        for row in rows:
            length = lengths.get(row.name, Length(math.inf))
            if reason := _fault(row, length):
                tally.left_out[reason] += 1
                lost.add(row.label)
            elif row != Example(row.name, config.background):
                kept.append(_shortened(row, length, tally.shortened))
        eventful = {row.name for row in kept}
        empty = dict.fromkeys(row.name for row in rows if row.name not in eventful)
        splits[split] = kept + [Example(name, config.background) for name in empty]
    lost -= {row.label for rows in splits.values() for row in rows}
    classes = [name for name in catalog.classes if name not in lost]
    warn_of_losses(tally)
    return replace(catalog, classes=classes, splits=splits, has_intervals=True, tally=tally)


def by_reason(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in counts.items())


def warn_of_losses(tally: Tally) -> None:
    changes = {"Left out": tally.left_out, "Shortened": tally.shortened}
    sentences = [f"{change}: {by_reason(counts)}." for change, counts in changes.items() if counts]
    if tally.left_out[LATE]:
        sentences.append("Times in another unit, or at a wrong frame rate, lie past the end too.")
    if sentences:
        log.warning("%s", " ".join(sentences))


def _fault(row: Example, length: Length) -> str | None:
    if row.end <= row.start:
        return POINT if row.end == row.start else REVERSED
    if not row.label:
        return UNLABELLED
    if row.end <= 0:
        return EARLY
    return LATE if row.start >= length.seconds else None


def _shortened(row: Example, length: Length, counts: Counter[str]) -> Example:
    if row.start < 0:
        counts[STARTS_EARLY] += 1
    if row.end == math.inf:
        return row
    if row.end > length.seconds + length.period:  # less is rounding
        counts[ENDS_LATE] += 1
    return row._replace(start=max(row.start, 0.0), end=min(row.end, length.seconds))
