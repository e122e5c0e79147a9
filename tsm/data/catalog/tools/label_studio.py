"""Label Studio's JSON and JSON-MIN, and tasks for it to import."""

import json
import logging
import math
import os
import re
from base64 import urlsafe_b64decode
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tsm.data.catalog.tools import choice
from tsm.data.catalog.tools.recording import Interval, Recording, if_stated, number
from tsm.data.catalog.tools.videos import Videos, spellings
from tsm.video.video import has_video_suffix

log = logging.getLogger(__name__)

DEFAULT_RATE = 24.0
RATE_KEY = "labelling_rate"
NOT_ANNOTATED = "tasks that nobody annotated"
OTHER_ANNOTATIONS = "further annotations of a task"
NO_VIDEO = "tasks without a video"
BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}
UPLOAD = re.compile(r"(?:^|/)upload/\d+/([0-9a-f]{8}-([^/?]+))")
Json = dict[str, Any]


def wrote(_: Path, content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    if not isinstance(first, dict):
        return False
    if isinstance(first.get("data"), dict):
        return not first.keys().isdisjoint({"annotations", "completions", "predictions"})
    return _is_flat(first)


def _is_flat(task: Json) -> bool:
    timed = (value[0] for value in task.values() if isinstance(value, list) and value)
    return not task.keys().isdisjoint({"annotation_id", "annotator"}) or any(
        isinstance(value, dict) and "timelinelabels" in value for value in timed
    )


def read(_file: Path, content: Any, _: Videos) -> Iterator[Recording]:
    tasks = content if isinstance(content, list) else [content]
    if tasks and not isinstance(tasks[0].get("data"), dict):
        tasks = _unflattened(tasks)
    for task in tasks:
        data = {key: str(v) for key, v in task["data"].items() if isinstance(v, str | int | float)}
        if not (paths := _video_paths(data)):
            yield Recording((), fault=NO_VIDEO)
            continue
        annotations = task.get("annotations") or task.get("completions") or []
        done = [
            each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))
        ]
        done.sort(
            key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at") or ""))
        )
        predictions = [each for each in task.get("predictions") or [] if isinstance(each, dict)]
        results = (done or predictions or [{"result": []}])[-1]["result"]
        yield Recording(
            paths,
            [interval for result in results for interval in _intervals(result)],
            frame_rate=if_stated(data.get(RATE_KEY)),
            columns=data,
            fault="" if done else NOT_ANNOTATED,
            is_predicted=bool(predictions) and not annotations,
            passed_over=[OTHER_ANNOTATIONS] * len(done[1:]),
        )


def _unflattened(rows: list[Json]) -> list[Json]:
    """JSON-MIN has a row for each annotation, in which a choice looks like the task's own data."""
    tasks: dict[object, Json] = {}
    for place, row in enumerate(rows):
        data = {key: value for key, value in row.items() if key not in BOOKKEEPING}
        results = [
            {"from_name": key, "value": {"choices": [item]} if isinstance(item, str) else item}
            for key, value in data.items()
            for item in (value if isinstance(value, list) else [value])
            if isinstance(item, dict) or (isinstance(item, str) and item and not _is_address(item))
        ]
        key = (
            row.get("id", place),
            _video_paths({k: v for k, v in data.items() if isinstance(v, str)}),
        )
        task = tasks.setdefault(key, {"data": data, "annotations": []})
        has_regions = any("choices" not in result["value"] for result in results)
        if has_regions or row.get("annotation_id") or row.get("annotator"):
            task["annotations"].append({"result": results, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _is_address(text: str) -> bool:
    return "://" in text or text.startswith("/") or has_video_suffix(text)


def _video_paths(data: dict[str, str]) -> tuple[str, ...]:
    """The key is whatever the labelling configuration names."""
    keys = sorted(data, key=lambda key: (key != "video", "video" not in key.lower()))
    options = [_stored_as(data[key]) for key in keys]
    videos = (paths for paths in options if has_video_suffix(spellings(paths[-1])[-1]))
    return next(videos, options[0] if keys and "video" in keys[0].lower() else ())


def _stored_as(address: str) -> tuple[str, ...]:
    if cloud := re.search(r"/(?:presign|resolve)/\?fileuri=([^&]+)", address):
        address = urlsafe_b64decode(f"{unquote(cloud[1])}==").decode()
    if local := re.search(r"/local-files/?\?d=(.+)", address):
        path = unquote(local[1], errors="surrogateescape")
        return f"/{path.lstrip('/')}", path
    return upload.groups() if (upload := UPLOAD.search(address)) else (address,)


def _intervals(result: Json) -> Iterator[Interval]:
    value, source = result.get("value") or {}, str(result.get("from_name", "label"))
    labels = value.get("timelinelabels") or value.get("labels") or value.get("choices") or []
    labels = labels or [" / ".join(path) for path in value.get("taxonomy", [])]
    if "ranges" in value:  # frames count from 1, and the last is included
        spans = [(number(r["start"]) - 1, number(r["end"]), True) for r in value["ranges"]]
    elif "sequence" in value:
        spans = [*_box_spans(value)]
    elif "start" in value:  # drawn on the sound's waveform
        spans = [(number(value["start"]), number(value["end"]), False)]
    else:
        spans = [(0.0, math.inf, False)]
    is_region = result.get("type", "timelinelabels") == "timelinelabels" and "ranges" in value
    for start, end, in_frames in spans:
        for label in labels or [""] * is_region:
            yield Interval(start, end, str(label), source, in_frames=in_frames)


def _box_spans(value: Json) -> Iterator[tuple[float, float, bool]]:
    """A box lasts from a keyframe that is enabled through the next that is not, or to the end."""
    first = None
    for keyframe in sorted(value["sequence"], key=lambda keyframe: number(keyframe["frame"])):
        last = number(keyframe["frame"])
        first = last if first is None else first
        if not keyframe.get("enabled", True):
            yield first - 1, last, True
            first = None
    if first is not None:
        yield first - 1, max(last, number(value.get("framesCount", 0))), True


def choose(recordings: list[Recording], wanted: str | None) -> list[Recording]:
    if all(recording.fault for recording in recordings):
        predicted = [recording for recording in recordings if recording.is_predicted]
        if predicted:
            log.warning("Nobody has annotated any task, so the predictions are taken for labels.")
        for recording in predicted:
            recording.fault = ""
    return choice.choose_timed(recordings, wanted, "control")


def as_label_studio(
    recordings: Sequence[tuple[Path, Sequence[tuple[float, float, str, float]]]], frame_rate: float
) -> bytes:
    """Tasks that carry the events as predictions, and the rate at which their frames count."""
    tasks = []
    for video, events in recordings:
        results = []
        for place, (start, end, label, confidence) in enumerate(events, 1):
            first = round(max(start, 0) * frame_rate) + 1
            span = {"start": first, "end": max(first, round(end * frame_rate))}
            results.append(
                {
                    "id": f"event{place}",
                    "type": "timelinelabels",
                    "from_name": "events",
                    "to_name": "video",
                    "value": {"ranges": [span], "timelinelabels": [label]},
                    "score": round(float(confidence), 4),
                }
            )
        path = os.fsencode("/".join(Path(os.path.normpath(video.absolute())).parts[1:]))
        data = {"video": f"/data/local-files/?d={quote(path)}", RATE_KEY: float(frame_rate)}
        tasks.append({"data": data, "predictions": [{"model_version": "tsm", "result": results}]})
    return f"{json.dumps(tasks, indent=2)}\n".encode()
