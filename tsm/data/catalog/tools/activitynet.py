"""ActivityNet's JSON, in which THUMOS'14 and others are passed round too, and THUMOS's lists."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsm.data.catalog.text import bad_line, numbered_lines
from tsm.data.catalog.tools.recording import Interval, Recording, if_stated, number
from tsm.data.catalog.tools.videos import Videos

THUMOS_LIST = re.compile(r".+_(val|test)\.txt")
THUMOS_VIDEO = re.compile(r"video_(validation|test)_\d+")
THUMOS_ROW = re.compile(rf"\s*({THUMOS_VIDEO.pattern})\s+(\d+\.\d*)\s+(\d+\.?\d*)")
YOUTUBE_ID = re.compile(r"[\w-]+")  # before which ActivityNet's own downloads have v_
AMBIGUOUS = "intervals that THUMOS calls ambiguous"


def wrote(file: Path, content: Any) -> object:
    if isinstance(content, str):
        return THUMOS_LIST.fullmatch(file.name) and THUMOS_ROW.match(content)
    if not isinstance(content, dict):
        return False
    videos = content.get("database", content)
    first = next(iter(videos.values()), None) if isinstance(videos, dict) else None
    return isinstance(first, dict) and not first.keys().isdisjoint({"annotations", "subset"})


def read(file: Path, content: Any, _: Videos) -> Iterator[Recording]:
    database = _listed(file) if isinstance(content, str) else content.get("database", content)
    for name, video in database.items():
        intervals = []
        for annotation in video.get("annotations") or ():
            start, end = map(number, annotation["segment"])
            is_ambiguous = annotation["label"] == "Ambiguous" and bool(THUMOS_VIDEO.fullmatch(name))
            label = str(annotation["label"])
            intervals.append(Interval(start, end, label, fault=AMBIGUOUS * is_ambiguous))
        yield Recording(
            (f"v_{name}", name) if YOUTUBE_ID.fullmatch(name) else (name,),
            intervals,
            str(video.get("subset") or ""),
            if_stated(video.get("duration", video.get("duration_second"))),
            columns={key: str(v) for key, v in video.items() if isinstance(v, str | int)},
        )


def _listed(file: Path) -> dict[str, Any]:
    """A list holds one class."""
    database: dict[str, Any] = {}
    for line_number, line in numbered_lines(file):
        if not (row := THUMOS_ROW.fullmatch(line)):
            raise bad_line(file, line_number, "expected a video's name, a start and an end")
        name, subset, *segment = row.groups()
        video = database.setdefault(name, {"subset": subset, "annotations": []})
        video["annotations"].append({"label": file.stem.rpartition("_")[0], "segment": segment})
    return database
