"""Turns what a peer's checkpoint says into our network, and checks that every weight fits."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from tsm.checkpoints.importers import mmaction2, paddlevideo, paper
from tsm.checkpoints.importers.findings import Findings, rename
from tsm.checkpoints.importers.pickles import read_checkpoint
from tsm.checkpoints.model_file import ModelInfo
from tsm.config import MAX_SEGMENTS, Sampling, require, require_within
from tsm.data.preprocessing import Preprocessing
from tsm.data.sampling import DENSE_SPAN
from tsm.errors import TSMError
from tsm.models.network import TSM
from tsm.models.shift import ShiftedConv2d
from tsm.ops._temporal_shift import group_ends

Value = TypeVar("Value")

KINETICS_RATE = 30
# By their number of classes: Kinetics, Something-Something, UCF101, HMDB51 and Jester.
TYPICAL_SECONDS = {400: 10.0, 174: 4.0, 101: 7.0, 51: 3.0, 27: 3.0}


@dataclass(frozen=True)
class Conversion:
    peer: str
    model: TSM
    info: ModelInfo
    assumed: dict[str, Any]
    """The settings that neither the file nor the caller told."""
    ignored: list[str]
    guess: str


def convert(
    path: Path,
    *,
    classes: list[str] | None = None,
    num_segments: int | None = None,
    shift_div: int | None = None,
    sampling: Sampling | None = None,
    clip_seconds: float | None = None,
) -> Conversion:
    """An argument that is given wins over what the file tells."""
    require(shift_div is None or shift_div > 2, "shift_div", shift_div, "at least 3")
    content = read_checkpoint(path)
    assumed: dict[str, Any] = {}

    def settle(name: str, given: Value | None, told: Value | None, default: Value) -> Value:
        known = told if given is None else given
        return assumed.setdefault(name, default) if known is None else known

    try:
        found = _recognise(path, content)
        frames = settle("num_segments", num_segments, found.num_segments, 8)
        told_div = frames if found.shift_div == "num_segments" else found.shift_div
        require_within("num_segments", frames, most=MAX_SEGMENTS)
        div = 8 if found.shift == "none" else settle("shift_div", shift_div, told_div, 8)
        model = _build(found, frames, div)

        count = model.classifier.out_features
        if classes is not None and len(classes) != count:
            raise TSMError(f"it has {count} classes, but the list of names has {len(classes)}")
        steps = Preprocessing(
            num_segments=frames,
            size=224,
            crop_scale=224 / 256,
            mean=list(model.mean),
            std=list(model.std),
            sampling=settle("sampling", sampling, found.sampling, "uniform"),
        )
        steps = replace(steps, **found.preprocessing).with_peers_three_crops()
        fields = model.in_channels // len(steps.mean)  # a mean of flow is that of one x and y
        steps = replace(steps, mean=steps.mean * fields, std=steps.std * fields)
        is_dense = steps.sampling == "dense"
        typical = round(DENSE_SPAN / KINETICS_RATE, 2) if is_dense else TYPICAL_SECONDS.get(count)
        info = ModelInfo(
            architecture=model.architecture,
            classes=settle("classes", classes, None, [f"class {n}" for n in range(count)]),
            preprocessing=steps,
            clip_seconds=settle("clip_seconds", clip_seconds, None, typical),
        )
    except TSMError as error:
        raise TSMError(f"cannot import {path}: {error}") from None
    return Conversion(found.peer, model.eval(), info, assumed, found.ignored, found.guess)


def _recognise(path: Path, content: dict[Any, Any]) -> Findings:
    state = content.get("state_dict", content)
    if not isinstance(state, dict) or not all(isinstance(w, Tensor) for w in state.values()):
        raise TSMError("it holds no state dict, neither bare nor under the key 'state_dict'")
    weights = {str(key).removeprefix("module."): tensor for key, tensor in state.items()}
    found = (
        paper.read(path, weights)
        or mmaction2.read(path, weights, content.get("meta"))
        or paddlevideo.read(path, weights)
    )
    if found is None:
        raise TSMError(
            f"its keys ({_some(weights) or 'none'}) are not those of a TSM on a ResNet or "
            "MobileNetV2 from the paper's code or MMAction2, or on a ResNet from PaddleVideo"
        )
    return found


def _build(found: Findings, num_segments: int, shift_div: int) -> TSM:
    keys = {rename(key, found.rules): key for key in found.weights}
    weights = {ours: found.weights[theirs] for ours, theirs in keys.items()}
    if not (isinstance(shift_div, int) and shift_div > 2):
        raise TSMError(f"its shift would move 1/{shift_div} of the channels each way")
    model = TSM(
        num_segments=num_segments,
        shift=found.shift,
        shift_ratio=1 / shift_div,
        shift_blocks=found.shift_blocks,
        **_architecture(weights) | found.architecture,
    )
    expected = model.state_dict()
    placed = {keys[name] for name in expected if name in keys}
    if surplus := [key for key in found.weights if key not in placed]:
        raise TSMError(f"these keys are left over: {_some(surplus)}")
    if missing := [k for k in expected if k not in weights and "num_batches_tracked" not in k]:
        raise TSMError(f"the keys for these weights are missing: {_some(missing)}")
    for name, tensor in weights.items():
        if tensor.shape[2:] == (1, 1, 1):  # the peers' non-local convolutions are 3-D
            weights[name] = tensor = tensor[:, :, 0]
        if tensor.shape != expected[name].shape:
            shapes = f"{list(tensor.shape)}, not {list(expected[name].shape)}"
            raise TSMError(f"{keys[name]} has the shape {shapes}")
    model.load_state_dict(weights, strict=False)
    if found.shift == "future_first":
        _check_whole_folds(model, shift_div)
    return model


def _architecture(weights: dict[str, Tensor]) -> dict[str, Any]:
    """The arguments of `TSM` that the weights show."""

    def shape(name: str, dims: int) -> list[int]:
        if name not in weights or weights[name].ndim != dims:
            raise TSMError(f"the key for {name} is missing, or it has another kind of backbone")
        return list(weights[name].shape)

    def matches(pattern: str) -> list[re.Match[str]]:
        return [match for key in weights if (match := re.match(rf"backbone\.{pattern}", key))]

    if matches("blocks"):
        backbone, stem = "mobilenetv2_100", "conv_stem"
    else:
        width, group_width = shape("backbone.layer1.0.conv2.weight", 4)[:2]
        blocks = {match[0] for match in matches(r"layer\d\.\d+\.")}
        depth = 2 + len(blocks) * (3 if matches(r"layer1\.\d\.conv3") else 2)
        if depth not in (18, 34, 50, 101, 152):
            raise TSMError(f"its {len(blocks)} blocks make no ResNet; are some keys missing?")
        backbone, stem = f"resnet{depth}", "conv1"
        if 0 < group_width < width:
            backbone = f"resnext{depth}_{width // group_width}x{group_width}d"
        if matches(r"conv1\.\d"):
            backbone, stem = f"{backbone}d", "conv1.0"
    in_channels = shape(f"backbone.{stem}.weight", 4)[1]
    if in_channels != 3 and in_channels % 2:
        raise TSMError(f"its input of {in_channels} channels is neither RGB nor optical flow")
    return {
        "num_classes": shape("classifier.weight", 2)[0],
        "backbone": backbone,
        "in_channels": in_channels,
        "non_local": [f"{m[1]}.{m[2]}" for m in matches(r"(layer\d)\.non_local(\d+)\.")],
    }


def _check_whole_folds(model: TSM, shift_div: int) -> None:
    """These peers round a group's width down and double that; we round the double."""
    for conv in model.modules():
        if isinstance(conv, ShiftedConv2d):
            fold = conv.in_channels // shift_div
            if group_ends(conv.in_channels, 1 / shift_div) != (fold, 2 * fold):
                raise TSMError(
                    f"with shift_div {shift_div}, it would shift other channels out of "
                    f"{conv.in_channels} than tsm does"
                )


def _some(keys: Collection[str]) -> str:
    return ", ".join([*keys][:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
