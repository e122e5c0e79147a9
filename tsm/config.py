"""The settings of a training run: defaults, then one recipe, then flags."""

import math
import re
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from importlib.resources import files
from importlib.resources.abc import Traversable
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import yaml
from jsonargparse import ArgumentError as ParserError
from jsonargparse import ArgumentParser

from tsm.errors import ArgumentError

VERSION = 1

Decoder = Literal["pyav", "decord"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]


def require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise ArgumentError(f"{name} must be {rule}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    backbone: str = "resnet18"
    """A timm ResNet, ResNeXt or MobileNetV2/V3, with or without a tag: resnet50.tv_in1k."""
    pretrained: bool | str = True
    """true for ImageNet weights, false for none, or a file of the backbone's weights."""
    num_segments: int = 8
    """Frames in a clip, one from each equal segment of the video."""
    shift: Literal["past_first", "future_first", "causal", "none"] = "past_first"
    """Direction of the temporal shift."""
    shift_ratio: float = 0.125
    """Share of the channels that moves each way."""
    dropout: float = 0.0
    """Dropout before the classifier."""
    heads: tuple[Literal["context", "adaptive", "attention"], ...] = ()
    """Temporal heads after the backbone, as in [context,attention]."""
    stem: Literal["conv", "im2col"] = "conv"
    """How the first convolution is computed."""
    fused: bool = True
    """On CUDA, run a ResNet's BatchNorm, ReLU, skip connections and shifts as fused kernels."""

    def __post_init__(self) -> None:
        require(self.pretrained != "", "model.pretrained", "", "true, false or a file")
        require(self.num_segments >= 1, "model.num_segments", self.num_segments, "at least 1")
        require(0 < self.shift_ratio < 0.5, "model.shift_ratio", self.shift_ratio, "in (0, 0.5)")
        require(0 <= self.dropout < 1, "model.dropout", self.dropout, "in [0, 1)")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    root: str | None = None
    """The folder that an annotation file's videos lie in; by default the file's own."""
    fold: int = 1
    """Which of the official splits of UCF101 and HMDB51 to take."""
    size: int = 224
    """Side of the square frames that the model sees, in pixels."""
    crop_scale: tuple[float, float] = (0.75, 1.0)
    """Range of a training crop's side, as a share of the frame's short side. Evaluation crops the
    centre at the middle of this range."""
    mirror: bool = False
    """Mirror half of the training clips. It ruins classes that depend on left and right."""
    jitter: float = 0.0
    """Scale a training clip's brightness, contrast and saturation by up to this share each way."""
    val_fraction: float = 0.2
    """Share of the videos held out for validation when the data has no val or test split."""
    group: str | None = None
    """A regular expression on the file name. Videos with the same match stay on one side of the
    split."""
    max_unreadable: float = 0.1
    """Training skips missing and unreadable videos, and stops when over this share have failed."""
    decoder: Decoder = "pyav"
    """The library that decodes video."""
    workers: int | None = None
    """Processes that decode. By default it follows the CPUs that this process may use."""

    def __post_init__(self) -> None:
        require(self.fold >= 1, "data.fold", self.fold, "at least 1")
        require(self.size >= 1, "data.size", self.size, "at least 1")
        low, high = self.crop_scale
        require(0 < low <= high <= 1, "data.crop_scale", [low, high], "[low, high] within (0, 1]")
        require(0 <= self.jitter <= 1, "data.jitter", self.jitter, "in [0, 1]")
        unreadable = self.max_unreadable
        require(0 <= unreadable <= 1, "data.max_unreadable", unreadable, "in [0, 1]")
        require(0 <= self.val_fraction < 1, "data.val_fraction", self.val_fraction, "in [0, 1)")
        require((self.workers or 0) >= 0, "data.workers", self.workers, "at least 0")
        try:
            re.compile(self.group or "")
        except re.error as error:
            message = f"data.group {self.group!r} is not a regular expression: {error}"
            raise ArgumentError(message) from None


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    epochs: int = 60
    """Passes over the training videos."""
    batch_size: int = 16
    """Clips in a step."""
    lr: float = 1e-3
    """Peak learning rate of AdamW."""
    warmup: float = 0.2
    """Share of the steps in which the learning rate rises; a cosine then takes it to zero."""
    weight_decay: float = 0.05
    """Weight decay, which spares biases and normalisation layers."""
    label_smoothing: float = 0.1
    """Share of each target that is spread over all classes."""
    precision: Precision = "auto"
    """auto is bf16 on a CUDA GPU that has it, fp16 on an older one, and fp32 elsewhere."""
    seed: int = 0
    """Seeds the initial weights, the held-out videos, the order and the augmentation."""

    def __post_init__(self) -> None:
        require(self.epochs >= 1, "train.epochs", self.epochs, "at least 1")
        require(self.batch_size >= 1, "train.batch_size", self.batch_size, "at least 1")
        require(0 < self.lr < math.inf, "train.lr", self.lr, "a positive number")
        require(0 <= self.warmup < 1, "train.warmup", self.warmup, "in [0, 1)")
        decay, smoothing = self.weight_decay, self.label_smoothing
        require(0 <= decay < math.inf, "train.weight_decay", decay, "zero or a positive number")
        require(0 <= smoothing < 1, "train.label_smoothing", smoothing, "in [0, 1)")
        require(0 <= self.seed < 2**63, "train.seed", self.seed, "in [0, 2^63)")


@dataclass(frozen=True, kw_only=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    device: str = "auto"
    """cuda, cuda:N, mps or cpu. auto takes the first of these that is present."""

    def __post_init__(self) -> None:
        if self.train.batch_size == self.model.num_segments == 1:
            raise ArgumentError(
                "BatchNorm needs more than one frame a step: "
                "raise train.batch_size or model.num_segments"
            )

    def to_yaml(self) -> str:
        return yaml.safe_dump({"version": VERSION, **asdict(self)}, sort_keys=False)


ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config | None
SECTIONS = {"model": ModelConfig, "data": DataConfig, "train": TrainConfig}


def add_settings(parser: ArgumentParser) -> None:
    # As groups, the sections would each accept a file of their own.
    for name, section in SECTIONS.items():
        parser.add_class_arguments(section, name, as_group=False, instantiate=False)
    parser.add_class_arguments(Config, as_group=False, instantiate=False, skip={*SECTIONS})


def load_config(source: ConfigSource = None, flags: Mapping[str, Any] | None = None) -> Config:
    """Resolves a recipe's name, a YAML file or a nested dict; `flags` win over it."""
    if isinstance(source, Config):
        source = asdict(source)
    if source is None or isinstance(source, Mapping):
        origin, recipe = "config", dict(source or {})
    else:
        origin, recipe = str(source), _read_recipe(source)

    version = recipe.pop("version", 1)
    if version != VERSION:
        raise ArgumentError(
            f"{origin} has format version {version!r}; this tsm reads {VERSION}. Upgrade tsm."
        )
    values = _parse(_dotted(recipe, origin) | _dotted(flags or {}, "flags"), origin)
    sections = {name: section(**values[name]) for name, section in SECTIONS.items()}
    return Config(**sections, device=values["device"])


def recipes() -> dict[str, Traversable]:
    folder = files("tsm") / "configs"
    entries = sorted(folder.iterdir(), key=str) if folder.is_dir() else []
    return {entry.name.removesuffix(".yaml"): entry for entry in entries}


def _dotted(settings: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """{"train": {"lr": 1}} -> {"train.lr": 1}"""
    dotted = {}
    for key, content in settings.items():
        entries = {str(key): content}
        if key in SECTIONS:
            is_section = content is None or isinstance(content, Mapping)
            require(is_section, f"{origin}: {key}", content, "a section of settings")
            entries = {f"{key}.{name}": value for name, value in (content or {}).items()}
        for name, value in entries.items():
            if name in dotted:
                raise ArgumentError(f"{origin} repeats {name}")
            dotted[name] = str(value) if isinstance(value, Path) else value
    return dotted


def _parse(settings: dict[str, Any], origin: str) -> dict[str, Any]:
    """Checks the names and types of dotted settings, and nests them among the defaults."""
    defaults = _dotted(asdict(Config()), "defaults")
    for name in settings:
        if name not in defaults:
            close = get_close_matches(name, defaults, n=1)
            hint = f"did you mean {close[0]}?" if close else "see `tsm train --help`"
            raise ArgumentError(f"{origin}: there is no setting {name}; {hint}")
    parser = ArgumentParser(exit_on_error=False)
    add_settings(parser)
    try:
        values = parser.parse_object(settings)
    except ParserError as error:
        raise ArgumentError(f"{origin}: {error}") from None
    # jsonargparse lets null pass for any type.
    for name, default in defaults.items():
        if values[name] is None and default is not None:
            raise ArgumentError(f"{origin}: {name} has no value; give one or leave it out")
    return values.as_dict()


def _read_recipe(source: str | PathLike[str]) -> dict[str, Any]:
    file = Path(source) if Path(source).is_file() else recipes().get(str(source))
    if file is None:
        known = ", ".join(recipes()) or "none: tsm was installed from a checkout without symlinks"
        raise ArgumentError(f"{source} is neither a file nor a built-in recipe ({known})")
    try:
        with file.open("rb") as stream:
            recipe = yaml.load(stream, _UniqueKeyLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ArgumentError(f"cannot read {source}: {error}") from None
    if not isinstance(recipe, dict):
        raise ArgumentError(f"{source} must hold settings as YAML, such as 'train: {{epochs: 10}}'")
    return recipe


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep the last of two `train:` sections and drop the first without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
            seen.append(key.value)
        return super().construct_mapping(node, deep)
