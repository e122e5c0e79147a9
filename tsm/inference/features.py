"""The vectors that a model's classifier would average, along a recording."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tsm.config import require
from tsm.errors import VideoError, masked
from tsm.files import writing
from tsm.inference.engine import Engine
from tsm.inference.windows import Windows
from tsm.progress import say

VERSION = 1

Per = Literal["video", "clip", "frame"]


def window_features(windows: Windows, engine: Engine, per: Per) -> dict[str, np.ndarray]:
    starts, stops, vectors = zip(*_rows(windows, engine, per), strict=True)
    return {
        "features": torch.stack(vectors).numpy(),
        "start": windows.edges[list(starts)],
        "end": windows.edges[list(stops)],
    }


def _rows(windows: Windows, engine: Engine, per: Per) -> Iterator[tuple[int, int, Tensor]]:
    """The slots that each vector spans, and the vector."""
    done = 0
    for first, frames in windows.run(engine.features, stride=windows.length):
        stop = first + windows.length
        if per == "clip":
            yield first, stop, frames.mean(0)
            continue
        span = -(-windows.length // len(frames))  # two slots after temporal pooling
        for start, vector in zip(range(first, stop, span), frames, strict=True):
            if (end := min(start + span, stop)) > done:  # the last window overlaps the one before
                yield max(start, done), end, vector
        done = stop


def save_features(
    videos: Sequence[Any], path: Path, features: Callable[[Any], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    require(isinstance(videos, list | tuple), "videos", videos, "a list")
    parts = []
    for number, video in enumerate(videos):
        try:
            part = features(video)
            parts.append(part | {"video": np.full(len(part["features"]), number)})
        except VideoError as error:
            say(f"error: {error}")
    if not parts:
        raise VideoError(f"no video could be read, so {path} is not written")
    arrays: Any = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    arrays |= {"videos": np.array([masked(str(v)) for v in videos]), "version": np.array(VERSION)}
    with writing(path) as file:
        np.savez(file, **arrays)
    return arrays
