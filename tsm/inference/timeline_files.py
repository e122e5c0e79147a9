"""A timeline as JSON, CSV, subtitles or a plot. Class names stay plain text in each."""

import csv
import html
import io
import json
import re
from pathlib import Path

from tsm.files import write_file
from tsm.inference.timeline import Segment

VERSION = 1
TEXTS, PLOTS = (".json", ".csv", ".srt", ".vtt"), (".png", ".svg", ".pdf")
WORD_JOINER = "\u2060"


def write_timeline(path: Path, video: str, segments: list[Segment], duration: float) -> None:
    suffix = path.suffix.lower()
    if suffix in PLOTS:
        from tsm.inference.timeline_plot import plot  # matplotlib is slow to import

        # A name need not be UTF-8, and an SVG file must not hold control characters.
        title = re.sub(r"[\x00-\x1f\ud800-\udfff]", "?", Path(video).name)
        content = plot(title, segments, duration, suffix[1:])
    elif suffix == ".json":
        content = f"{as_json(video, segments)}\n".encode()
    elif suffix == ".csv":
        content = _as_csv(segments).encode()
    else:
        content = (_as_srt if suffix == ".srt" else _as_vtt)(segments).encode()
    write_file(path, content)


def as_json(video: str, segments: list[Segment]) -> str:
    entries = [_rounded(segment)._asdict() for segment in segments]
    return json.dumps({"version": VERSION, "video": video, "segments": entries})


def clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def caption(segment: Segment) -> str:
    return " ".join([*segment.label.split(), f"{segment.confidence:.0%}"])


def _rounded(segment: Segment) -> Segment:
    start, end, label, confidence = segment
    return Segment(round(start, 3), round(end, 3), label, round(confidence, 4))


def _as_csv(segments: list[Segment]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Segment._fields)
    for segment in map(_rounded, segments):
        # A spreadsheet would take such a name for a formula.
        writer.writerow(segment._replace(label=re.sub(r"^(?=\s*[=+@-])", "'", segment.label)))
    return text.getvalue()


def _as_srt(segments: list[Segment]) -> str:
    cues = []
    for number, segment in enumerate(segments, start=1):
        span = f"{clock(segment.start)} --> {clock(segment.end)}".replace(".", ",")
        # SubRip has no escapes, but an invisible character breaks a tag or an arrow.
        text = re.sub(r"[<{\\]|--", rf"\g<0>{WORD_JOINER}", caption(segment))
        cues.append(f"{number}\n{span}\n{text}\n\n")
    return "".join(cues)


def _as_vtt(segments: list[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{clock(s.start)} --> {clock(s.end)}\n{html.escape(caption(s), quote=False)}\n\n"
        for s in segments
    )
