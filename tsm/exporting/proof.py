"""Runs an exported file in ONNX Runtime, and holds it against what `predict` and streams give."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from tsm.checkpoints.model_file import ModelInfo
from tsm.errors import TSMError
from tsm.inference.engine import Engine
from tsm.inference.onnx_engine import open_engine
from tsm.inference.onnx_file import OnnxFile
from tsm.inference.onnx_session import Session
from tsm.inference.stream import Stream
from tsm.inference.videos import run_on_video

LOGIT_TOLERANCE, PROBABILITY_TOLERANCE = 1e-3, 1e-2
# In grey levels. A resize in uint8 rounds after each axis, and near a half may go either way.
PIXEL_TOLERANCE, MEAN_PIXEL_TOLERANCE = 2.1, 0.25
CHECKED_BATCH = 3  # not that of the trace, which proves that the size is free


def prove(path: Path, content: bytes, engine: Engine, info: ModelInfo) -> float:
    """The most that one of the file's outputs differs from `engine`'s. Too much is an error."""
    file, steps = OnnxFile(path, content), replace(info.preprocessing, sampling="uniform")
    exported, described = open_engine(file, "cpu")
    shape = CHECKED_BATCH, steps.num_segments, len(steps.mean), steps.size, steps.size
    clips = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    logits = _step_logits if file.form.streaming else lambda engine, clips: engine(clips)
    expected = logits(engine, clips)
    tolerance = LOGIT_TOLERANCE * max(1, expected.abs().max().item())
    difference = _check("a logit", logits(exported, clips) - expected, tolerance)
    if not file.form.takes_pixels:
        return difference

    whole, own = Session(content), described.preprocessing
    differences: list[Tensor] = []
    for frames in _made_up_clips(steps.num_segments, steps.size):
        ours, theirs = (
            run_on_video(frames, replace(each, sampling="uniform"), lambda x: x, engine.device)
            for each in (steps, own)
        )
        levels = (theirs - ours) * 255 * torch.tensor(steps.std).view(3, 1, 1)
        _check("a pixel", levels, PIXEL_TOLERANCE)
        _check("the mean pixel", levels.abs().mean(), MEAN_PIXEL_TOLERANCE)
        if file.form.streaming:
            frames = torch.cat([frames, frames[:2]])  # until the first have left its history
            differences += _stream_differences(whole, frames, engine, info)
        else:
            differences.append(whole(frames[None])[0] - info.task.probabilities(engine(ours)))
    return _check("a probability", torch.cat(differences), PROBABILITY_TOLERANCE)


def _check(name: str, differences: Tensor, tolerance: float) -> float:
    if not (most := differences.abs().max().item()) <= tolerance:
        raise TSMError(f"the export failed its check: {name} differs from PyTorch's by {most:.3g}")
    return most


def _step_logits(engine: Engine, clips: Tensor) -> Tensor:
    memory: list[Tensor] = []
    each = []
    for frames in clips.unbind(1):
        logits, memory = engine.step(frames, memory, clips.shape[1])
        each.append(logits)
    return torch.stack(each)


def _made_up_clips(length: int, size: int) -> Iterator[Tensor]:
    """Noise, which shows any slip. The wide frames are resized in float, the tall ones in uint8."""
    generator = torch.Generator().manual_seed(0)
    for sides in (size + 3, 3 * size // 2 + 4), (3 * size + 1, 5 * size // 2 + 2):
        yield torch.randint(256, (length, *sides, 3), generator=generator, dtype=torch.uint8)


def _stream_differences(
    whole: Session, frames: Tensor, engine: Engine, info: ModelInfo
) -> Iterator[Tensor]:
    numbers = [str(number) for number in range(len(info.classes))]  # names may repeat
    stream = Stream(engine, replace(info, classes=numbers), top_k=len(numbers))
    _, *shapes = whole.inputs.values()
    memory = [torch.zeros(1, *shape) for shape in shapes]
    for frame in frames:
        probabilities, *memory = whole(frame[None], *memory)
        expected = dict(stream.push(frame))
        yield probabilities - torch.tensor([expected[number] for number in numbers])
