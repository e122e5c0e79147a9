"""The paper's code, mit-han-lab/temporal-shift-module: its training files and its online demo."""

import re
from pathlib import Path

from torch import Tensor

from tsm.checkpoints.importers.findings import (
    Findings,
    Rule,
    mobilenet_layer,
    telling_name,
    wrapped_blocks,
)
from tsm.errors import TSMError

IMAGENET_CLASSES = 1000
_STAGE_DEPTHS = (1, 2, 3, 4, 3, 3, 1)
_BLOCKS = [(stage, index) for stage, depth in enumerate(_STAGE_DEPTHS) for index in range(depth)]
_NON_LOCAL = {"theta": "query", "phi.0": "key", "g.0": "value", "W.0": "out", "W.1": "norm"}


def _mobilenet_layer(match: re.Match[str]) -> str:
    """The paper's blocks are flat lists: convolution, norm, activation, and again."""
    unit, place = divmod(int(match[2]), 3)
    return f".{mobilenet_layer(*_BLOCKS[int(match[1]) - 1], unit, is_norm=place == 1)}."


_RULES: list[Rule] = [
    (r"\.(net|block)(?=\.)", ""),
    (r"^(new_fc|base_model\.fc|base_model\.classifier)\.", "classifier."),
    (r"^base_model\.|^(?=features\.)", "backbone."),
    (r"(\d+)\.nl\.(theta|phi\.0|g\.0|W\.[01])\.", lambda m: f"non_local{m[1]}.{_NON_LOCAL[m[2]]}."),
    (r"\.features\.0\.0\.", ".conv_stem."),
    (r"\.features\.0\.1\.", ".bn1."),
    (r"\.features\.18\.0\.", ".conv_head."),
    (r"\.features\.18\.1\.", ".bn2."),
    (r"\.features\.([1-9]|1[0-7])\.conv\.([013467])\.", _mobilenet_layer),
]


def read(path: Path, weights: dict[str, Tensor]) -> Findings | None:
    if "features.18.1.weight" in weights:
        if any(tensor.shape == (IMAGENET_CLASSES,) for tensor in weights.values()):
            raise TSMError("it is ImageNet's MobileNetV2, which was trained without a shift")
        return Findings(
            peer="the paper's online demo",
            weights=weights,
            rules=_RULES,
            shift="causal",
            shift_div=8,
        )
    if not any(key.startswith("base_model.") for key in weights):
        return None

    blocks = wrapped_blocks(weights, _RULES)
    # Only the name holds the settings. Training puts it on the folder of a ckpt.pth.tar.
    name = telling_name(path, r"_segment\d+_")
    segments, div = (re.search(rf"_{setting}(\d+)_", name) for setting in ("segment", "shift"))
    return Findings(
        peer="the paper's code",
        weights=_without_redundant_biases(weights),
        rules=_RULES,
        shift="future_first" if blocks else "none",
        shift_blocks=blocks,
        num_segments=int(segments[1]) if segments else None,
        shift_div=int(div[1]) if div else None,
        sampling=None if not name else "dense" if "_dense" in name else "uniform",
        architecture={"temporal_pool": any(".layer2.net." in key for key in weights)},
    )


def _without_redundant_biases(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A non-local block's last bias only moves the mean that the norm after it takes away."""
    weights = dict(weights)
    for mean in [key for key in weights if key.endswith(".nl.W.1.running_mean")]:
        bias = mean.replace("1.running_mean", "0.bias")
        if bias not in weights or weights[bias].shape != weights[mean].shape:
            raise TSMError(f"it lacks a fitting {bias}")
        weights[mean] = weights[mean] - weights.pop(bias)
    return weights
