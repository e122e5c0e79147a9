"""The families of image models whose blocks tsm knows. A new family is one more record here."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

USUAL_SIZE = 224


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    branches: Mapping[type, str]
    """For each kind of residual block, the part whose first layer starts the branch."""
    modules: tuple[str, ...]
    """The modules of `timm.models` that define the family's networks."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `timm.create_model`."""
    has_tokens: bool = False
    """Whether its blocks pass on `[N, L, D]`, and not `[N, C, H, W]`."""


@functools.cache
def families() -> tuple[Family, ...]:
    # These are slow to import, and an ONNX file runs without them.
    from timm.models import _efficientnet_blocks as mobile
    from timm.models import convnext, eva, regnet, resnet, vision_transformer
    from torchvision import models as vision

    # timm would zero each residual branch, and the shift with it: a short run never recovers.
    live_branches = {"zero_init_last": False}
    return (
        Family(
            name="ResNet",
            branches={
                resnet.BasicBlock: "conv1",
                resnet.Bottleneck: "conv1",
                vision.resnet.BasicBlock: "conv1",
                vision.resnet.Bottleneck: "conv1",
            },
            modules=("resnet",),
            options=live_branches,
        ),
        Family(
            name="RegNet",
            branches={
                regnet.Bottleneck: "conv1",
                regnet.PreBottleneck: "conv1",
                vision.regnet.ResBottleneckBlock: "f",
            },
            modules=("regnet",),
            options=live_branches,
        ),
        Family(
            name="MobileNet",
            branches={
                mobile.DepthwiseSeparableConv: "conv_dw",
                mobile.InvertedResidual: "conv_pw",
                mobile.MobileAttention: "norm",
                mobile.UniversalInvertedResidual: "",
                vision.mobilenetv2.InvertedResidual: "conv",
                vision.mobilenetv3.InvertedResidual: "block",
            },
            modules=("mobilenetv3",),
        ),
        Family(
            name="EfficientNet",  # timm builds most of it from the MobileNet's blocks
            branches={
                mobile.ConvBnAct: "conv",
                mobile.EdgeResidual: "conv_exp",
                vision.efficientnet.FusedMBConv: "block",
                vision.efficientnet.MBConv: "block",
            },
            modules=("efficientnet",),
        ),
        Family(
            name="ConvNeXt",
            branches={convnext.ConvNeXtBlock: "conv_dw", vision.convnext.CNBlock: "block"},
            modules=("convnext",),
        ),
        Family(
            name="ViT",
            branches={
                eva.EvaBlock: "norm1",
                vision_transformer.Block: "norm1",
                vision_transformer.ParallelScalingBlock: "in_norm",
                vision_transformer.ParallelThingsBlock: "attns",
                vision_transformer.ResPostBlock: "attn",
                vision.vision_transformer.EncoderBlock: "ln_1",
            },
            modules=("vision_transformer", "deit", "eva"),
            # Frames of another size, as for `eval.size`, get resampled position embeddings.
            options={"dynamic_img_size": True, "dynamic_img_pad": True},
            has_tokens=True,
        ),
    )


def family_of(name: str) -> Family | None:
    """Of a timm name."""
    from timm.models import is_model_in_modules

    return next((each for each in families() if is_model_in_modules(name, each.modules)), None)


def residual_branches(model: nn.Module) -> dict[str, str]:
    """For each known block with a skip connection, by name, the part that starts its branch."""
    found: dict[bool, dict[str, str]] = {False: {}, True: {}}
    for name, block in model.named_modules():
        for family in families() if has_skip(block) is not False else ():
            for kind, part in family.branches.items():
                if isinstance(block, kind):
                    found[family.has_tokens][name] = part
    return found[False] or found[True]  # a hybrid shifts in its convolutional half


def has_skip(block: nn.Module) -> bool | None:
    """None if the block does not say."""
    return getattr(block, "has_skip", getattr(block, "use_res_connect", None))


def usual_size(name: str, own: int) -> int:
    """The side of the frames for the timm model whose configuration says `own`."""
    from timm.models import is_model_in_modules

    # Runs that name no size have always trained these at 224.
    is_classic = is_model_in_modules(
        name, ("resnet", "hrnet", "hardcorenas", "efficientnet", "mobilenetv3")
    ) and not any(newer in name for newer in ("efficientnetv2", "mobilenetv4"))
    # DINOv2 says 518, which is over five times the tokens of the 224 at which it mostly learnt.
    return USUAL_SIZE if is_classic or "dinov2" in name else own
