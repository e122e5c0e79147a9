"""The settings of a training run: defaults, then one recipe, then flags."""

import functools
import json
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from importlib.resources import files
from importlib.resources.abc import Traversable
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from jsonargparse import ArgumentError as ParserError
from jsonargparse import ArgumentParser

from tsm.errors import ArgumentError

VERSION = 1
CONFIG_FILE = "config.yaml"

# Far above any use, and low enough that a slip or a damaged file gets a message, not all memory.
MAX_CLASSES = 100_000
MAX_SEGMENTS = 1024
MAX_SIZE = 4096
MAX_CHANNELS = 256
MAX_CLIP_VALUES = 2**30  # segments x channels x size x size
MAX_CLIPS = 100
MAX_WORKERS = 256
MAX_NUMBER = 1_000_000  # of a setting that has no limit of its own
MAX_RECIPE_BYTES = 100_000
MAX_NESTING = MAX_ALIASES = 10
# Typed for `data.cache`, these are meant as a switch, and must not fill a folder of that name.
NOT_FOLDERS = "", "0", "1", "auto", "always", "never", "none", "null"

SHORT_SIDE, QUALITY = 256, 90  # of prepared frames

# The backbone of a run that trained a user's own module: this, then the name of its class.
OWN_MODULE = "module "
FOR_ANY_MODULE = "backbone", "freeze", "num_segments", "in_channels"

NO_ACTION = "no action"
LABEL_STUDIO_RATE = 24.0  # frames a second, unless its project sets another
COLUMN_ROLES = "path", "label", "start", "end", "split", "group"

