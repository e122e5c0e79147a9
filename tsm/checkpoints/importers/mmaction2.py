"""MMAction2 0.x and 1.x, whose checkpoints carry their config as Python source."""

import ast
import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from torch import Tensor

from tsm.checkpoints.importers.findings import (
    Findings,
    Rule,
    mobilenet_layer,
    telling_name,
    wrapped_blocks,
)
from tsm.data.sampling import DENSE_SPAN
from tsm.errors import TSMError

# Also under the prefix of a library, as in torchvision.resnext101_32x8d.
_BACKBONES = re.compile(
    r"(\w+\.)*(resne(t|xt)(\d+(_\d+x\d+)?d?)?|mobilenetv2)(tsm)?", re.IGNORECASE
)
_CROPS = ("CenterCrop", "ThreeCrop", "TenCrop")
_NON_LOCAL = {"theta": "query", "phi.0": "key", "g.0": "value", "conv_out": "out"}
_UNWRAP: list[Rule] = [(r"\.(net|block)(?=\.)", ""), (r"^cls_head\.fc_cls\.", "classifier.")]
_RESNET_RULES: list[Rule] = [
    *_UNWRAP,
    (r"(\d+)\.non_local_block\.conv_out\.bn\.", r"non_local\1.norm."),
    (
        r"(\d+)\.non_local_block\.(theta|phi\.0|g\.0|conv_out)\.conv\.",
        lambda m: f"non_local{m[1]}.{_NON_LOCAL[m[2]]}.",
    ),
    (r"\.conv(\d)\.conv\.", r".conv\1."),
    (r"\.conv(\d)\.bn\.", r".bn\1."),
    (r"\.downsample\.conv\.", ".downsample.0."),
    (r"\.downsample\.bn\.", ".downsample.1."),
]
_MOBILENET_RULES: list[Rule] = [
    *_UNWRAP,
    (r"\.conv1\.conv\.", ".conv_stem."),
    (r"\.conv2\.conv\.", ".conv_head."),
    (r"\.conv(\d)\.bn\.", r".bn\1."),
    (
        r"\.layer([1-7])\.(\d)\.conv\.([012])\.(conv|bn)\.",
        lambda m: f".{mobilenet_layer(int(m[1]) - 1, int(m[2]), int(m[3]), m[4] == 'bn')}.",
    ),
]


def read(path: Path, weights: dict[str, Tensor], meta: object) -> Findings | None:
    if not any(key.startswith(("cls_head.", "backbone.conv1.conv.")) for key in weights):
        return None
    rules = _MOBILENET_RULES if any(".layer7." in key for key in weights) else _RESNET_RULES
    blocks = wrapped_blocks(weights, rules)
    findings = Findings(
        peer="MMAction2",
        weights={k: v for k, v in weights.items() if not k.startswith("data_preprocessor.")},
        rules=rules,
        shift="future_first" if blocks else "none",
        shift_blocks=blocks,
        architecture={"temporal_pool": any(".layer2.net." in key for key in weights)},
        preprocessing={"antialias": False, "average": "probabilities"},
    )
    source = meta.get("cfg", meta.get("config")) if isinstance(meta, dict) else None
    has_non_local = any(".non_local_block." in key for key in weights)
    try:
        config = _parse(source) if isinstance(source, str) else {}
        if "model" in config:
            _check_network(config["model"], is_resnet=rules is _RESNET_RULES)
            _read_model(config["model"], findings, has_non_local)
            _read_pipeline(config, findings)
        elif has_non_local:
            raise TSMError("it has no config, which alone tells its kind of non-local block")
        elif not blocks and rules is _RESNET_RULES:
            if telling_name(path, r"(?i)(?<![a-z0-9])c2d(?![a-z0-9])"):
                raise TSMError("by its name it is C2D, which pools in ways that tsm does not")
            findings.guess = "TSN (it has no config, and C2D has the same keys)"
    except TSMError:
        raise
    except Exception as error:  # any value may be of any type
        raise TSMError(f"its config cannot be read: {error!r}") from None
    return findings


def _check_network(model: dict[str, Any], is_resnet: bool) -> None:
    """What has no weights of its own would change the logits while every key still fits."""
    backbone, head = model["backbone"], model.get("cls_head") or {}
    if not _BACKBONES.fullmatch(kind := backbone.get("type") or "ResNet"):
        raise TSMError(f"its backbone is {kind}; tsm has only ResNet and MobileNetV2")
    if backbone.get("style", "pytorch") != "pytorch":
        raise TSMError("its ResNet is of the caffe style, with strides where tsm has none")
    rules: list[tuple[str, Any, str, list[Any]]] = [
        ("type", model, "type", ["Recognizer2D"]),
        ("head", head, "type", ["TSMHead", "TSNHead"]),
        ("spatial_type", head, "spatial_type", ["avg"]),
        ("consensus", head.get("consensus"), "type", ["AvgConsensus"]),
        ("strides", backbone, "strides", [[1, 2, 2, 2]]),
        ("dilations", backbone, "dilations", [[1, 1, 1, 1]]),
        ("convolution", backbone.get("conv_cfg"), "type", ["Conv", "Conv2d"]),
        ("activation", backbone.get("act_cfg"), "type", ["ReLU" if is_resnet else "ReLU6"]),
        ("norm's eps", backbone.get("norm_cfg"), "eps", [1e-5]),
    ]
    for name, section, key, allowed in rules:
        value = (section or {}).get(key)
        if (value.rpartition(".")[2] if isinstance(value, str) else value) not in [None, *allowed]:
            raise TSMError(f"its {name} is {value}, where tsm has {allowed[0]}")


