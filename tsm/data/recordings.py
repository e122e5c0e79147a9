"""Long recordings with events in them: how long a window is, and which time a split owns."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import filterfalse, groupby, pairwise
from numbers import Real
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tsm.config import DataConfig, Decoder
from tsm.data.catalog.listing import Catalog, Example, Extents, Tally
from tsm.data.skipping import Skipped
from tsm.data.workers import map_unordered
from tsm.errors import TSMError, VideoError
from tsm.video.readers import open_timed

# Frames that are further apart than in the longest show no motion.
AUTO_SECONDS = 0.5, 8.0
# A smaller part would often lose an action at the edge of the frame.
WHOLE_FRAME_SCALE = 0.9, 1.0


class Recording(NamedTuple):
    """The seconds of a video that belong to one split, and the events within them."""

    name: str
    path: Path
    start: float
    end: float
    events: list[Example]


def holds_recordings(catalog: Catalog, config: DataConfig) -> bool:
    return catalog.has_intervals or config.window is not None


def settled(catalog: Catalog, config: DataConfig) -> DataConfig:
    """With a value for each setting whose default depends on the data."""
    if holds_recordings(catalog, config) and config.window in (None, "auto"):
        config = replace(config, window=_typical_length(catalog, config.background))
    if config.fit is None:
        is_whole = (config.window or config.region) and not config.multi_scale
        config = replace(config, fit="stretch" if is_whole else "crop")
    if config.fit != "crop" and config.crop_scale == DataConfig.crop_scale:
        config = replace(config, crop_scale=WHOLE_FRAME_SCALE)
    return config


def window_of(config: DataConfig) -> float:
    """Of settled settings. It is 0 for clips."""
    return float(config.window or 0)


def _typical_length(catalog: Catalog, background: str) -> float:
    rows = catalog.splits.get("train") or [e for rows in catalog.splits.values() for e in rows]
    lengths = [e.end - e.start for e in rows if e.label != background and e.end < math.inf]
    if not lengths:
        raise TSMError(
            "data.window auto follows the events' length, but no event has a start and an end; "
            "give it seconds"
        )
    shortest, longest = AUTO_SECONDS
    return round(min(max(median(lengths), shortest), longest), 1)


def measured(
    catalog: Catalog, config: DataConfig, skipped: Skipped, splits: Iterable[str]
) -> Catalog:
    """With the extents of `splits`. A recording that cannot be read has none."""
    missing, splits = catalog.missing(), list(splits)
    names = [*{e.name: None for s in splits for e in catalog.splits[s] if e.name not in missing}]
    paths = [catalog.path_of(name) for name in names]
    tally = catalog.tally or Tally(0, 0)
    durations: dict[Path, float | VideoError] = {
        catalog.path_of(name): tally.seconds[name] for name in tally.opened
    }
    unknown = [path for path in paths if path not in durations]
    durations.update(map_unordered(partial(_duration, config.decoder), unknown, config.workers))
    rows = defaultdict(list)
    for split, examples in catalog.splits.items():
        for example in examples:
            rows[example.name].append((split, example))
    extents: dict[str, Extents] = {split: {} for split in splits}
    for name, path in zip(names, paths, strict=True):
        if isinstance(duration := durations[path], VideoError):
            skipped.add_recording(path, duration)
            continue
        for split, (start, end) in _divide(rows[name], duration, window_of(config)).items():
            if split in extents and start < end:
                extents[split][name] = start, end
    catalog = replace(catalog, extents=extents)
    for split in filterfalse(extents.get, splits):
        if any(
            isinstance(durations.get(catalog.path_of(e.name)), Real) for e in catalog.splits[split]
        ):
            raise TSMError(
                f"the recordings are too short to be split by time, which leaves the {split} split "
                "nothing; add recordings, shorten --data.window, or set --data.val_fraction 0"
            )
        raise TSMError(f"no recording of the {split} split can be read; `tsm inspect` says why")
    return catalog


def _duration(decoder: Decoder, path: Path) -> float | VideoError:
    try:
        return open_timed(path, decoder)[2]
    except VideoError as error:
        return error


def _divide(rows: list[tuple[str, Example]], duration: float, gap: float) -> Extents:
    """Where the rows of one recording change their split, it is cut, and `gap` is left out."""
    rows = sorted(rows, key=lambda row: row[1].start)
    runs = [(split, [e for _, e in run]) for split, run in groupby(rows, lambda row: row[0])]
    if len(dict(runs)) < len(runs):
        raise TSMError(
            f"the rows of {rows[0][1].name} go back and forth between splits, so its background "
            "would be on both sides; give a split whole recordings, or one stretch of each"
        )
    cuts = [
        min((min(max(e.end for e in before), after[0].start) + after[0].start) / 2, duration)
        for (_, before), (_, after) in pairwise(runs)
    ]
    spans = zip([0.0, *cuts], [*(cut - gap for cut in cuts), duration], strict=True)
    return dict(zip(dict(runs), spans, strict=True))


def recordings_of(catalog: Catalog, split: str, background: str) -> list[Recording]:
    """Of a measured catalog. An event of another split counts where it reaches into this one."""
    found = {
        name: Recording(name, catalog.path_of(name), start, end, [])
        for name, (start, end) in catalog.extents[split].items()
    }
    rows = (example for examples in catalog.splits.values() for example in examples)
    for name, label, start, end in dict.fromkeys(rows):
        if (recording := found.get(name)) and label not in (background, None):
            start, end = max(start, recording.start), min(end, recording.end)
            if start < end:
                recording.events.append(Example(name, label, start, end))
    return list(found.values())
