"""What the report shows of events: the trade-off, each recording, and the worst mistakes."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image

from tsm.errors import VideoError
from tsm.evaluation.events import Detections
from tsm.evaluation.tracks import Verdict
from tsm.video.readers import open_video

CURVE_THRESHOLDS = [*(n / 20 for n in range(2, 20)), 0.975, 0.99]
MAX_RECORDINGS = 50
CLIPS, CLIP_FRAMES, CLIP_SIDE = 6, 16, 128
CLIP_SECONDS = 1, 4  # in which a clip plays, however long its event is


def event_results(detections: Detections) -> dict[str, Any]:
    verdicts, classes = detections.verdicts, detections.info.classes
    by_name = defaultdict(list)
    for verdict in verdicts:
        by_name[verdict.track.recording.name].append(verdict)
    recordings = [track.recording for track in detections.tracks]
    recordings.sort(key=lambda recording: -sum(v.kind != "hit" for v in by_name[recording.name]))
    misses = sorted((v for v in verdicts if v.kind == "miss"), key=_peak)
    alarms = sorted((v for v in verdicts if v.kind == "false alarm"), key=_peak, reverse=True)
    curve = map(detections.at, CURVE_THRESHOLDS)
    return {
        "scores": detections.scores(),
        "classes": classes,
        "curve": [(point["false_alarms_per_hour"], point["recall"]) for point in curve],
        "lanes": [
            (recording, by_name[recording.name]) for recording in recordings[:MAX_RECORDINGS]
        ],
        "worst": {"misses": [*_clips(misses[:CLIPS])], "false alarms": [*_clips(alarms[:CLIPS])]},
    }


def _peak(verdict: Verdict) -> float:
    """The highest probability that its class reached while it lasted."""
    edges, probabilities, _ = verdict.track.series
    first, stop = edges.searchsorted(verdict.span)
    return float(
        np.nan_to_num(probabilities[max(first - 1, 0) : stop, verdict.label]).max(initial=0)
    )


def _clips(verdicts: list[Verdict]) -> Iterator[dict[str, Any]]:
    for verdict in verdicts:
        (start, end), content = verdict.span, BytesIO()
        with suppress(VideoError), open_video(verdict.track.recording.path) as video:
            span = video.frames_between(start, end)
            numbers = np.unique(np.linspace(span[0], span[-1], CLIP_FRAMES).astype(int)).tolist()
            first, *others = (Image.fromarray(p) for _, p in video.pictures(numbers, CLIP_SIDE))
            milliseconds = int(1000 * np.clip(end - start, *CLIP_SECONDS) / len(numbers))
            first.save(content, "WEBP", save_all=True, append_images=others, duration=milliseconds)
        webp = b64encode(content.getvalue()).decode()
        yield {"verdict": verdict, "peak": _peak(verdict), "webp": webp}
