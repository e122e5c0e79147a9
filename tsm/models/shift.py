"""Puts temporal shifts into an image model."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar, cast

from torch import Tensor, nn

from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.ops._temporal_shift import Direction, TemporalShift

Model = TypeVar("Model", bound=nn.Module)


def _first_convs() -> dict[type, str]:
    """The convolution with which each known block's residual branch starts."""
    from timm.models import _efficientnet_blocks as timm_mobilenet
    from timm.models import resnet as timm_resnet
    from torchvision.models import mobilenetv2, mobilenetv3, resnet

    return {
        resnet.BasicBlock: "conv1",
        resnet.Bottleneck: "conv1",
        mobilenetv2.InvertedResidual: "conv.0.0",
        mobilenetv3.InvertedResidual: "block.0.0",
        timm_resnet.BasicBlock: "conv1",
        timm_resnet.Bottleneck: "conv1",
        timm_mobilenet.InvertedResidual: "conv_pw",
        timm_mobilenet.DepthwiseSeparableConv: "conv_dw",
    }


class ShiftedConv2d(nn.Conv2d):
    """A convolution that shifts its input first.

    A wrapper would rename the weights, and torch.compile can overlook a hook.
    """

    shift: TemporalShift

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.shift(x))


def residual_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By name, each block that has a skip connection, and the first convolution of its branch."""
    convs, known = {}, _first_convs()
    for name, block in model.named_modules():
        has_skip = getattr(block, "has_skip", getattr(block, "use_res_connect", None))
        path = next((path for kind, path in known.items() if isinstance(block, kind)), None)
        if path is not None and has_skip is not False:
            convs[name] = block.get_submodule(path)
        elif has_skip:
            raise ArgumentError(f"cannot shift {name}: {type(block).__name__} is an unknown block")
    if not convs:
        raise ArgumentError(
            f"cannot shift a {type(model).__name__}: it has no residual blocks of a torchvision or "
            "timm ResNet, ResNeXt or MobileNetV2/V3. Place tsm.TemporalShift in it yourself."
        )
    return convs


def select_blocks(argument: str, wanted: object, known: list[str]) -> list[str]:
    """The `known` blocks that `wanted` names, singly or by their stage, in the model's order."""
    if wanted == "alternate":
        stages = groupby(known, key=lambda name: name.rpartition(".")[0])
        return [name for _, stage in stages for name in list(stage)[::2]]

    def under(part: object) -> set[str]:
        return {name for name in known if f"{name}.".startswith(f"{part}.")}

    if not (isinstance(wanted, list | tuple) and wanted and all(map(under, wanted))):
        raise ArgumentError(
            f"{argument} must be 'alternate', or a list of stages or blocks out of "
            f"{', '.join(known)}, got {wanted!r}"
        )
    return sorted(set().union(*map(under, wanted)), key=known.index)


def add_shift(
    model: Model,
    num_segments: int,
    shift_ratio: float = 0.125,
    direction: Direction = "past_first",
    *,
    blocks: Sequence[str] | None = None,
) -> Model:
    """Turns a torchvision or timm ResNet, ResNeXt or MobileNetV2/V3 into a TSM, in place.

    Each residual branch gets a `TemporalShift` at its start; skip connections and state-dict keys
    stay as they are. The model then takes `[N * num_segments, C, H, W]`, clip after clip.

    Args:
        blocks: Stages and blocks to shift, such as `["layer3", "layer4.0"]`, or `"alternate"` for
            every other block of each stage. By default, all of them.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if any(isinstance(module, TemporalShift) for module in model.modules()):
        raise ArgumentError("model already has temporal shifts: call add_shift only once")
    convs = residual_blocks(model)
    if blocks is not None:
        convs = {name: convs[name] for name in select_blocks("blocks", blocks, list(convs))}
    for name, conv in convs.items():
        if type(conv) is not nn.Conv2d:
            raise ArgumentError(
                f"cannot shift {name}: it starts with a {type(conv).__name__}, not an nn.Conv2d"
            )

    for conv in convs.values():
        conv.shift = TemporalShift(num_segments, shift_ratio, direction)
        conv.__class__ = cast(type[nn.Module], ShiftedConv2d)
    return model
