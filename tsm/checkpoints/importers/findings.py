"""What a peer's checkpoint says, in our terms."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from tsm.config import Sampling
from tsm.errors import TSMError
from tsm.ops._temporal_shift import Direction

Rule = tuple[str, str | Callable[[re.Match[str]], str]]


@dataclass(kw_only=True)
class Findings:
    """A setting that is None is one that the file does not tell."""

    peer: str
    weights: dict[str, Tensor]
    """Under the peer's keys."""
    rules: Sequence[Rule]
    """Substitutions that, one after the other, turn the peer's key into ours."""
    shift: Direction | Literal["none"]
    shift_blocks: list[str] | None = None
    """None for all."""
    num_segments: int | None = None
    shift_div: int | Literal["num_segments"] | None = None
    sampling: Sampling | None = None
    architecture: dict[str, Any] = field(default_factory=dict)
    """Other arguments of `TSM`, as far as the weights do not show them."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """Fields of `Preprocessing` that differ from the paper's."""
    ignored: list[str] = field(default_factory=list)
    """What the file asks for, and a model file cannot hold."""
    guess: str = ""
    """Which network it was taken for, if another has the same keys and nothing tells them apart."""


def telling_name(path: Path, pattern: str) -> str:
    """The file's name if it has `pattern` in it, else its folder's if that has, else nothing."""
    return next((n for n in (path.name, path.resolve().parent.name) if re.search(pattern, n)), "")


def rename(key: str, rules: Sequence[Rule]) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def wrapped_blocks(keys: Iterable[str], rules: Sequence[Rule]) -> list[str]:
    """The blocks that shift: the PyTorch peers move a first convolution into a wrapper's `net`."""
    blocks = []
    for key in keys:
        if re.search(r"\.\d+\.(block\.)?net\.conv1\.", key):
            raise TSMError(
                "it shifts whole blocks, skip connections included; tsm shifts only their residual "
                "branches (blockres), as all released checkpoints do"
            )
        ours = re.fullmatch(r"backbone\.(.+)\.(conv1|conv_pw)\.weight", rename(key, rules))
        if ours and re.search(r"\.net\.(conv\.)?weight$", key):
            blocks.append(ours[1])
    return blocks


def mobilenet_layer(stage: int, index: int, unit: int, is_norm: bool) -> str:
    """timm's name for the convolution or the norm of a MobileNetV2 block's `unit`, all from 0."""
    convs = ("conv_pw", "conv_dw", "conv_pwl") if stage else ("conv_dw", "conv_pw", "")
    return f"blocks.{stage}.{index}." + (f"bn{unit + 1}" if is_norm else convs[unit])
