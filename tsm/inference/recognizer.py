"""A trained model together with its class names and preprocessing."""

from os import PathLike
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from tsm.checkpoints.model_file import ModelInfo, load_model
from tsm.config import Precision, require
from tsm.data.augmentation import centre_view
from tsm.data.batch import BatchTransform, Clip, collate
from tsm.data.sampling import sample_segments
from tsm.data.video import open_video
from tsm.device import choose_device, place
from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.inference.engine import Engine

Video = str | PathLike[str] | Tensor | np.ndarray


class Recognizer:
    """Labels videos. `model` is the plain float32 module; `classes` names its outputs."""

    def __init__(self, model: nn.Module, info: ModelInfo, precision: Precision) -> None:
        self.model = model
        self.classes = info.classes
        self._preprocessing = info.preprocessing
        self._engine = Engine(model, precision)

    def predict(self, video: Video, top_k: int = 5) -> list[tuple[str, float]]:
        """The likeliest (class name, probability) pairs, best first.

        `video` is a file, a folder of frames, or uint8 RGB frames [N, H, W, 3].
        """
        require(isinstance(top_k, int) and top_k >= 1, "top_k", top_k, "a positive integer")
        steps = self._preprocessing
        frames = _sample_frames(video, steps.num_segments)
        view = centre_view(frames.shape[1], frames.shape[2], steps.crop_scale)
        engine = self._engine = self._engine.current(self.model)
        transform = BatchTransform(engine.device, mean=steps.mean, std=steps.std)
        clips, _ = transform(collate([Clip(frames, view, steps.size).compact()]))
        logits = engine(clips)[0]
        probabilities, labels = logits.softmax(0).topk(min(top_k, len(logits)))
        names = [self.classes[label] for label in labels.tolist()]
        return list(zip(names, probabilities.tolist(), strict=True))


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


def _sample_frames(video: Video, num_segments: int) -> Tensor:
    if isinstance(video, str | PathLike):
        with open_video(video) as reader:
            return reader.read(sample_segments(len(reader), num_segments))
    if not isinstance(video, Tensor | np.ndarray):
        raise ArgumentTypeError(
            f"video must be a path, a tensor or a NumPy array, not {type(video).__name__}"
        )
    is_uint8 = video.dtype == (torch.uint8 if isinstance(video, Tensor) else np.uint8)
    if not is_uint8 or video.ndim != 4 or video.shape[3] != 3 or 0 in video.shape:
        raise ArgumentError(
            f"video must be uint8 RGB frames [N, H, W, 3], not {video.dtype} {list(video.shape)}"
        )
    frames = video[sample_segments(len(video), num_segments)]
    return frames.cpu() if isinstance(frames, Tensor) else torch.from_numpy(frames.copy())
