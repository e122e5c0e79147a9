"""What `tsm inspect` says of intervals in recordings, in numbers and as lines of text."""

import math
import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import timedelta
from statistics import median
from typing import Any

from tsm.data.catalog.intervals import by_reason, tally_of
from tsm.data.catalog.listing import Catalog
from tsm.data.catalog.text import escaped

Timeline = dict[str, Any]
"""A recording's `video`, its `seconds` if they are known, and its `intervals`."""

DRAWN_RECORDINGS = 20
LISTED_CLASSES = 30
COLUMNS, NAME_COLUMNS = 60, 28
SYMBOLS = string.ascii_uppercase + string.ascii_lowercase
NOTHING, SEVERAL, OTHER = ".", "+", "*"


def interval_report(catalog: Catalog, measured: Mapping[str, float]) -> dict[str, Any]:
    tally = tally_of(catalog)
    seconds = {**tally.seconds, **measured}
    intervals: dict[str, list[list[Any]]] = {name: [] for name in catalog.names()}
    lengths: dict[str, list[float | None]] = defaultdict(
        list, {name: [] for name in catalog.classes}
    )
    for examples in catalog.labelled_splits().values():
        for name, label, start, end in examples:
            if label != catalog.background:
                last = seconds.get(name) if end == math.inf else end
                intervals[name].append([start, last, label])
                lengths[str(label)].append(last and round(last - start, 6))
    timelines = [
        {"video": name, "seconds": seconds.get(name), "intervals": own}
        for name, own in intervals.items()
    ]
    return {
        "recordings": tally.recordings,
        "intervals": tally.intervals,
        "hours": sum(map(extent_of, timelines)) / 3600,
        "events": {
            label: {"count": len(own), "seconds": spread([*filter(None, own)])}
            for label, own in lengths.items()
        },
        "left_out": dict(tally.left_out),
        "shortened": dict(tally.shortened),
        "timelines": timelines,
    }


def spread(values: list[float]) -> dict[str, float] | None:
    return {"min": min(values), "median": median(values), "max": max(values)} if values else None


def extent_of(timeline: Timeline) -> float:
    """A recording of unknown length lasts at least as long as its intervals."""
    return timeline["seconds"] or max((end or 0 for _, end, _ in timeline["intervals"]), default=0)


def worth_drawing(timelines: list[Timeline], most: int) -> list[Timeline]:
    return sorted(timelines, key=lambda timeline: not timeline["intervals"])[:most]


def describe_intervals(report: dict[str, Any]) -> Iterator[str]:
    timelines, events = report["timelines"], report["events"]
    hours = f"{report['hours']:.2f} hours ({timedelta(seconds=round(3600 * report['hours']))})"
    if unknown := sum(timeline["seconds"] is None for timeline in timelines):
        hours = f"at least {hours}, as the length of {unknown} is not known"
    yield f"{report['recordings']} recordings, {report['intervals']} intervals, {hours}"
    yield f"left out: {by_reason(report['left_out']) or 'none'}"
    if report["shortened"]:
        yield f"shortened: {by_reason(report['shortened'])}"

    drawn = worth_drawing(timelines, DRAWN_RECORDINGS)
    shown = Counter(label for timeline in drawn for _, _, label in timeline["intervals"])
    listed = sorted(
        sorted(events, key=lambda label: -shown[label])[:LISTED_CLASSES], key=[*events].index
    )
    symbols = dict(zip(listed, SYMBOLS, strict=False))
    for label, symbol in symbols.items():
        count, seconds = events[label]["count"], events[label]["seconds"]
        lengths = (
            " of {min:.4g} to {max:.4g} s, median {median:.4g}".format(**seconds) if seconds else ""
        )
        yield f"  {symbol} {label}: {count} event(s){lengths}"
    if len(events) > len(listed):
        yield f"  {OTHER} {len(events) - len(listed)} more classes, which --json lists"
    yield f"each recording from start to end; {SEVERAL} is several classes:"
    for timeline in drawn:
        name, seconds = escaped(timeline["video"]), extent_of(timeline)
        name = name if len(name) <= NAME_COLUMNS else f"...{name[3 - NAME_COLUMNS :]}"
        length = f"{seconds:.0f} s{'' if timeline['seconds'] else ' or more'}" if seconds else "?"
        yield f"  {_line(timeline, symbols)} {name:{NAME_COLUMNS}} {length}"
    if len(timelines) > len(drawn):
        yield f"  and {len(timelines) - len(drawn)} more, which --json lists"


def _line(timeline: Timeline, symbols: dict[str, str]) -> str:
    """An interval gets at least one column, however short it is."""
    cells: list[set[str]] = [set() for _ in range(COLUMNS)]
    seconds = extent_of(timeline) or 1
    for start, end, label in timeline["intervals"]:
        first = min(round(start / seconds * COLUMNS), COLUMNS - 1)
        stop = round(min((end or seconds) / seconds, 1) * COLUMNS)
        for cell in cells[first : max(stop, first + 1)]:
            cell.add(label)
    return "".join(
        SEVERAL if len(cell) > 1 else symbols.get(min(cell), OTHER) if cell else NOTHING
        for cell in cells
    )
