"""The projects of BORIS and its aggregated events, in which times run on from video to video."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from tsm.data.catalog.intervals import POINT
from tsm.data.catalog.table import Table, find_table
from tsm.data.catalog.text import bad_line
from tsm.data.catalog.tools.recording import (
    OTHER_VIEWS,
    Interval,
    Recording,
    if_stated,
    number,
)
from tsm.data.catalog.tools.videos import Videos
from tsm.errors import TSMError

log = logging.getLogger(__name__)

LIVE = "live observations"
PICTURES = "observations of pictures"
NOT_CODED = "observations without events"
UNCLOSED = "states that are never closed"
UNKNOWN = "events that the ethogram lacks"
MEDIA_COLUMNS = ("mediafilename", "mediafile", "source", "mediafilepath")
PLAYER = re.compile(r"\|?player #\d+:")
SAME_LENGTH = 1.0  # seconds a video
Row = dict[str, str]


def wrote(file: Path, content: Any) -> object:
    if isinstance(content, str):
        return find_table(
            file, ["behavior"], ["behaviortype", "status"], MEDIA_COLUMNS, text=content
        )
    return isinstance(content, dict) and content.keys() >= {"observations", "behaviors_conf"}


def read(file: Path, content: Any, videos: Videos) -> Iterator[Recording]:
    if isinstance(table := wrote(file, content), Table):
        return _read_table(table, videos)
    return _read_project(file, content, videos)


def _read_project(file: Path, project: dict[str, Any], videos: Videos) -> Iterator[Recording]:
    is_state = {b["code"]: "state" in b["type"].lower() for b in project["behaviors_conf"].values()}
    for name, observation in project["observations"].items():
        if observation["type"] != "MEDIA":
            yield Recording((), fault=LIVE if observation["type"] == "LIVE" else PICTURES)
        elif not observation["events"]:
            yield Recording((), fault=NOT_CODED)
        else:
            first, *others = [paths for _, paths in sorted(observation["file"].items()) if paths]
            lengths = observation.get("media_info", {}).get("length", {})
            playlist = [(path, if_stated(lengths.get(path))) for path in first]
            offset = number(observation.get("time offset", 0))
            intervals = _states(observation["events"], is_state, offset)
            columns = {"observation": name, **observation.get("independent_variables", {})}
            if len(subjects := {event[1] for event in observation["events"]} - {""}) == 1:
                columns["subject"] = subjects.pop()
            yield from _played(file, playlist, intervals, columns, sum(map(len, others)), videos)


def _states(events: list[list[Any]], is_state: dict[str, bool], offset: float) -> list[Interval]:
    """The rows of one subject, behaviour and modifier start and stop it by turns."""
    intervals: list[Interval] = []
    unclosed: dict[tuple[str, str, str], int] = {}
    for time, subject, behaviour, modifier, *_ in sorted(events, key=lambda row: number(row[0])):
        time = number(time) - offset
        if (place := unclosed.pop(key := (subject, behaviour, modifier), None)) is not None:
            intervals[place] = intervals[place]._replace(end=time, fault="")
        elif is_state.get(behaviour):
            unclosed[key] = len(intervals)
            intervals.append(Interval(time, time, behaviour, fault=UNCLOSED))
        else:
            fault = POINT if behaviour in is_state else UNKNOWN
            intervals.append(Interval(time, time, behaviour, fault=fault))
    return intervals


def _played(
    file: Path,
    playlist: list[tuple[str, float | None]],
    intervals: list[Interval],
    columns: dict[str, Any],
    other_views: int,
    videos: Videos,
) -> Iterator[Recording]:
    """Gives each video, with its stated length, its share of the intervals."""
    lengths = []
    for path, stated in playlist[:-1]:
        if (seconds := stated or videos.seconds_of(path)) is None:
            raise TSMError(
                f"{file} does not say how long {path} is; --data.root says where it lies"
            )
        lengths.append(seconds)
    starts = [0.0, *accumulate(lengths)]
    edges = [-math.inf, *starts[1:], math.inf]
    for place, (path, stated) in enumerate(playlist):
        since, until = edges[place : place + 2]
        own = [
            _moved(i, max(i.start, since), min(i.end, until), starts[place])
            for i in intervals
            if i.start < until and (since <= i.start or since < i.end)
        ]
        yield Recording(
            (path,),
            own,
            seconds=stated,
            columns={key: str(value) for key, value in columns.items()},
            passed_over=[OTHER_VIEWS] * other_views * (place == 0),
        )


def _moved(interval: Interval, start: float, end: float, origin: float) -> Interval:
    is_sequel = start > interval.start
    start, end = round(start - origin, 6), round(end - origin, 6)
    return interval._replace(start=start, end=end, is_sequel=is_sequel)


def _read_table(table: Table, videos: Videos) -> Iterator[Recording]:
    if not {"starts", "stops", "behaviortype"} <= {*table.columns}:
        remedy = "in BORIS, export the aggregated events, or give the .boris project as DATA"
        raise TSMError(f"{table.file} has no columns 'Start (s)' and 'Stop (s)'; {remedy}")
    media = next(column for column in MEDIA_COLUMNS if column in table.columns)
    observations: dict[str, list[tuple[Row, Interval]]] = defaultdict(list)
    for line, cells in table.rows():
        row = dict(zip(table.columns, cells, strict=False))
        try:
            observations[row.get("observationid", row[media])].append((row, _interval(row)))
        except ValueError as error:
            raise bad_line(table.file, line, error) from None
    for name, rows in observations.items():
        first, intervals = rows[0][0], [interval for _, interval in rows]
        columns = {key: cell for key, cell in first.items() if all(r[key] == cell for r, _ in rows)}
        columns["observation"], kind = name, first.get("observationtype", "").lower()
        if "live" in kind or "pictures" in kind or first[media].upper() in ("", "NA", "LIVE"):
            yield Recording((), fault=PICTURES if "pictures" in kind else LIVE)
        elif players := PLAYER.split(first.get("source", ""))[1:]:
            paths, *others = (re.split(r"[;|]", player) for player in players)
            lengths = re.split(r"[;|]", first.get("mediadurations", "")) + [""] * len(paths)
            playlist = list(zip(paths, map(if_stated, lengths), strict=False))
            yield from _played(
                table.file, playlist, intervals, columns, sum(map(len, others)), videos
            )
        else:
            firsts = {r[media]: i.start for r, i in sorted(rows, key=lambda row: -row[1].start)}
            total = if_stated(first.get("totallength"))
            playlist = _unstated_playlist(f"{table.file}, {name}", firsts, total, videos)
            yield from _played(table.file, playlist, intervals, columns, 0, videos)


def _interval(row: Row) -> Interval:
    kind, offset = row["behaviortype"].upper(), number(row.get("timeoffsets") or 0)
    if kind not in ("STATE", "POINT"):
        raise ValueError(f"the type must be STATE or POINT, not {kind!r}; is the file cut short?")
    start = 0.0 if row["starts"] == "NA" else number(row["starts"]) - offset
    if kind == "POINT" or row["stops"].upper() in ("NA", "UNPAIRED"):
        return Interval(start, start, row["behavior"], fault=POINT if kind == "POINT" else UNCLOSED)
    return Interval(start, number(row["stops"]) - offset, row["behavior"])


def _unstated_playlist(
    origin: str, firsts: dict[str, float], total: float | None, videos: Videos
) -> list[tuple[str, float | None]]:
    """The old layout gives only the total length, and the time of each video's first event."""
    paths = sorted(firsts, key=firsts.__getitem__)
    lengths = {path: seconds for path in paths if (seconds := videos.seconds_of(path))}
    absent, rest = (
        [path for path in paths if path not in lengths],
        (total or 0) - sum(lengths.values()),
    )
    remedy = "The .boris project has the length of each."
    if not absent and rest > SAME_LENGTH * len(paths):
        log.warning(
            "%s: its rows name videos that last %.0f s less than the observation. Assuming that "
            "the videos without events came last. %s",
            *(origin, rest, remedy),
        )
    elif len(absent) == 1 and rest > 0:
        lengths[absent[0]] = rest
    elif len(absent) == len(paths) > 1:
        log.warning(
            "%s: its videos are not there to be measured, so each after the first is assumed to "
            "start with its first event. %s",
            *(origin, remedy),
        )
        starts = [0.0, *(firsts[path] for path in paths[1:])]
        lengths = {path: starts[at + 1] - starts[at] for at, path in enumerate(paths[:-1])}
        lengths[paths[-1]] = max((total or 0) - starts[-1], 0)
    return [(path, lengths.get(path) or None) for path in paths]
