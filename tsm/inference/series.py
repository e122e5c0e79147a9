"""A model's probabilities along a recording: with hindsight, or as a camera would have had them."""

from collections import deque
from collections.abc import Iterator
from os import PathLike
from typing import NamedTuple

import numpy as np
import torch

from tsm.config import Decoder
from tsm.data.loader import load_recording
from tsm.data.plans import LOST
from tsm.inference.engine import Engine
from tsm.inference.stream import Stream
from tsm.inference.windows import Windows
from tsm.models.tasks import Task
from tsm.video.pace import Pace
from tsm.video.readers import open_timed

OVERLAPPING_WINDOWS = 8


class Series(NamedTuple):
    edges: np.ndarray
    """Slot `i` lasts from `edges[i]` to `edges[i + 1]`."""
    probabilities: np.ndarray
    """`[slots, classes]`, and NaN where the video is damaged."""
    lag: float
    """The seconds from a slot's end until its probabilities can be known."""


def slot_probabilities(windows: Windows, engine: Engine, task: Task) -> Iterator[np.ndarray]:
    """The mean over the windows that hold a slot, weighted by how sure each is; NaN if none does.

    A window that straddles two actions is unlike any training clip, and mostly unsure.
    """
    network, encode = (engine.classify, engine.encode) if engine.encodes_frames else (engine, None)
    outputs = windows.run(network, max(1, windows.length // OVERLAPPING_WINDOWS), encode)
    holding: deque[tuple[int, np.ndarray]] = deque()
    first, logits = next(outputs)
    for slot in range(len(windows.middles)):
        if holding and holding[0][0] + windows.length == slot:
            holding.popleft()
        if first == slot:
            holding.append((first, task.probabilities(logits).numpy()))
            first, logits = next(outputs, (-1, logits))
        if holding:
            rows = np.stack([row for _, row in holding])
            yield rows.max(1) @ rows / rows.max(1).sum()
        else:
            yield torch.full_like(logits, torch.nan).numpy()


def recorded_series(windows: Windows, engine: Engine, task: Task) -> Series:
    rows = np.stack(list(slot_probabilities(windows, engine, task)))
    return Series(windows.edges, rows, (windows.length - 1) * np.diff(windows.edges[:2]).item())


def live_series(
    path: str | PathLike[str], span: tuple[float, float], stream: Stream, decoder: Decoder = "pyav"
) -> Series:
    """The steps that `stream` takes as the video plays, each dated to the middle of its clip."""
    (video, times, _), pace = open_timed(path, decoder), Pace(stream.interval)
    numbers = [n for n in video.frames_between(*span) if pace.admits(times[n].item())]
    steps, rows = stream._info.preprocessing, []
    for batch in load_recording(video, numbers, steps, stream._engine.device):
        for frame, label in zip(
            stream._feed.transform(batch)[0], batch.boxes["label"], strict=True
        ):
            if label == LOST:
                stream.reset()
                rows.append(np.full(len(stream._info.classes), np.nan, np.float32))
            else:
                rows.append(stream._advance(frame).numpy())
    edges = np.r_[span[0], times[numbers] - stream._lag].clip(span[0])
    return Series(edges, np.stack(rows), stream._lag)