def _read_model(model: dict[str, Any], findings: Findings, has_non_local: bool) -> None:
    backbone = model["backbone"]
    findings.num_segments = backbone.get("num_segments", None if findings.shift == "none" else 8)
    findings.shift_div = backbone.get("shift_div", 8)
    if (model.get("cls_head") or {}).get("multi_class"):
        findings.ignored.append("that several of its classes may hold at once")
    if has_non_local:
        settings = backbone["non_local_cfg"]
        affinity = settings.get("mode", "embedded_gaussian")
        if affinity == "embedded_gaussian" and settings.get("use_scale", True):
            raise TSMError("its non-local blocks have use_scale on, which tsm lacks")
        findings.architecture["non_local_affinity"] = affinity


def _read_pipeline(config: dict[str, Any], findings: Findings) -> None:
    pipeline = config.get("val_pipeline") or config.get("test_pipeline") or []
    steps = {step["type"]: step for step in pipeline}
    _read_sampler(steps, config["model"]["backbone"].get("in_channels", 3) == 3, findings)
    _read_resizing(steps, findings)

    changes = findings.preprocessing
    if pixels := config["model"].get("data_preprocessor") or steps.get("Normalize"):
        if pixels.get("to_bgr"):
            raise TSMError("it was trained on BGR frames, and tsm reads RGB")
        if pixels.get("mean"):
            changes.update({name: [x / 255 for x in pixels[name]] for name in ("mean", "std")})
    if "score" in _values_of("average_clips", config):
        changes["average"] = "logits"


def _read_sampler(steps: dict[str, Any], is_rgb: bool, findings: Findings) -> None:
    sampler = steps.get("DenseSampleFrames") or steps.get("SampleFrames")
    if not sampler:
        return
    is_run = is_rgb and sampler.get("clip_len", 1) > 1  # of flow, it counts the stacked fields
    findings.sampling = "dense" if is_run or "DenseSampleFrames" in steps else "uniform"
    if is_run and (span := sampler["clip_len"] * sampler.get("frame_interval", 1)) != DENSE_SPAN:
        findings.ignored.append(f"clips that span {span} frames")
    if findings.shift == "none":  # a plain backbone does not know the number
        count = "clip_len" if is_run else "num_clips"
        findings.num_segments = sampler.get(count, findings.num_segments)


def _read_resizing(steps: dict[str, Any], findings: Findings) -> None:
    resize = steps.get("Resize", {})
    crop: dict[str, Any] = next((steps[name] for name in _CROPS if name in steps), {})
    scale, size = resize.get("scale"), crop.get("crop_size")
    sides = set(size) if isinstance(size, list) else {size}
    if isinstance(scale, list) and resize.get("keep_ratio", True) and size and len(sides) == 1:
        (size,), short_side = sides, min(side for side in scale if side > 0)
        findings.preprocessing.update(size=size, crop_scale=size / short_side)
    elif resize or crop:
        findings.ignored.append("its resizing, which is not a square crop of a scaled frame")


def _values_of(name: str, config: dict[str, Any]) -> Iterator[Any]:
    """From any depth, for a setting that has moved between versions."""
    for key, value in config.items():
        if key == name:
            yield value
        elif isinstance(value, dict):
            yield from _values_of(name, value)


def _parse(source: str) -> dict[str, Any]:
    """Early 0.x stores a config's bases and then the config itself, each below its path."""
    files = re.split(r"^(?:/|[A-Za-z]:\\).*\.py$", source, flags=re.MULTILINE)
    return reduce(_overridden, map(_assignments, files))


def _overridden(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)) or changes.get("_delete_"):
        return changes
    return base | {key: _overridden(base.get(key), value) for key, value in changes.items()}


def _assignments(source: str) -> dict[str, Any]:
    """The assignments of a config, as far as they are literals, dict(...) and earlier names."""
    names: dict[str, Any] = {}

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [value(item) for item in items]
            case ast.Name(id=name):
                return names.get(name)
            case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
                entries: dict[str, Any] = {}
                for entry in keywords:
                    content = value(entry.value)
                    entries |= {entry.arg: content} if entry.arg else content
                return entries
        return None

    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=expression):
                names[name] = value(expression)
    return names
