"""The model file: weights in safetensors, with all that is needed to use them in its metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tsm.checkpoints.thresholds import Mode, Rule
from tsm.config import (
    MAX_CLASSES,
    NO_ACTION,
    require,
    require_choice,
    require_within,
)
from tsm.data.catalog.text import escaped
from tsm.data.preprocessing import Preprocessing, are_numbers
from tsm.errors import ArgumentError, TSMError
from tsm.files import write_file
from tsm.models.network import TSM
from tsm.models.tasks import MULTI_LABEL, ONE_CLASS, Task
from tsm.video.video import has_video_suffix

VERSION = 2
METADATA_KEY = "tsm"
CHECKPOINT_KEY = "tsm_checkpoint"
MODEL_FILE = "model.safetensors"


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    architecture: dict[str, Any] | None
    """The arguments of `TSM`; None for a module of the user's own."""
    classes: list[str]
    preprocessing: Preprocessing
    clip_seconds: float | None
    multi_label: bool = False
    background: str = NO_ACTION
    from_recordings: bool = False
    """It has learnt from windows of `clip_seconds`, and not from clips."""
    thresholds: dict[Mode, list[Rule]] = field(default_factory=dict)
    """A rule for each class, the background's being unused."""

    def __post_init__(self) -> None:
        named = isinstance(self.classes, list) and {type(name) for name in self.classes} == {str}
        require(named, "classes", self.classes, "a list of names")
        require_within("the number of classes", len(self.classes), most=MAX_CLASSES)
        seconds = self.clip_seconds
        is_positive = seconds is None or (are_numbers([seconds]) and seconds > 0)
        require(is_positive, "clip_seconds", seconds, "positive")
        for name, kind in ("multi_label", bool), ("background", str), ("from_recordings", bool):
            require(type(value := getattr(self, name)) is kind, name, value, f"a {kind.__name__}")
        for mode, rules in self.thresholds.items():
            require_choice("a mode of the thresholds", mode, Mode)
            require(len(rules) == len(self.classes), "thresholds", rules, "one for each class")

    @property
    def task(self) -> Task:
        return MULTI_LABEL if self.multi_label else ONE_CLASS


def save_model(path: Path, model: nn.Module, info: ModelInfo, *, replace: bool = True) -> None:
    write_file(path, encode_model(model, info), replace=replace)


def encode_model(model: nn.Module, info: ModelInfo) -> bytes:
    weights = {name: storable(tensor) for name, tensor in model.state_dict().items()}
    metadata = {METADATA_KEY: json.dumps({"version": VERSION, **asdict(info)})}
    return save(weights, metadata)


def storable(tensor: Tensor) -> Tensor:
    """safetensors takes neither channels_last tensors nor ones that share memory."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def load_model(
    path: Path,
    model: nn.Module | None = None,
    draws: bool = False,
    device: torch.device | None = None,
) -> tuple[nn.Module, ModelInfo]:
    """Loads a model file or a run folder's, into `model` or into the network that it describes.

    With `draws`, that uses up the random numbers that a new network does, as seeded runs expect.
    Its parameters go straight to `device`, with no copy on the host. The rest is left to `place`.
    """
    with _opened(path := _file_of(path)) as (file, info):
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if model is None:
        model = _build(path, info, draws)
        for parameter in model.parameters():
            parameter.data = torch.empty_like(parameter, device=device)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise TSMError(f"the weights in {path} do not fit the model: {reason}") from None
    return model, info


def read_info(path: Path) -> ModelInfo:
    """What `load_model` gives beside the model, at no cost."""
    with _opened(_file_of(path)) as (_, info):
        return info


def _file_of(path: Path) -> Path:
    return path / MODEL_FILE if path.is_dir() else path


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, ModelInfo]]:
    if not path.is_file():
        raise TSMError(f"there is no model file {path}; give a run folder or its {MODEL_FILE}")
    try:
        with safe_open(path, framework="pt") as file:
            yield file, parse_info(path, file.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise TSMError(_why_unreadable(path, error)) from None


def _why_unreadable(path: Path, error: Exception) -> str:
    if path.suffix.lower() == ".onnx":
        return f"{path} is for ONNX Runtime; give the model file that it was exported from"
    if has_video_suffix(path.name):
        return f"{path} is a video, not a model; the model comes first"
    return (
        f"{path} is damaged or is not a safetensors file ({error}); "
        "another project's checkpoint needs `tsm import` first"
    )


def parse_info(path: Path, metadata: dict[str, str]) -> ModelInfo:
    if CHECKPOINT_KEY in metadata:
        raise TSMError(f"{path} is for resuming a run; give its folder or its {MODEL_FILE}")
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
        stored = fields.pop("thresholds", {})
        thresholds = {mode: [Rule(**rule) for rule in rules] for mode, rules in stored.items()}
        info = ModelInfo(preprocessing=steps, thresholds=thresholds, **fields)
        _check_architecture(info)
        return replace(info, classes=list(map(escaped, info.classes)))
    except ArgumentError as error:
        raise TSMError(f"the metadata of {path} is damaged: {error!s:.300}") from None
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise TSMError(f"the metadata of {path} is damaged: {error!r:.300}") from None


def _check_architecture(info: ModelInfo) -> None:
    """Its sizes must be those of the fields that have limits, before any is allocated."""
    steps = info.preprocessing
    for name, size, source in [
        ("num_classes", len(info.classes), "the classes do"),
        ("num_segments", steps.num_segments, "the frames do"),
        ("in_channels", len(steps.mean), "the mean does"),
    ]:
        if (given := (info.architecture or {}).get(name, size)) != size:
            raise ArgumentError(f"{source} not match the network: {name} is {given!r}, not {size}")


class _Undrawn(TorchFunctionMode):
    """Skips drawing weights at random, which is most of the time that building a network takes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _build(path: Path, info: ModelInfo, draws: bool) -> TSM:
    if info.architecture is None:
        raise TSMError(
            f"{path} was trained with a module of your own; load it with tsm.load(path, model=...)"
        )
    try:
        # Spelt out, so that a file cannot set it and make us fetch or open other weights.
        with nullcontext() if draws else _Undrawn():
            model = TSM(**info.architecture, pretrained=False)
    except (OverflowError, TypeError, ValueError) as error:
        raise TSMError(f"cannot build the network that {path} describes: {error}") from None
    model.mean, model.std = tuple(info.preprocessing.mean), tuple(info.preprocessing.std)
    return model
