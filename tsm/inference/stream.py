"""Labels frames one at a time, as they come."""

from collections import deque
from collections.abc import Iterator
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from tsm.checkpoints.model_file import ModelInfo
from tsm.config import require
from tsm.errors import masked
from tsm.inference.engine import Engine, check_finite
from tsm.inference.feed import Feed
from tsm.inference.ranking import Ranking, check_threshold, check_top_k, ranking
from tsm.progress import say
from tsm.video.in_memory import check_pixels, on_host
from tsm.video.pace import Pace


class Stream:
    """One source of frames, with a memory of its own. Make it with `Recognizer.stream`.

    Attributes:
        mode: `causal` if the network runs once a frame, `window` if it runs on the latest clip.
        interval: The seconds between the frames that it takes, when they come with times.
        logits: Those of the last frame taken, before smoothing.
    """

    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        top_k: int = 5,
        threshold: float = 0.0,
        smoothing: int | None = None,
    ) -> None:
        check_top_k(top_k)
        check_threshold(threshold)
        is_count = smoothing is None or (isinstance(smoothing, int) and smoothing >= 1)
        require(is_count, "smoothing", smoothing, "a positive number of steps")
        interval = (info.clip_seconds or 0) / info.preprocessing.num_segments
        self.mode, self.interval = "causal" if engine.is_causal else "window", interval
        self._engine, self._info, self._top_k, self._threshold = engine, info, top_k, threshold
        self._feed = Feed(info.preprocessing, engine.device)
        # From the end of the time that a step speaks of, the middle of its clip, to its last frame.
        self._lag = max(info.preprocessing.num_segments - 2, 0) * interval / 2
        steps_a_clip = info.preprocessing.num_segments if engine.is_causal else 1
        self._history: deque[Tensor] = deque(maxlen=smoothing or steps_a_clip)
        self._answer: Ranking = []
        self.reset()

    @property
    def logits(self) -> Tensor | None:
        return self._history[-1].clone() if self._history else None

    def push(self, frame: Tensor | np.ndarray, time: float | None = None) -> Ranking:
        """The current (class name, probability) pairs after one uint8 RGB frame `[H, W, 3]`.

        With `time` in seconds, a frame that comes before its turn leaves the answer as it is.
        """
        check_pixels("frame", frame, "pixels [H, W, 3]", dims=3)
        if time is None or self._pace.admits(time):
            probabilities = self._advance(self._feed(on_host(frame)))
            self._answer = ranking(probabilities, self._info.classes, self._top_k)
            if (best := self._answer[0][1]) < self._threshold:
                self._answer = [(self._info.background, 1 - best)]
        return list(self._answer)

    def follow(
        self,
        source: str | int | PathLike[str],
        *,
        ca_file: str | None = None,
        insecure: bool = False,
    ) -> Iterator[tuple[float, int, Ranking]]:
        """Plays a file, a camera or a URL: each step's time, the frames dropped so far, the answer.

        `ca_file` has certificates to trust, such as a camera's own; `insecure` checks none.
        """
        from tsm.video.live import read_source  # PyAV is slow to import

        # Paced at the source, so that the other frames are never converted or queued.
        frames = read_source(
            str(source), Pace(self.interval).admits, ca_file=ca_file, insecure=insecure
        )
        taken, was_whole = 0, True
        for number, time, pixels in frames:
            if pixels is not None:
                yield time, number - taken, self.push(pixels)
                taken += 1
            elif was_whole:
                say(f"{masked(str(source))}: passing over damage at {time:.1f} s.")
                self.reset()
            was_whole = pixels is not None

    def reset(self) -> None:
        """Forgets every frame so far, as after a cut."""
        self._memory: list[Tensor] = []
        self._history.clear()
        self._pace = Pace(self.interval)

    def _advance(self, frame: Tensor) -> Tensor:
        """The probabilities after a model's input `[1, C, H, W]`."""
        length = self._info.preprocessing.num_segments
        logits, self._memory = self._engine.step(frame, self._memory, length)
        return self._smoothed(check_finite(logits[0].cpu()))

    def _smoothed(self, logits: Tensor) -> Tensor:
        """The probabilities once a step's logits, on the host, have joined the latest."""
        self._history.append(logits)
        return self._info.task.probabilities(torch.stack([*self._history]).mean(0))
