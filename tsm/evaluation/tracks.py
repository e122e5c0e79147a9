"""Runs a model along labelled recordings, and pairs what it detects with their events."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tsm.checkpoints.model_file import ModelInfo
from tsm.checkpoints.thresholds import Mode
from tsm.config import Decoder
from tsm.data.catalog.listing import Example
from tsm.data.recordings import Recording
from tsm.data.skipping import Skipped
from tsm.distributed import everyone, processes, rank
from tsm.errors import TSMError, VideoError
from tsm.inference.engine import Engine
from tsm.inference.events import Detector, Event
from tsm.inference.series import Series, live_series, recorded_series
from tsm.inference.stream import Stream
from tsm.inference.windows import Windows
from tsm.progress import ProgressBar


class Track(NamedTuple):
    recording: Recording
    series: Series

    @property
    def seconds(self) -> float:
        """Without those that damage has hidden."""
        edges, probabilities, _ = self.series
        lost = np.diff(edges)[np.isnan(probabilities[:, 0])].sum()
        return float(self.recording.end - self.recording.start - lost)


class Verdict(NamedTuple):
    """A hit has both a truth and a detection, a miss only the one, a false alarm only the other."""

    track: Track
    label: int
    truth: Example | None
    found: Event | None

    @property
    def kind(self) -> str:
        return "hit" if self.truth and self.found else "miss" if self.truth else "false alarm"

    @property
    def span(self) -> tuple[float, float]:
        event = self.truth or self.found
        assert event
        return event.start, event.end


def run_along(
    recordings: Sequence[Recording],
    engine: Engine,
    info: ModelInfo,
    mode: Mode,
    decoder: Decoder,
    skipped: Skipped,
) -> list[Track]:
    steps, seconds = info.preprocessing, info.clip_seconds
    steps.require_rgb()
    assert seconds

    def series_of(recording: Recording) -> Series:
        _, path, start, end, _ = recording
        if mode == "live":
            return live_series(path, (start, end), Stream(engine, info), decoder)
        windows = Windows(path, steps, seconds, engine.device, (start, end), decoder)
        return recorded_series(windows, engine, info.task)

    def own_share() -> list[Track]:
        own, tracks = recordings[rank() :: processes()], []
        with ProgressBar(f"{mode} events", len(own)) as bar:
            for recording in own:
                try:
                    tracks.append(Track(recording, series_of(recording)))
                except VideoError as error:
                    skipped.add_recording(recording.path, error)
                bar.advance(1)
        return tracks

    if not (tracks := [track for share in everyone(own_share) for track in share]):
        raise TSMError("none of the recordings could be read; `tsm inspect` lists the causes")
    return sorted(tracks, key=lambda track: track.recording.name)


def detect(tracks: Sequence[Track], detector: Detector) -> list[list[Event]]:
    return [detector.find(track.series.edges, track.series.probabilities) for track in tracks]


def judge(
    tracks: Sequence[Track], found: Sequence[list[Event]], classes: list[str], iou: float
) -> list[Verdict]:
    verdicts: list[Verdict] = []
    numbers = {name: number for number, name in enumerate(classes)}
    for track, events in zip(tracks, found, strict=True):
        by_class: dict[int, tuple[list[Example], list[Event]]] = defaultdict(lambda: ([], []))
        for truth in track.recording.events:
            by_class[numbers[str(truth.label)]][0].append(truth)
        for event in events:
            by_class[event.label][1].append(event)
        for label, (truths, detections) in by_class.items():
            verdicts += (Verdict(track, label, *pair) for pair in match(truths, detections, iou))
    return verdicts


def match(
    truths: Sequence[Example], found: Sequence[Event], iou: float
) -> list[tuple[Example | None, Event | None]]:
    """The surest detection goes first, and each takes the free event that it overlaps most."""
    spans = np.reshape([(truth.start, truth.end) for truth in truths], (-1, 2))
    is_free = np.ones(len(truths), bool)
    pairs: list[tuple[Example | None, Event | None]] = []
    for event in sorted(found, key=lambda event: -event.confidence):
        shares = overlaps(spans, event.start, event.end) * is_free
        if is_hit := shares.max(initial=0) >= iou - 1e-9:
            is_free[shares.argmax()] = False
        pairs.append((truths[shares.argmax()] if is_hit else None, event))
    return pairs + [(truths[at], None) for at in np.flatnonzero(is_free).tolist()]


def overlaps(spans: np.ndarray, start: float, end: float) -> np.ndarray:
    """The intersection over union of each of `spans` `[N, 2]` with one more."""
    shared = (spans[:, 1].clip(max=end) - spans[:, 0].clip(start)).clip(0)
    return shared / (spans[:, 1] - spans[:, 0] + end - start - shared)
