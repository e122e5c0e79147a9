"""The projects of the VGG Image Annotator 3, and its two kinds of CSV."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsm.data.catalog.intervals import POINT
from tsm.data.catalog.table import Table, find_table
from tsm.data.catalog.text import bad_line
from tsm.data.catalog.tools import choice
from tsm.data.catalog.tools.recording import OTHER_VIEWS, Interval, Recording, number
from tsm.data.catalog.tools.videos import Videos

VIDEO, CHECKBOX = 4, 2
NO_VIDEO = "pictures and sound files"
ATTRIBUTES = re.compile(r"^\W*# ATTRIBUTES? = (.*)", re.MULTILINE)
COMMENT = re.compile(r'^"?#(?!.*file.?list).*', re.MULTILINE | re.IGNORECASE)
BACKSLASHED_ROW = re.compile(r'^.*"[{[]\\".*', re.MULTILINE)


def wrote(file: Path, content: Any) -> object:
    if isinstance(content, str):
        return _table(file, content)
    return isinstance(content, dict) and content.keys() >= {"file", "metadata", "view"}


def read(file: Path, content: Any, _: Videos) -> Iterator[Recording]:
    return _read_table(file, content) if isinstance(content, str) else _read_project(content)


def choose(recordings: list[Recording], wanted: str | None) -> list[Recording]:
    return choice.choose_timed(recordings, wanted, "attribute")


def _read_project(project: dict[str, Any]) -> Iterator[Recording]:
    views = {}
    for key, view in project["view"].items():
        files = [project["file"][str(fid)] for fid in view["fid_list"]]
        if not (videos := [file for file in files if number(file.get("type", VIDEO)) == VIDEO]):
            views[key] = Recording((), fault=NO_VIDEO)
            continue
        source = videos[0].get("src")
        is_path = isinstance(source, str) and not source.startswith(("data:", "blob:"))
        paths = source if is_path else "", videos[0]["fname"]
        views[key] = Recording(paths, passed_over=[OTHER_VIEWS] * len(videos[1:]))
    for entry in project["metadata"].values():
        if view := views.get(str(entry["vid"])):  # VIA keeps the segments of a removed file
            view.intervals += _intervals(entry["z"], entry["av"], project.get("attribute", {}))
    return iter(views.values())


def _table(file: Path, text: str) -> Table | None:
    return find_table(file, ["filelist"], ["metadata"], text=text)


def _read_table(file: Path, text: str) -> Iterator[Recording]:
    line = ATTRIBUTES.search(text)
    attributes = json.JSONDecoder().raw_decode(line[1])[0] if line else {}
    text = BACKSLASHED_ROW.sub(lambda row: row[0].replace('\\"', '""'), COMMENT.sub("", text))
    if not (table := _table(file, text)):
        raise ValueError("the header is missing")
    recordings: dict[str, Recording] = {}
    for line_number, cells in table.rows():
        row = dict(zip(table.columns, cells, strict=False))
        try:
            names = row["filelist"]
            name, *others = json.loads(names) if names.startswith('["') else [names]
            if "temporalcoordinates" in row:
                times = json.loads(row["temporalcoordinates"])
            else:
                times = [row["temporalsegmentstart"], row["temporalsegmentend"]]
            if name not in recordings:
                recordings[name] = Recording((name,), passed_over=[OTHER_VIEWS] * len(others))
            recordings[name].intervals += _intervals(times, json.loads(row["metadata"]), attributes)
        except json.JSONDecodeError as error:
            cause = f"{error.doc!r:.60} is not JSON; is the file cut short?"
            raise bad_line(file, line_number, cause) from None
        except ValueError as error:
            raise bad_line(file, line_number, error) from None
    return iter(recordings.values())


def _intervals(
    times: list[Any], values: dict[str, Any], attributes: dict[str, Any]
) -> list[Interval]:
    """Without times, the values are those of the whole file."""
    if len(times) == 1:
        return [Interval(number(times[0]), number(times[0]), "", fault=POINT)]
    start, end = (number(times[0]), number(times[-1])) if times else (0.0, math.inf)
    intervals = []
    for key, value in values.items():
        attribute = attributes.get(key, key)
        if isinstance(attribute, str):
            attribute = {"aname": attribute}
        options = attribute.get("options") or {}
        ticked = (
            str(value).split(",") if number(attribute.get("type", 0)) == CHECKBOX else [str(value)]
        )
        labels = [str(options.get(each, each)) for each in ticked if each and value is not None]
        intervals += [Interval(start, end, label, attribute["aname"]) for label in labels]
    return intervals or [Interval(start, end, "")] * bool(times)