Average = Literal["logits", "probabilities"]
Decoder = Literal["pyav", "decord", "nvdec"]
Fit = Literal["crop", "pad", "stretch"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Sampling = Literal["uniform", "dense"]


def require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise ArgumentError(f"{name} must be {rule}, not {value!r}")


def require_within(name: str, value: Any, least: float = 1, most: float = MAX_NUMBER) -> None:
    """None passes, as it stands for a default."""
    if value is not None:
        require(isinstance(value, Real), name, value, "a number")
        require(value >= least, name, value, f"at least {least}")
        require(value <= most, name, value, f"at most {most}")


def require_choice(name: str, value: object, kind: Any) -> None:
    """If the type `kind` has a `Literal` in it, `value` must be one that it lists."""
    kinds = [kind, *get_args(kind)]
    choices = [choice for each in kinds if get_origin(each) is Literal for choice in get_args(each)]
    if float in kinds and isinstance(value, Real):
        return
    if isinstance(value, list | tuple) and any(get_origin(each) is tuple for each in kinds):
        for item in value if get_origin(kind) is tuple else ():
            require_choice(name, item, get_args(kind)[0])
    elif get_origin(kind) is tuple:  # or its letters would count as items
        require(not isinstance(value, str), name, value, "a list")
    elif choices and not (value is None and type(None) in kinds):
        require(value in choices, name, value, f"one of {', '.join(map(str, choices))}")
    elif kind is bool:  # "false" would count as true
        require(not isinstance(value, str), name, value, "True or False")


def check_choices(settings: Any, prefix: str = "") -> None:
    """A dataclass that is built in Python has not been through the parser, which checks these."""
    for setting in fields(settings):
        require_choice(prefix + setting.name, getattr(settings, setting.name), setting.type)


def check_region(name: str, region: Sequence[float] | None) -> None:
    if region is not None:
        fits = len(region) == 4 and all(0 <= region[at] < region[at + 2] <= 1 for at in (0, 1))
        require(fits, name, list(region), "[left, top, right, bottom], as shares from 0 to 1")


def flow_fields(channels: int) -> int:
    """The fields of optical flow in one input of this many channels; none in RGB."""
    is_flow = channels > 0 and channels % 2 == 0
    require(is_flow or channels == 3, "in_channels", channels, "3 for RGB, or even for flow")
    return channels // 2 if is_flow else 0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    backbone: str = "resnet18"
    """A timm name, with or without a tag: resnet50.tv_in1k. A model other than a ResNet, RegNet,
    MobileNet, EfficientNet, ConvNeXt or ViT needs shift_blocks, or shift none."""
    pretrained: bool | str = True
    """true for ImageNet weights, false for none, or a file of the backbone's weights."""
    start_from: str | None = None
    """A model file or a run folder to fine-tune. Its network replaces the model defaults."""
    freeze: Literal["none", "batch_norm", "backbone"] = "none"
    """What training leaves as it is. batch_norm is the paper's: every layer but the first."""
    num_segments: int = 8
    """Frames in a clip, one from each equal segment of the video."""
    shift: Literal["past_first", "future_first", "causal", "none"] = "past_first"
    """Direction of the temporal shift."""
    shift_ratio: float = 0.125
    """Share of the channels that moves each way."""
    shift_blocks: Literal["alternate"] | tuple[str, ...] | None = None
    """The stages, blocks or layers that shift, as in [layer3,layer4.0]; by default all blocks."""
    shift_gate: bool = False
    """Fade each shift in with learnt weights that start at zero. It is meant for transformers."""
    non_local: bool | tuple[str, ...] = False
    """The blocks that a non-local block follows; true for the paper's choice."""
    non_local_affinity: Literal["embedded_gaussian", "gaussian", "dot_product"] = (
        "embedded_gaussian"
    )
    """How a non-local block compares two positions."""
    temporal_pool: bool = False
    """Halve the number of frames before a ResNet's second stage."""
    leaky_relu: bool = False
    """Leaky ReLUs in a ResNet; with resnet50d that is PP-TSM's network."""
    in_channels: int = 3
    """3 for RGB, or twice the number of optical-flow fields in a stack: 10 in the paper."""
    dropout: float = 0.0
    """Dropout before the classifier."""
    heads: tuple[Literal["context", "adaptive", "attention", "timing"], ...] = ()
    """Temporal heads after the backbone, as in [context,attention]."""
    stem: Literal["conv", "im2col"] = "conv"
    """How the first convolution is computed."""
    fused: bool = True
    """On CUDA, run a ResNet's BatchNorm, ReLU, skip connections and shifts as fused kernels."""

    def __post_init__(self) -> None:
        check_choices(self, "model.")
        require(self.pretrained != "", "model.pretrained", "", "true, false or a file")
        require(self.start_from != "", "model.start_from", "", "a model file or a run folder")
        require_within("model.num_segments", self.num_segments, most=MAX_SEGMENTS)
        require_within("model.in_channels", self.in_channels, most=MAX_CHANNELS)
        flow_fields(self.in_channels)
        require(0 <= self.shift_ratio < 0.5, "model.shift_ratio", self.shift_ratio, "in [0, 0.5)")
        require(0 <= self.dropout < 1, "model.dropout", self.dropout, "in [0, 1)")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    root: str | None = None
    """The folder that an annotation file's videos lie in; by default the file's own."""
    fold: int = 1
    """Which of the official splits of UCF101 and HMDB51 to take."""
    columns: dict[str, str] | None = None
    """A table's own names for path, label, start, end, split and group: '{label: behaviour}'."""
    labels_from: str | None = None
    """Which tier or attribute of a labelling tool's file holds the classes; or several: a,b."""
    frame_rate: float | None = None
    """The frames a second by which a labelling tool counted."""
    window: float | Literal["auto"] | None = None
    """Learn from windows of this many seconds, drawn from intervals in long recordings. auto
    follows the events' length, and is the default for a labelling tool's file. Without it, each
    row of a table is one clip."""
    background: str = NO_ACTION
    """The class of unlabelled time, which is never reported as an event."""
    multi_label: bool = False
    """Several classes may hold at once."""
    region: tuple[float, float, float, float] | None = None
    """The part of the frame to use, as shares: [left, top, right, bottom]."""
    fit: Fit | None = None
    """How that becomes a square. By default clips are cropped, and recordings stretched."""
    size: int = 224
    """Side of the square frames that the model sees, in pixels. Unless it is given, training takes
    the backbone's usual size."""
    sampling: Sampling = "uniform"
    """uniform spreads a clip over the video; dense takes it from 64 consecutive frames."""
    crop_scale: tuple[float, float] = (0.75, 1.0)
    """Range of a training crop's side, as a share of the frame's short side. Evaluation crops the
    centre at the middle of this range. With pad or stretch the default becomes [0.9, 1], of each
    side, and evaluation sees everything."""
    multi_scale: bool = False
    """Train on the paper's crops, of four scales at 13 places, and not those of crop_scale."""
    mirror: bool = False
    """Mirror half of the training clips. It ruins classes that depend on left and right."""
    swap_directions: bool = False
    """A mirrored clip takes the class whose name has left and right, or the turn, swapped."""
    rand_augment: int = 0
    """Magnitude, up to 30, of two RandAugment operations drawn once a clip; 0 for none."""
    jitter: float = 0.0
    """Scale a training clip's brightness, contrast and saturation by up to this share each way."""
    val_fraction: float = 0.2
    """Share of the videos held out for validation when the data has no val or test split."""
    group: str | None = None
    """A regular expression on the file name. Videos with the same match stay on one side of the
    split."""
    group_by: str | None = None
    """folder, or a table's column. Videos that share it stay on one side of a split."""
    max_unreadable: float = 0.1
    """Training skips missing and unreadable videos, and stops when over this share have failed."""
    cache: bool | str = "auto"
    """Keep decoded frames on the disk: true, false, a folder, or auto if decoding is slow."""
    cache_gb: float = 50.0
    """The most gigabytes that the cache may take."""
    decoder: Decoder = "pyav"
    """What decodes video. `nvdec` is PyAV with the GPU's help, for long HD recordings."""
    workers: int | None = None
    """Processes that decode. By default it follows the CPUs that this process may use."""

    def __post_init__(self) -> None:
        check_choices(self, "data.")
        require_within("data.fold", self.fold)
        require_within("data.size", self.size, most=MAX_SIZE)
        low, high = self.crop_scale
        require(0 < low <= high <= 1, "data.crop_scale", [low, high], "[low, high] within (0, 1]")
        require(0 <= self.jitter <= 1, "data.jitter", self.jitter, "in [0, 1]")
        require(0 <= self.rand_augment <= 30, "data.rand_augment", self.rand_augment, "in [0, 30]")
        unreadable = self.max_unreadable
        require(0 <= unreadable <= 1, "data.max_unreadable", unreadable, "in [0, 1]")
        require(0 <= self.val_fraction < 1, "data.val_fraction", self.val_fraction, "in [0, 1)")
        require_within("data.workers", self.workers, 0, MAX_WORKERS)
        is_clear = self.cache == "auto" or str(self.cache).strip().lower() not in NOT_FOLDERS
        require(is_clear, "data.cache", self.cache, "auto, true, false or a path such as ./frames")
        require_within("data.cache_gb", self.cache_gb, 0)
        if self.window != "auto":
            require_within("data.window", self.window, 0.01, 3600)
        require_within("data.frame_rate", self.frame_rate, 0.001, 10_000)
        is_name = isinstance(self.background, str) and self.background.strip().isprintable()
        require(
            is_name and bool(self.background.strip()), "data.background", self.background, "a name"
        )
        for role in self.columns or ():
            require(role in COLUMN_ROLES, "a key of data.columns", role, " or ".join(COLUMN_ROLES))
        check_region("data.region", self.region)
        for clash, names in [
            (self.group and self.group_by, "data.group and data.group_by"),
            (self.window and self.sampling == "dense", "data.window and dense data.sampling"),
            (self.multi_scale and self.fit in ("pad", "stretch"), "data.multi_scale and data.fit"),
        ]:
            if clash:
                raise ArgumentError(f"{names} do not go together; leave one out")
        try:
            re.compile(self.group or "")
        except (re.error, OverflowError, RecursionError) as error:
            message = f"data.group {self.group!r} is not a regular expression: {error}"
            raise ArgumentError(message) from None


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    epochs: int = 60
    """Passes over the training videos."""
    batch_size: int = 16
    """Clips that a process takes through the model at once."""
    accumulate: int = 1
    """Batches whose gradients make one step."""
    balance: bool = False
    """Draw every class equally often, with replacement."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """sgd has momentum 0.9 and the paper's multipliers of the rate."""
    lr: float = 1e-3
    """Peak learning rate."""
    layer_decay: float = 1.0
    """From the classifier down, each block of the backbone learns at this share of the rate of
    the one above."""
    reference_batch: int | None = None
    """The clips in a step that lr is meant for; the rate is scaled to the real number."""
    warmup: float = 0.2
    """Share of the steps in which the learning rate rises; a cosine then takes it to zero."""
    lr_drops: tuple[int, ...] = ()
    """In place of the cosine, divide the rate by 10 after each of these epochs."""
    clip_norm: float | None = None
    """Scale the gradients down to this total norm."""
    weight_decay: float = 0.05
    """Weight decay, which spares biases and normalisation layers."""
    label_smoothing: float = 0.1
    """Share of each target that is spread over all classes."""
    mixup: float = 0.0
    """MixUp's alpha; 0 for none."""
    cutmix: float = 0.0
    """CutMix's alpha; 0 for none. With both, each batch gets one of the two."""
    ema: float = 0.0
    """Score and save a moving average of the weights with this decay a step; 0 for none."""
    on_features: bool = False
    """Compute a frozen backbone's features once, and train the rest on those. It needs no shift,
    and takes the frames and the crop of evaluation."""
    teacher: str | None = None
    """A model file or a run folder, whose probabilities are learnt beside the labels."""
    teacher_weight: float = 0.5
    """The teacher's share of the loss."""
    temperature: float = 2.0
    """What the teacher's logits and the model's are divided by before they are compared."""
    precise_bn: int = 0
    """After training, measure BatchNorm's statistics anew on this many batches; 0 for none."""
    checkpoint_seconds: float = 60.0
    """Training saves a checkpoint between two steps once the last one is this old."""
    precision: Precision = "auto"
    """auto is bf16 on a CUDA GPU that has it, fp16 on an older one, and fp32 elsewhere."""
    seed: int = 0
    """Seeds the initial weights, the held-out videos, the order and the augmentation."""

    def __post_init__(self) -> None:
        check_choices(self, "train.")
        for name in "epochs", "batch_size", "accumulate", "reference_batch":
            require_within(f"train.{name}", getattr(self, name))
        for name in "lr", "clip_norm", "temperature":
            value = getattr(self, name)
            require(value is None or value > 0, f"train.{name}", value, "a positive number")
        for name in "lr", "weight_decay", "mixup", "cutmix", "temperature", "precise_bn":
            require_within(f"train.{name}", getattr(self, name), 0)
        require_within("train.checkpoint_seconds", self.checkpoint_seconds, 0, math.inf)
        for name in "warmup", "label_smoothing", "ema":
            share = getattr(self, name)
            require(0 <= share < 1, f"train.{name}", share, "in [0, 1)")
        for name in "layer_decay", "teacher_weight":
            share = getattr(self, name)
            require(0 < share <= 1, f"train.{name}", share, "in (0, 1]")
        require(self.teacher != "", "train.teacher", "", "a model file or a run folder")
        for epoch in self.lr_drops:
            require_within("an epoch of train.lr_drops", epoch)
        require(0 <= self.seed < 2**63, "train.seed", self.seed, "in [0, 2^63)")


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    crops: Literal[1, 3, 10] = 1
    """1 is the centre; 3 cover the frame; 10 are the corners and the centre, also mirrored."""
    clips: int | None = None
    """Clips from each video; by default 1, or 10 with dense sampling."""
    size: int | None = None
    """Side that the views are scaled to, in pixels; by default the model's own."""
    average: Average | None = None
    """What is averaged over a video's views; by default as the model file says, or logits."""
    iou: float = 0.3
    """A detection finds an event if their times have at least this intersection over union."""

    def __post_init__(self) -> None:
        check_choices(self, "eval.")
        require_within("eval.clips", self.clips, most=MAX_CLIPS)
        require_within("eval.size", self.size, most=MAX_SIZE)
        require(0 < self.iou <= 1, "eval.iou", self.iou, "in (0, 1]")


@dataclass(frozen=True, kw_only=True)
class Member:
    """A further model of an ensemble, in which the first has weight 1."""

    model: str
    weight: float = 1.0
    data: str | None = None
    root: str | None = None

    def __post_init__(self) -> None:
        require(0 < self.weight < math.inf, "an ensemble's weight", self.weight, "positive")


@dataclass(frozen=True, kw_only=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    device: str = "auto"
    """cuda, cuda:N, mps or cpu. auto takes the first of these that is present."""

    def __post_init__(self) -> None:
        if self.train.batch_size == self.model.num_segments == 1:
            raise ArgumentError(
                "BatchNorm needs more than one frame a step: "
                "raise train.batch_size or model.num_segments"
            )
        side = max(self.data.size, self.eval.size or 0)
        values = self.model.num_segments * self.model.in_channels * side**2
        require_within("a clip's frames x channels x size x size", values, most=MAX_CLIP_VALUES)

    def dotted(self) -> dict[str, Any]:
        return _dotted(asdict(self), "config")

    def to_yaml(self) -> str:
        recipe = asdict(self)
        if self.model.backbone.startswith(OWN_MODULE):
            recipe["model"] = {name: recipe["model"][name] for name in FOR_ANY_MODULE}
        return yaml.safe_dump({"version": VERSION, **recipe}, sort_keys=False)


ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config | None
SECTIONS = {"model": ModelConfig, "data": DataConfig, "train": TrainConfig, "eval": EvalConfig}


def add_settings(parser: ArgumentParser) -> None:
    # As groups, the sections would each accept a file of their own.
    for name, section in SECTIONS.items():
        parser.add_class_arguments(section, name, as_group=False, instantiate=False)
    parser.add_class_arguments(Config, as_group=False, instantiate=False, skip={*SECTIONS})


def load_config(source: ConfigSource = None, flags: Mapping[str, Any] | None = None) -> Config:
    """Resolves a recipe's name, a YAML file or a nested dict; `flags` win over it."""
    values = _parse(given_settings(source, flags), "config")
    sections = {name: section(**values[name]) for name, section in SECTIONS.items()}
    return Config(**sections, device=values["device"])


def given_settings(source: ConfigSource, flags: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """By dotted name, the settings that are not left to their defaults."""
    if isinstance(source, Config):
        source = asdict(source)
    if source is None or isinstance(source, Mapping):
        origin, recipe = "config", dict(source or {})
    else:
        origin, recipe = str(source), read_recipe(source)

    version = recipe.pop("version", 1)
    if str(version) != str(VERSION):
        raise ArgumentError(
            f"{origin} has format version {version!r}; this tsm reads {VERSION}. Upgrade tsm."
        )
    settings = _dotted(recipe, origin) | _dotted(flags or {}, "flags")
    _parse(settings, origin)  # while a mistake can still be traced to its file
    return settings


def parse_ensemble(given: str | Sequence[Mapping[str, Any]]) -> list[Member]:
    text = given if isinstance(given, str) else json.dumps(given, default=str)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--ensemble", type=list[Member])
    try:
        members = parser.parse_args([f"--ensemble={text}"]).ensemble or []
        return [Member(**member.as_dict()) for member in members]
    except (ParserError, TypeError) as error:
        example = "'[{model: runs/flow, weight: 1.5, data: flow}]'"
        raise ArgumentError(f"--ensemble must be a list such as {example}: {error}") from None


def check_nesting(text: str | bytes, origin: str) -> None:
    """YAML parsers recurse into brackets, and aliases of aliases grow without bound."""
    enclosing: list[str | None] = []
    aliases: list[str | None] = []
    with suppress(yaml.YAMLError):  # for the reader of the text to explain
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                enclosing.append(event.anchor)
            elif isinstance(event, yaml.CollectionEndEvent):
                enclosing.pop()
            elif isinstance(event, yaml.AliasEvent):
                aliases.append(event.anchor)
            if len(enclosing) > MAX_NESTING or {*aliases} & {*enclosing}:
                raise ArgumentError(f"{origin} is nested over {MAX_NESTING} levels deep")
            if len(aliases) > MAX_ALIASES:
                raise ArgumentError(
                    f"{origin} has over {MAX_ALIASES} aliases; write the values out"
                )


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


@functools.cache
def _settings_parser() -> ArgumentParser:
    """It is slow to make, as jsonargparse reads the dataclasses' source."""
    add_settings(parser := ArgumentParser(exit_on_error=False))
    return parser


def _parse(settings: dict[str, Any], origin: str) -> dict[str, Any]:
    """Checks the names and types of dotted settings, and nests them among the defaults."""
    defaults = Config().dotted()
    for name, value in settings.items():
        if name not in defaults:
            close = get_close_matches(name, defaults, n=1)
            hint = f"did you mean {close[0]}?" if close else "see `tsm train --help`"
            newer = "\nIf a newer tsm wrote it, upgrade." if origin.endswith(CONFIG_FILE) else ""
            raise ArgumentError(f"{origin}: there is no setting {name}; {hint}{newer}")
        is_columns = name == "data.columns" and isinstance(value, Mapping)
        items = list(value.values()) if is_columns else value
        for item in items if isinstance(items, list | tuple) else [items]:
            if isinstance(item, list | tuple | Mapping):
                raise ArgumentError(f"{origin}: {name} must be one value or a flat list")
            check_nesting(str(item), f"{origin}: {name}")  # jsonargparse reads text as YAML
    try:
        values = _settings_parser().parse_object(settings)
    except (OverflowError, ParserError) as error:
        raise ArgumentError(f"{origin}: {error}") from None
    # jsonargparse lets null pass for any type.
    for name, default in defaults.items():
        if values[name] is None and default is not None:
            raise ArgumentError(f"{origin}: {name} has no value; give one or leave it out")
    return values.as_dict()


def read_recipe(source: str | PathLike[str]) -> dict[str, Any]:
    file = Path(source) if Path(source).is_file() else recipes().get(str(source))
    if file is None:
        known = ", ".join(recipes()) or "none: tsm was installed from a checkout without symlinks"
        raise ArgumentError(f"{source} is neither a file nor a built-in recipe ({known})")
    recipe = read_yaml(file, str(source))
    if not isinstance(recipe, dict):
        raise ArgumentError(f"{source} must hold settings as YAML, such as 'train: {{epochs: 10}}'")
    return recipe


def read_yaml(file: Traversable, source: str) -> Any:
    try:
        with file.open("rb") as stream:
            text = stream.read(MAX_RECIPE_BYTES + 1)
        if len(text) > MAX_RECIPE_BYTES:
            raise ValueError(f"it may have at most {MAX_RECIPE_BYTES} bytes")
        check_nesting(text, "it")
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        reason = str(error).replace('"<byte string>", ', "")
        hint = "\nIt has no-break spaces; type plain ones." if "\xa0".encode() in text else ""
        raise ArgumentError(f"cannot read {source}: {reason}{hint}") from None
    # PyYAML lets the errors of a tag's conversion through, as in `!!bool maybe`.
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise ArgumentError(f"cannot read {source}: {error}") from None


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep the last of two `train:` sections and drop the first without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
            seen.add(str(key.value))
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                key.tag = self.DEFAULT_SCALAR_TAG  # a key is a name, even `no` or `01`
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> str:
        """Drops a number's leading zeros, or YAML would read 030 as octal for 24."""
        text = super().construct_scalar(node)
        return re.sub(r"^0+(?=\d)", "", text) if node.tag.endswith(":int") else text
