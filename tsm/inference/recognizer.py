"""A trained model together with its class names and preprocessing."""

import math
import sys
from os import PathLike
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from tsm.checkpoints.model_file import ModelInfo, load_model
from tsm.config import Precision, require
from tsm.device import choose_device, place
from tsm.inference.causal_runner import CausalRunner
from tsm.inference.clips import Preprocessor, Video, average_views, read_clips, require_rgb
from tsm.inference.engine import Engine, check_finite
from tsm.inference.features import Embedder, Per, window_features
from tsm.inference.ranking import Ranking, check_threshold, check_top_k, ranking
from tsm.inference.stream import Stream, WindowRunner
from tsm.inference.timeline import Segment, find_segments
from tsm.inference.windows import Windows
from tsm.models.causal import runs_frame_by_frame

ASSUMED_CLIP_SECONDS = 3.0


class Recognizer:
    """Labels videos. `model` is the plain float32 module; `classes` names its outputs.

    `clip_seconds` is the time that a clip spans in streams and long videos, and may be changed.
    """

    def __init__(
        self, model: nn.Module, info: ModelInfo, precision: Precision, shared: bool = True
    ) -> None:
        self._model, self._shared = model, shared
        self.classes = info.classes
        self.clip_seconds = info.clip_seconds
        self._info, self._precision = info, precision
        self._engine = Engine(model, precision)

    @property
    def model(self) -> nn.Module:
        self._shared = True
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._model, self._shared = model, True

    def predict(self, video: Video, top_k: int = 5) -> Ranking:
        """The likeliest (class name, probability) pairs, best first.

        `video` is a file, a folder of frames, or uint8 RGB frames [N, H, W, 3].
        """
        check_top_k(top_k)
        logits = self._run_on_clips(self._current_engine(), video)
        probabilities = average_views(logits, self._info.preprocessing.average).softmax(0)
        return ranking(probabilities, self.classes, top_k)

    def stream(
        self, *, top_k: int = 5, threshold: float = 0.0, smoothing: int | None = None
    ) -> Stream:
        """A new stream, to `push` frames into. Make another after changing the model.

        Args:
            threshold: While no class has this probability, the answer is "no action".
            smoothing: The steps whose logits are averaged; by default the answer spans one clip.
        """
        require_rgb(self._info.preprocessing)
        interval = self._seconds() / self._info.preprocessing.num_segments
        return Stream(
            self._runner(),
            self.classes,
            interval=interval,
            top_k=top_k,
            threshold=threshold,
            smoothing=smoothing,
        )

    def timeline(self, video: str | PathLike[str], *, threshold: float = 0.0) -> list[Segment]:
        """(start, end, label, confidence) of each action in a video file of any length.

        Times are in seconds. Where no class reaches `threshold`, there is no segment.
        """
        return self._segments(self._windows(video), threshold)

    def features(self, video: str | PathLike[str], *, per: Per = "clip") -> dict[str, np.ndarray]:
        """`features` [N, D] and, unless there is one `per` video, their `start` and `end` times."""
        require(per in get_args(Per), "per", per, "video, clip or frame")
        embed = Engine(Embedder(self._model), self._precision)
        if per == "video":
            return {"features": self._run_on_clips(embed, video).mean((0, 1))[None].numpy()}
        return window_features(self._windows(video), embed, per)

    def _current_engine(self) -> Engine:
        if self._shared:  # the check takes longer than a clip, and only others can change the model
            self._engine = self._engine.current(self._model)
        return self._engine

    def _runner(self) -> CausalRunner | WindowRunner:
        if runs_frame_by_frame(self._model):
            return CausalRunner(self._model, self._info.preprocessing, self._precision)
        return WindowRunner(self._current_engine(), self._info.preprocessing)

    def _run_on_clips(self, engine: Engine, video: Video) -> Tensor:
        steps = self._info.preprocessing
        prepare = Preprocessor(steps, engine.device)
        outputs = [engine(prepare(clip)[None]) for clip in read_clips(video, steps)]
        return check_finite(torch.cat(outputs).cpu())

    def _segments(self, windows: Windows, threshold: float) -> list[Segment]:
        check_threshold(threshold)
        return find_segments(windows, self._current_engine(), self.classes, threshold)

    def _windows(self, video: str | PathLike[str]) -> Windows:
        require_rgb(self._info.preprocessing)
        device = next(self._model.parameters()).device
        return Windows(video, self._info.preprocessing, self._seconds(), device)

    def _seconds(self) -> float:
        if self.clip_seconds is None:
            self.clip_seconds = ASSUMED_CLIP_SECONDS
            print(
                "The model does not say how long its training clips were; "
                f"assuming clip_seconds {ASSUMED_CLIP_SECONDS:g}.",
                file=sys.stderr,
            )
        require(0 < self.clip_seconds < math.inf, "clip_seconds", self.clip_seconds, "positive")
        return self.clip_seconds


def load(
    path: str | PathLike[str],
    device: str | torch.device | None = None,
    *,
    model: nn.Module | None = None,
    precision: Precision = "auto",
) -> Recognizer:
    """Opens a model file or a run folder, on `device` or the best one present.

    For a file trained with a module of your own, pass a like `model` to receive the weights.
    `precision` is fp16, bf16 or fp32; auto is fp16 on CUDA and fp32 elsewhere.
    """
    require(precision in get_args(Precision), "precision", precision, "auto, fp16, bf16 or fp32")
    device = choose_device(device)
    shared = model is not None
    model, info = load_model(Path(path), model)
    place(model, device)
    return Recognizer(model.eval(), info, precision, shared)
