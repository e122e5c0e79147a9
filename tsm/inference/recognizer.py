"""A trained model together with its class names and preprocessing."""

from os import PathLike
from pathlib import Path
from typing import get_args

import torch
from torch import nn

from tsm.checkpoints.model_file import ModelInfo, load_model
from tsm.config import Precision, require
from tsm.device import choose_device, place
from tsm.inference.clips import Preprocessor, Video, read_clips
from tsm.inference.engine import Engine
from tsm.inference.ranking import Ranking, ranking


class Recognizer:
    """Labels videos. `model` is the plain float32 module; `classes` names its outputs."""

    def __init__(self, model: nn.Module, info: ModelInfo, precision: Precision) -> None:
        self.model = model
        self.classes = info.classes
        self._preprocessing = info.preprocessing
        self._engine = Engine(model, precision)

    def predict(self, video: Video, top_k: int = 5) -> Ranking:
        """The likeliest (class name, probability) pairs, best first.

        `video` is a file, a folder of frames, or uint8 RGB frames [N, H, W, 3].
        """
        require(isinstance(top_k, int) and top_k >= 1, "top_k", top_k, "a positive integer")
        steps = self._preprocessing
        engine = self._engine = self._engine.current(self.model)
        prepare = Preprocessor(steps, engine.device)
        logits = torch.cat([engine(prepare(clip)[None]).cpu() for clip in read_clips(video, steps)])
        if steps.average == "logits":
            return ranking(logits.mean(0).softmax(0), self.classes, top_k)
        return ranking(logits.softmax(1).mean(0), self.classes, top_k)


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
    model, info = load_model(Path(path), model)
    place(model, device)
    return Recognizer(model.eval(), info, precision)
