"""A trained model whose answers another learns from."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tsm.checkpoints.model_file import MODEL_FILE, ModelInfo, load_model
from tsm.config import Precision
from tsm.device import place
from tsm.errors import ArgumentError, TSMError
from tsm.inference.engine import Engine
from tsm.progress import say, some
from tsm.video.video import file_digest


class Teacher:
    """Turns the student's clips, as they are augmented and mixed, into logits for its classes."""

    def __init__(
        self, path: str, student: ModelInfo, device: torch.device, precision: Precision
    ) -> None:
        try:
            with torch.random.fork_rng([]):  # so that a run draws alike with a teacher and without
                model, info = load_model(Path(path))
        except TSMError as error:
            raise TSMError(f"train.teacher: {error}") from None
        if fault := _mismatch(info, student):
            raise ArgumentError(f"the teacher {path} {fault}")
        place(model, device)
        self._engine = Engine(model.eval(), precision)
        columns = {name: number for number, name in enumerate(info.classes)}
        self._columns = torch.tensor([columns[name] for name in student.classes], device=device)
        own, given = info.preprocessing, student.preprocessing
        levels = torch.tensor([own.mean, own.std, given.mean, given.std], device=device)
        mean, std, given_mean, given_std = levels[..., None, None]
        self._scale, self._offset = given_std / std, (given_mean - mean) / std
        self._size = own.size
        scaled = f", on frames scaled to its {own.size} pixels" if own.size != given.size else ""
        say(f"Learning from {path} as well{scaled}.")

    def __call__(self, clips: Tensor) -> Tensor:
        clips = torch.addcmul(self._offset, clips, self._scale)
        if clips.shape[-1] != self._size:
            frames = interpolate(clips.flatten(0, 1), self._size, mode="bilinear", antialias=True)
            clips = frames.unflatten(0, clips.shape[:2])
        return self._engine(clips)[:, self._columns]


def teacher_digest(path: str) -> str:
    file = Path(path, MODEL_FILE) if Path(path).is_dir() else Path(path)
    return f"a file with the hash {file_digest(file).hex()[:12]}" if file.is_file() else "missing"


def _mismatch(teacher: ModelInfo, student: ModelInfo) -> str | None:
    own, given = teacher.preprocessing, student.preprocessing
    if unknown := sorted({*student.classes} - {*teacher.classes}):
        return f"does not know {some(unknown)}; fine-tune it on this data first"
    for name, theirs, ours in [
        ("data.multi_label", teacher.multi_label, student.multi_label),
        ("model.num_segments", own.num_segments, given.num_segments),
        ("model.in_channels", len(own.mean), len(given.mean)),
    ]:
        if theirs != ours:
            return f"was trained with {name} {theirs}, and this run has {ours}; they must agree"
    return None
