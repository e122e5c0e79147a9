"""Slides over a video of any length, decoding it once and holding one clip."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tsm.checkpoints.model_file import Preprocessing
from tsm.errors import ArgumentError, ArgumentTypeError, VideoError
from tsm.inference.clips import Preprocessor, on_host
from tsm.video.readers import open_video
from tsm.video.video import MAX_FRAMES, MAX_PIXELS, Video

# A time that lies on the boundary of two frames belongs to the later, whatever the rounding.
_NUDGE = 1e-6


class Windows:
    """Cuts a video into equal slots, `num_segments` to a clip, and samples each one's middle.

    A video that is shorter than a clip makes one window, of the frames that `predict` takes.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        steps: Preprocessing,
        clip_seconds: float,
        device: torch.device,
    ) -> None:
        self.video, self.times, duration = open_timed(path)
        self.length = steps.num_segments
        slots = self.length * max(1, duration / clip_seconds)
        if slots > MAX_FRAMES:
            raise ArgumentError(f"clip_seconds of {clip_seconds:g} is too short for {path}")
        self.edges = np.linspace(0, duration, round(slots) + 1)
        """Slot `i` lasts from `edges[i]` to `edges[i + 1]`."""
        self._prepare = Preprocessor(steps, device)

    def slide(self, stride: int) -> Iterator[tuple[int, Tensor]]:
        """Each window's first slot and its clip `[1, T, 3, H, W]`. The last ends with the video."""
        recent: deque[Tensor] = deque(maxlen=self.length)
        last = len(self.edges) - 1 - self.length
        for first, frame in enumerate(self._samples(), start=1 - self.length):
            recent.append(frame)
            if first >= 0 and (first % stride == 0 or first == last):
                yield first, torch.cat(list(recent))[None]

    def _samples(self) -> Iterator[Tensor]:
        middles = (self.edges[:-1] + self.edges[1:]) / 2
        shown = np.searchsorted(self.times, middles + _NUDGE) - 1
        indices, repeats = np.unique(shown, return_counts=True)
        pictures = pictures_in_order(self.video, indices.tolist())
        for picture, count in zip(pictures, repeats, strict=True):
            yield from [self._prepare(on_host(picture)[None])] * count


def pictures_in_order(video: Video, indices: list[int]) -> Iterator[np.ndarray]:
    """The frames at ascending `indices`, in that order even if the decoder had to go back."""
    early: dict[int, np.ndarray] = {}
    decoded: Any = video.pictures(indices, MAX_PIXELS)
    with closing(decoded):
        for index in indices:
            while index not in early:
                early.update([next(decoded)])
            yield early.pop(index)


def open_timed(path: str | PathLike[str]) -> tuple[Video, np.ndarray, float]:
    """A video, the time of each frame and its duration."""
    if not isinstance(path, str | PathLike):
        raise ArgumentTypeError(f"video must be a file's path here, not {type(path).__name__}")
    video = open_video(path)
    if video.times is None or video.duration is None:
        raise VideoError(f"{path}: a folder of frames has no times; make a video file of it")
    return video, video.times, video.duration
