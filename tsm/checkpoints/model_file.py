"""The model file: weights in safetensors, with all that is needed to use them in its metadata."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from tsm.config import Average, Sampling, require
from tsm.errors import TSMError
from tsm.files import write_file
from tsm.models.network import TSM

VERSION = 2
METADATA_KEY = "tsm"
MODEL_FILE = "model.safetensors"


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a video becomes the model's input outside training."""

    num_segments: int
    size: int
    crop_scale: float
    mean: list[float]
    std: list[float]
    sampling: Sampling = "uniform"
    antialias: bool = True
    average: Average = "logits"
    """What is averaged over several views of a video."""
    three_crop_size: int | None = None
    """The side of each of three crops, where an imported protocol has another than `size`."""

    def __post_init__(self) -> None:
        counts = {"num_segments": self.num_segments, "size": self.size}
        for name, count in (counts | {"three_crop_size": self.three_crop_size or 1}).items():
            require(isinstance(count, int) and count >= 1, name, count, "a positive integer")
        require(0 < self.crop_scale <= 1, "crop_scale", self.crop_scale, "in (0, 1]")
        require(len(self.mean) == len(self.std) > 0, "mean", self.mean, "as long as std")
        require(min(self.std) > 0, "std", self.std, "positive")
        require(self.sampling in get_args(Sampling), "sampling", self.sampling, "uniform or dense")
        averages = get_args(Average)
        require(self.average in averages, "average", self.average, " or ".join(averages))

    def with_peers_three_crops(self) -> "Preprocessing":
        """The peers' three crops keep the scale of one, so 224 pixels of 256 become 256."""
        return replace(self, three_crop_size=round(self.size / self.crop_scale))


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    architecture: dict[str, Any] | None
    """The arguments of `TSM`; None for a module of the user's own."""
    classes: list[str]
    preprocessing: Preprocessing
    clip_seconds: float | None

    def __post_init__(self) -> None:
        named = isinstance(self.classes, list) and {type(name) for name in self.classes} == {str}
        require(named, "classes", self.classes, "a list of names")
        seconds = self.clip_seconds
        require(seconds is None or 0 < seconds < math.inf, "clip_seconds", seconds, "positive")


def save_model(path: Path, model: nn.Module, info: ModelInfo, *, replace: bool = True) -> None:
    write_file(path, encode_model(model, info), replace=replace)


def encode_model(model: nn.Module, info: ModelInfo) -> bytes:
    weights = {name: storable(tensor) for name, tensor in model.state_dict().items()}
    metadata = {METADATA_KEY: json.dumps({"version": VERSION, **asdict(info)})}
    return save(weights, metadata)


def storable(tensor: Tensor) -> Tensor:
    """safetensors takes neither channels_last tensors nor ones that share memory."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def load_model(path: Path, model: nn.Module | None = None) -> tuple[nn.Module, ModelInfo]:
    """Loads a model file or a run folder's, into `model` or into the network that it describes."""
    if path.is_dir():
        path = path / MODEL_FILE
    weights, info = _read(path)
    if model is None:
        model = _build(path, info)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise TSMError(f"the weights in {path} do not fit the model: {reason}") from None
    return model, info


def _read(path: Path) -> tuple[dict[str, Tensor], ModelInfo]:
    if not path.is_file():
        raise TSMError(f"there is no model file {path}; give a run folder or its {MODEL_FILE}")
    try:
        with safe_open(path, framework="pt") as file:
            info = _parse(path, file.metadata() or {})
            return {name: file.get_tensor(name) for name in file.keys()}, info  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise TSMError(
            f"{path} is damaged or is not a safetensors file ({error}); "
            "another project's checkpoint needs `tsm import` first"
        ) from None


def _parse(path: Path, metadata: dict[str, str]) -> ModelInfo:
    if METADATA_KEY not in metadata:
        raise TSMError(
            f"{path} holds weights but was not written by tsm; "
            "to start from a backbone's weights, train with --model.pretrained FILE"
        )
    try:
        fields = json.loads(metadata[METADATA_KEY])
        version = fields.pop("version")
        if version > VERSION:
            raise TSMError(
                f"{path} has format version {version}; this tsm reads up to {VERSION}. Upgrade tsm."
            )
        steps = Preprocessing(**fields.pop("preprocessing"))
        if version == 1 and (steps.size >= 224 or not steps.antialias):  # it may be imported
            steps = steps.with_peers_three_crops()
        return ModelInfo(preprocessing=steps, **fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TSMError(f"the metadata of {path} is damaged: {error!r}") from None


def _build(path: Path, info: ModelInfo) -> TSM:
    if info.architecture is None:
        raise TSMError(
            f"{path} was trained with a module of your own; load it with tsm.load(path, model=...)"
        )
    try:
        # Spelt out, so that a file cannot set it and make us fetch or open other weights.
        model = TSM(**info.architecture, pretrained=False)
    except (TypeError, ValueError) as error:
        raise TSMError(f"cannot build the network that {path} describes: {error}") from None
    if model.classifier.out_features != len(info.classes):
        raise TSMError(f"the metadata of {path} is damaged: the classes do not match the network")
    steps = info.preprocessing
    if len(steps.mean) != model.in_channels:
        raise TSMError(f"the metadata of {path} is damaged: the mean does not match the network")
    model.mean, model.std = tuple(steps.mean), tuple(steps.std)
    return model
