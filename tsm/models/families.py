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
    scales: tuple[str, ...] = ()
    """How the names end of weights that timm starts near zero, and that silence a branch."""
    has_tokens: bool = False
    """Whether its feature map is tokens `[N, L, D]` out of `blocks`, and not `[N, C, H, W]`."""
    unfoldable: tuple[type, ...] = ()
    """The layers that keep a network off the folded and replayed path of inference."""


@functools.cache
def families() -> tuple[Family, ...]:
    # These are slow to import, and an ONNX file runs without them.
    from timm.layers import MixedConv2d
    from timm.models import _efficientnet_blocks as mobile
    from timm.models import convnext, eva, regnet, resnet, vision_transformer
    from torchvision import models as vision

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
            # timm would zero each residual branch, and the shift with it.
            options={"zero_init_last": False},
        ),
        Family(
            name="RegNet",
            branches={
                regnet.Bottleneck: "conv1",
                regnet.PreBottleneck: "conv1",
                vision.regnet.ResBottleneckBlock: "f",
            },
            modules=("regnet",),
            scales=("conv3.bn.weight",),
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
            scales=("layer_scale.gamma",),
            unfoldable=(mobile.MobileAttention,),  # it adds between a convolution and its norm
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
            unfoldable=(MixedConv2d,),  # several convolutions share one norm
        ),
        Family(
            name="ConvNeXt",
            branches={convnext.ConvNeXtBlock: "conv_dw", vision.convnext.CNBlock: "block"},
            modules=("convnext",),
            scales=(".gamma",),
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
            scales=(".gamma", ".gamma_1", "norm1.weight"),
            has_tokens=True,
            unfoldable=(eva.EvaBlock,),  # its rotary embeddings are made during each pass
        ),
    )


def family_of(name: str) -> Family | None:
    """Of a timm name."""
    from timm.models import is_model_in_modules

    return next((each for each in families() if is_model_in_modules(name, each.modules)), None)


def is_foldable(name: str, backbone: nn.Module) -> bool:
    """Whether a BatchNorm that is listed after a convolution is known to run straight after it."""
    family = family_of(name)
    return bool(family and not any(isinstance(m, family.unfoldable) for m in backbone.modules()))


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
