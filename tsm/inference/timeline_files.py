"""A timeline as JSON, CSV, subtitles or a plot. Class names stay plain text in each."""

import html
import json
import re
from collections.abc import Mapping
from pathlib import Path

from tsm.csv_text import as_csv
from tsm.data.catalog.tools.elan import as_elan
from tsm.files import write_file
from tsm.inference.timeline import Segment, Timeline

VERSION = 1
TEXTS, PLOTS = (".json", ".csv", ".srt", ".vtt"), (".png", ".svg", ".pdf")
SUFFIXES = (*TEXTS, *PLOTS, ".eaf", ".mp4")
WORD_JOINER = "\u2060"


def write_timeline(path: Path, video: str, segments: Timeline, duration: float) -> None:
    suffix = path.suffix.lower()
    if suffix in PLOTS:
        from tsm.inference.timeline_plot import plot  # matplotlib is slow to import

        # A name need not be UTF-8, and an SVG file must not hold control characters.
        title = re.sub(r"[\x00-\x1f\ud800-\udfff]", "?", Path(video).name)
        content = plot(title, segments, duration, suffix[1:])
    elif suffix == ".json":
        content = f"{as_json(video, segments)}\n".encode()
    elif suffix == ".eaf":
        content = as_elan(Path(video), segments, duration)
    elif suffix == ".csv":
        content = as_csv([Segment._fields, *map(_rounded, segments)])
    else:
        content = (_as_srt if suffix == ".srt" else _as_vtt)(segments).encode()
    write_file(path, content)


def write_joined(path: Path, timelines: Mapping[str, Timeline]) -> None:
    """Of many videos: a JSON line each, or CSV with a further column."""
    if path.suffix.lower() == ".json":
        content = "".join(f"{as_json(*pair)}\n" for pair in timelines.items()).encode()
    else:
        rows = ((video, *_rounded(s)) for video, segments in timelines.items() for s in segments)
        content = as_csv([("video", *Segment._fields), *rows])
    write_file(path, content)


def as_json(video: str, timeline: Timeline) -> str:
    segments = [_rounded(segment)._asdict() for segment in timeline]
    gaps = [{"start": round(start, 3), "end": round(end, 3)} for start, end in timeline.gaps]
    content = {"version": VERSION, "video": video, "segments": segments}
    return json.dumps(content | {"gaps": gaps} if gaps else content)


def clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _rounded(segment: Segment) -> Segment:
    start, end, label, confidence = segment
    return Segment(round(start, 3), round(end, 3), label, round(confidence, 4))


def _as_srt(segments: list[Segment]) -> str:
    cues = []
    for number, segment in enumerate(segments, start=1):
        span = f"{clock(segment.start)} --> {clock(segment.end)}".replace(".", ",")
        # SubRip has no escapes, but an invisible character breaks a tag or an arrow.
        text = re.sub(r"[<{\\]|--", rf"\g<0>{WORD_JOINER}", segment.caption)
        cues.append(f"{number}\n{span}\n{text}\n\n")
    return "".join(cues)


def _as_vtt(segments: list[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{clock(s.start)} --> {clock(s.end)}\n{html.escape(s.caption, quote=False)}\n\n"
        for s in segments
    )
