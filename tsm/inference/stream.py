"""Labels frames one at a time, as they come."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from tsm.checkpoints.model_file import Preprocessing
from tsm.config import require
from tsm.data.sampling import sample_segments
from tsm.inference.causal_runner import CausalRunner
from tsm.inference.clips import Preprocessor, check_pixels, on_host
from tsm.inference.engine import Engine, check_finite
from tsm.inference.ranking import NO_ACTION, Ranking, check_threshold, check_top_k, ranking
from tsm.video.pace import Pace


class WindowRunner:
    """The logits for the latest frames. Until they fill a clip, they are repeated evenly."""

    mode, steps_a_clip = "window", 1

    def __init__(self, engine: Engine, steps: Preprocessing) -> None:
        self._engine, self._length = engine, steps.num_segments
        self._prepare = Preprocessor(steps, engine.device)
        self._recent: deque[Tensor] = deque(maxlen=self._length)

    def __call__(self, frame: Tensor) -> Tensor:
        recent = self._recent
        recent.append(self._prepare(frame[None]))
        clip = torch.cat([recent[index] for index in sample_segments(len(recent), self._length)])
        return self._engine(clip[None])[0].cpu()

    def reset(self) -> None:
        self._recent.clear()


class Stream:
    """One source of frames, with a memory of its own. Make it with `Recognizer.stream`.

    Attributes:
        mode: `causal` if the network runs once a frame, `window` if it runs on the latest clip.
        interval: The seconds between the frames that it takes, when they come with times.
        logits: Those of the last frame taken, before smoothing.
    """

    def __init__(
        self,
        runner: CausalRunner | WindowRunner,
        classes: list[str],
        *,
        interval: float,
        top_k: int,
        threshold: float,
        smoothing: int | None,
    ) -> None:
        check_top_k(top_k)
        check_threshold(threshold)
        is_count = smoothing is None or (isinstance(smoothing, int) and smoothing >= 1)
        require(is_count, "smoothing", smoothing, "a positive number of steps")
        self.mode, self.interval = runner.mode, interval
        self._runner, self._classes = runner, classes
        self._top_k, self._threshold = top_k, threshold
        self._history: deque[Tensor] = deque(maxlen=smoothing or runner.steps_a_clip)
        self._answer: Ranking = []
        self._pace = Pace(interval)

    @property
    def logits(self) -> Tensor | None:
        return self._history[-1].clone() if self._history else None

    def push(self, frame: Tensor | np.ndarray, time: float | None = None) -> Ranking:
        """The current (class name, probability) pairs after one uint8 RGB frame `[H, W, 3]`.

        With `time` in seconds, a frame that comes before its turn leaves the answer as it is.
        """
        check_pixels("frame", frame, "pixels [H, W, 3]", dims=3)
        if time is None or self._pace.admits(time):
            self._history.append(check_finite(self._runner(on_host(frame))))
            probabilities = torch.stack(tuple(self._history)).mean(0).softmax(0)
            self._answer = ranking(probabilities, self._classes, self._top_k)
            if (best := self._answer[0][1]) < self._threshold:
                self._answer = [(NO_ACTION, 1 - best)]
        return list(self._answer)

    def reset(self) -> None:
        """Forgets every frame so far, as after a cut."""
        self._runner.reset()
        self._history.clear()
        self._pace = Pace(self.interval)
