"""Puts temporal shifts into an image model."""

import functools
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tsm.config import require_choice
from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.models.families import families, has_skip, residual_branches
from tsm.ops._temporal_shift import Direction, TemporalShift, check_settings

Model = TypeVar("Model", bound=nn.Module)

_MAX_CANDIDATES = 8


class ShiftedConv2d(nn.Conv2d):
    """A convolution that shifts its input first.

    A wrapper would rename the weights, and torch.compile can overlook a hook.
    """

    shift: TemporalShift

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.shift(x))


class Shifted(nn.Module):
    """Does the same for any other kind of layer, as the first base of a class made for it."""

    shift: TemporalShift

    def forward(self, x: Tensor, *args: Any, **options: Any) -> Any:
        return super().forward(self.shift(x), *args, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find that class by its name."""
        return _new_shifted, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _shifted_class(kind: type) -> type[nn.Module]:
    if kind is nn.Conv2d:
        return ShiftedConv2d
    # With the module of `kind`, the fast paths still recognise somebody's own code.
    return type(f"Shifted{kind.__name__}", (Shifted, kind), {"__module__": kind.__module__})


def _new_shifted(kind: type) -> nn.Module:
    return object.__new__(_shifted_class(kind))


class Layout(NamedTuple):
    """Of a layer's input."""

    channels: int
    channel_dim: int


def layout_of(layer: Any) -> Layout | None:
    """None for anything but a convolution, a linear layer or a normalisation."""
    if "weight" not in layer._parameters and not hasattr(layer, "parametrizations"):
        return None
    for name in "in_channels", "num_features", "num_channels":
        if hasattr(layer, name):
            return Layout(getattr(layer, name), 1)
    if hasattr(layer, "in_features"):
        return Layout(layer.in_features, -1)
    if len(getattr(layer, "normalized_shape", ())) == 1:
        # timm's and torchvision's LayerNorm2d are LayerNorms that take images.
        return Layout(layer.normalized_shape[0], 1 if "2d" in type(layer).__name__ else -1)
    return None


class GatedShift(nn.Module):
    """Blends each channel with its shifted self, by a learnt share that starts at zero."""

    def __init__(self, shift: TemporalShift, layout: Layout, like: Tensor) -> None:
        super().__init__()
        self.shift, self.channel_dim = shift, layout.channel_dim
        self.gate = nn.Parameter(like.new_zeros(layout.channels))

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate if self.channel_dim == -1 else self.gate.view(-1, *[1] * (x.dim() - 2))
        return torch.addcmul(x, gate.to(x.dtype), self.shift(x) - x)


def select_blocks(argument: str, wanted: object, known: list[str]) -> list[str]:
    """The `known` blocks that `wanted` names, singly or by their stage, in the model's order."""
    if wanted == "alternate":
        stages = groupby(known, key=lambda name: name.rpartition(".")[0])
        return [name for _, stage in stages for name in list(stage)[::2]]
    parts = wanted if isinstance(wanted, list | tuple) else []
    found = [_under(part, known) for part in parts]
    if not (found and all(found)):
        raise ArgumentError(
            f"{argument} must be 'alternate', or a list of stages or blocks out of "
            f"{', '.join(known)}, got {wanted!r}"
        )
    return sorted(set().union(*found), key=known.index)


def _under(part: object, known: Sequence[str]) -> list[str]:
    return [name for name in known if f"{name}.".startswith(f"{part}.") or _fits(name, part)]


def _fits(name: str, pattern: object) -> bool:
    """A star stands for one part of a dotted name, or for a piece of one."""
    return name.count(".") == str(pattern).count(".") and fnmatchcase(name, str(pattern))


def choose_layers(
    model: nn.Module, wanted: Sequence[str] | None, argument: str
) -> dict[str, nn.Module]:
    """The layers that shift their input, each under its block's name, or its own if `wanted` is."""
    modules, branches = dict(model.named_modules()), residual_branches(model)
    if wanted is None or wanted == "alternate":
        _require_known(model, branches, argument)
    if wanted is None:
        names = list(branches)
    elif isinstance(wanted, list | tuple) and wanted:
        layers = [name for name, module in modules.items() if layout_of(module)]
        chosen: set[str] = set()
        for part in wanted:
            found = _under(part, [*branches]) or [name for name in layers if _fits(name, part)]
            if not found:
                known = f", nor any stage or block out of {', '.join(branches)}" if branches else ""
                raise ArgumentError(
                    f"{argument} has {part!r}, which is no convolution, linear layer or "
                    f"normalisation{known}. {_candidates(model)}"
                )
            chosen.update(found)
        names = [name for name in modules if name in chosen]
    else:
        names = select_blocks(argument, wanted, list(branches))

    def layer(name: str) -> nn.Module:
        part = modules[name].get_submodule(branches.get(name, ""))
        # Its children share the channels among them, so none of them sees the whole input.
        first = None if isinstance(part, nn.ModuleDict) else first_layer(part)
        if first is None:
            raise ArgumentError(
                f"cannot shift {name}: it starts with a {type(part).__name__}. "
                f"Name other blocks or layers in {argument}."
            )
        return part.get_submodule(first)

    return {name: layer(name) for name in names}


def first_layer(module: nn.Module) -> str | None:
    return next((name for name, part in module.named_modules() if layout_of(part)), None)


def _require_known(model: nn.Module, branches: dict[str, str], argument: str) -> None:
    unknown = [
        f"{name} is a {type(block).__name__}, which is an unknown block"
        for name, block in model.named_modules()
        if has_skip(block) and name not in branches
    ]
    if unknown or not branches:
        *others, last = (family.name for family in families())
        reason = f"it has no residual blocks of a {', '.join(others)} or {last}"
        raise ArgumentError(
            f"cannot shift a {type(model).__name__}: {[*unknown, reason][0]}. "
            f"Name the layers that start its residual branches in {argument}. {_candidates(model)}"
        )


def _candidates(model: nn.Module) -> str:
    """The first layer of each numbered block, with stars for the numbers; or else any layer."""
    firsts = {
        name: first
        for name, block in model.named_modules()
        if name[-1:].isdigit() and (first := first_layer(block))
    }
    names = [f"{name}.{first}" for name, first in firsts.items()]
    patterns = [re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names]
    patterns.sort(key=patterns.count, reverse=True)  # a stage is rarer than its blocks
    layers = [name for name, module in model.named_modules() if layout_of(module)]
    shown = [*dict.fromkeys(patterns or layers)][:_MAX_CANDIDATES]
    return f"Candidates: {', '.join(shown) or 'none'}"


def shift_layers(
    layers: dict[str, Any], num_segments: int, shift_ratio: float, direction: Direction, gate: bool
) -> None:
    for name, layer in layers.items():
        if hasattr(layer, "shift"):
            raise ArgumentError(f"cannot shift {name}: it has an attribute `shift` of its own")
    check_settings(num_segments, 0.25 if shift_ratio == 0 else shift_ratio, direction)
    if shift_ratio == 0:
        return
    for layer in dict.fromkeys(layers.values()):  # it may be named beside its block
        layout = layout_of(layer)
        assert layout
        channel_dim = None if isinstance(layer, nn.Conv2d) else layout.channel_dim
        shift = TemporalShift(num_segments, shift_ratio, direction, channel_dim=channel_dim)
        like = next(layer.parameters(), torch.empty(0))
        layer.shift = GatedShift(shift, layout, like) if gate else shift
        layer.__class__ = _shifted_class(layer.__class__)


def add_shift(
    model: Model,
    num_segments: int,
    shift_ratio: float = 0.125,
    direction: Direction = "past_first",
    *,
    blocks: Sequence[str] | None = None,
    gate: bool = False,
) -> Model:
    """Turns an image model into a TSM, in place.

    Each residual branch gets a `TemporalShift` at its start; skip connections and state-dict keys
    stay as they are. The model then takes `[N * num_segments, C, H, W]`, clip after clip. It finds
    the blocks of torchvision's and timm's ResNet, RegNet, MobileNet, EfficientNet, ConvNeXt and
    ViT. A `shift_ratio` of 0 leaves the model as it is.

    Args:
        blocks: Stages and blocks to shift, such as `["layer3", "layer4.0"]`, or `"alternate"` for
            every other block of each stage. By default, all of them. In any model, it may name
            layers whose input is to be shifted, such as `["layers.*.blocks.*.norm1"]`.
        gate: Give each shift a learnt weight a channel that starts at zero, so that the model at
            first computes what it did before.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if any(isinstance(module, TemporalShift) for module in model.modules()):
        raise ArgumentError("model already has temporal shifts: call add_shift only once")
    require_choice("gate", gate, bool)
    shift_layers(choose_layers(model, blocks, "blocks"), num_segments, shift_ratio, direction, gate)
    return model
