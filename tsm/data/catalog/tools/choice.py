"""Chooses among the tiers, attributes or controls that could hold a file's classes."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from tsm.data.catalog.tools.recording import Recording
from tsm.errors import ArgumentError

log = logging.getLogger(__name__)

SHOWN_LABELS = 3
Sources = dict[str, list[str]]
"""The distinct labels of each source."""


def sources_of(recordings: Iterable[Recording]) -> Sources:
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for recording in recordings:
        for interval in recording.intervals:
            if interval.source and not recording.fault:
                labels[interval.source][interval.label] = None
    return {source: [*filter(None, found)] for source, found in labels.items()}


def names_in(wanted: str, known: Collection[str], sources: Sources) -> list[str]:
    """Those that `data.labels_from` lists. A name may itself hold a comma."""
    names = [wanted] if wanted in known else [name.strip() for name in wanted.split(",")]
    spelt = {name.strip().casefold(): name for name in known}
    names = [name if name in known else spelt.get(name.casefold(), name) for name in names]
    if (unknown := next((name for name in names if name not in known), None)) is not None:
        raise ArgumentError(f"--data.labels_from: there is no {unknown!r}. {_offer(sources)}")
    return names


def ambiguous(noun: str, sources: Sources, more: str = "") -> ArgumentError:
    remedy = "say which with --data.labels_from, or name several, as in a,b"
    return ArgumentError(
        f"more than one {noun} could hold the classes; {remedy}{more}. {_offer(sources)}"
    )


def announce(choice: str, others: Collection[str]) -> None:
    remedy = f", not from {', '.join(others)}; --data.labels_from chooses" if others else ""
    log.warning("Taking the classes from %s%s.", choice, remedy)


def keep(recordings: list[Recording], names: Collection[str]) -> list[Recording]:
    return [
        replace(r, intervals=[i for i in r.intervals if i.source in names or not i.source])
        for r in recordings
    ]


def choose_timed(recordings: list[Recording], wanted: str | None, noun: str) -> list[Recording]:
    """Labels of intervals come before those of whole videos."""
    sources = sources_of(recordings)
    if wanted:
        return keep(recordings, names_in(wanted, sources, sources))
    timed = {i.source for r in recordings for i in r.intervals if i.end < math.inf} & {*sources}
    rivals = timed or {*sources}
    if len(rivals) > 1:
        raise ambiguous(noun, sources)
    if len(sources) > 1:
        announce(f"the {noun} {min(rivals)}", [name for name in sources if name not in rivals])
    return keep(recordings, rivals)


def _offer(sources: Sources) -> str:
    lines = [
        f"\n  {source}: {', '.join(repr(label[:40]) for label in labels[:SHOWN_LABELS])}"
        + ", ..." * (len(labels) > SHOWN_LABELS)
        for source, labels in sources.items()
    ]
    return f"The choices are:{''.join(lines)}" if lines else "The file has no labels."
