"""Slides over a recording of any length, decoding it once and holding a few clips."""

import logging
from collections import deque
from collections.abc import Iterator
from itertools import islice
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from tsm.config import Decoder
from tsm.data.loader import load_recording
from tsm.data.plans import LOST
from tsm.data.preprocessing import Preprocessing
from tsm.errors import ArgumentError, VideoError
from tsm.inference.engine import check_finite
from tsm.inference.videos import BATCH_SIZE, Network
from tsm.video.readers import open_timed
from tsm.video.video import MAX_FRAMES

log = logging.getLogger(__name__)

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
        span: tuple[float, float] | None = None,
        decoder: Decoder = "pyav",
    ) -> None:
        self.video, self.times, duration = open_timed(path, decoder)
        self.steps, self.length, self._device = steps, steps.num_segments, device
        start, end = span or (0, duration)
        slots = self.length * max(1, (end - start) / clip_seconds)
        if slots > MAX_FRAMES:
            raise ArgumentError(f"clip_seconds of {clip_seconds:g} is too short for {path}")
        self.edges = np.linspace(start, end, round(slots) + 1)
        """Slot `i` lasts from `edges[i]` to `edges[i + 1]`."""
        self.middles = (self.edges[:-1] + self.edges[1:]) / 2
        self.gaps: list[tuple[float, float]] = []
        """The seconds that damage has kept out of every window."""

    def run(
        self, network: Network, stride: int, encode: Network | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Each whole window's first slot and its output on the host.

        With `encode`, each frame goes through that once, and `network` takes the results.
        """
        windows, reached = self.slide(stride, encode), 0
        # On a CPU a batch gains nothing, and takes memory.
        while batch := list(islice(windows, 1 if self._device.type == "cpu" else BATCH_SIZE)):
            clips = torch.cat([frame for _, frames in batch for frame in frames])
            outputs = check_finite(network(clips.unflatten(0, (len(batch), -1))).cpu())
            for (first, _), output in zip(batch, outputs, strict=True):
                self._note_gap(reached, first)
                reached = first + self.length
                yield first, output
        if not reached:
            raise VideoError(f"{self.video.path}: the video is damaged in every clip of it")
        self._note_gap(reached, len(self.middles))

    def slide(
        self, stride: int, encode: Network | None = None
    ) -> Iterator[tuple[int, list[Tensor]]]:
        """A whole window's first slot and frames `[1, 3, H, W]`. The last ends with the video."""
        recent: deque[Tensor] = deque(maxlen=self.length)
        last = len(self.middles) - self.length
        for first, (frame, label) in enumerate(self._frames(encode), start=1 - self.length):
            recent.append(frame)
            if label == LOST:
                recent.clear()
            if len(recent) == self.length and (first % stride == 0 or first == last):
                yield first, list(recent)

    def _frames(self, encode: Network | None) -> Iterator[tuple[Tensor, int]]:
        shown = np.searchsorted(self.times, self.middles + _NUDGE) - 1
        transform = self.steps.transform(self._device)
        for batch in load_recording(self.video, shown.tolist(), self.steps, self._device):
            frames = transform(batch)[0]
            if encode:
                frames = encode(frames[:, 0])[:, None]
            yield from zip(frames, batch.boxes["label"], strict=True)

    def _note_gap(self, first: int, stop: int) -> None:
        if first < stop:
            start, end = self.edges[[first, stop]].tolist()
            self.gaps.append((start, end))
            message = "%s is damaged from %.1f to %.1f s, which is left out."
            log.warning(message, self.video.path, start, end)
