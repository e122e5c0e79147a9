"""Layers besides the shift that mix a clip's frames inside a ResNet: `[B * T, C, H, W]` in and out.

Each is one more named child of a stage, so the blocks keep their names and their forward.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.functional import max_pool2d, scaled_dot_product_attention

from tsm.errors import ArgumentError
from tsm.models.families import residual_branches
from tsm.models.shift import select_blocks
from tsm.ops import TemporalShift

Affinity = Literal["embedded_gaussian", "gaussian", "dot_product"]

PAPER_NON_LOCAL = ("layer2.0", "layer2.2", "layer3.0", "layer3.2", "layer3.4")


class NonLocal(nn.Module):
    """Adds what each position gathers from all positions of the clip. It starts as the identity."""

    def __init__(self, channels: int, num_segments: int, affinity: Affinity) -> None:
        super().__init__()
        self.num_segments, self.affinity = num_segments, affinity
        inner, embedded = channels // 2, affinity != "gaussian"
        self.query = nn.Conv2d(channels, inner, 1) if embedded else nn.Identity()
        self.key = nn.Conv2d(channels, inner, 1) if embedded else nn.Identity()
        self.value = nn.Conv2d(channels, inner, 1)
        self.out = nn.Conv2d(inner, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        if min(x.shape[2:]) < 2:
            raise ArgumentError(
                "a non-local block needs feature maps of 2x2 or more: "
                "use larger frames, or name earlier blocks in non_local"
            )
        query = self._positions(self.query(x))
        key = self._positions(max_pool2d(self.key(x), 2))
        value = self._positions(max_pool2d(self.value(x), 2))
        if self.affinity == "dot_product":
            # In this order there is no matrix of all pairs, and no sum too large for float16.
            gathered = query @ ((key.mT / key.shape[2]) @ value)
        else:
            gathered = scaled_dot_product_attention(query, key, value, scale=1.0)
        gathered = gathered.reshape(-1, *x.shape[2:], value.shape[3]).permute(0, 3, 1, 2)
        return x + self.norm(self.out(gathered))

    def _positions(self, x: Tensor) -> Tensor:
        """[B * T, C, H, W] -> [B, 1, T * H * W, C]"""
        _, channels, height, width = x.shape
        return x.permute(0, 2, 3, 1).reshape(-1, 1, self.num_segments * height * width, channels)


class TemporalPool(nn.Module):
    """Keeps every other frame, as the maximum of it and its two neighbours."""

    def __init__(self, num_segments: int) -> None:
        super().__init__()
        self.num_segments = num_segments

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        # Time stands in for the height of an image, which leaves a channels_last tensor in place.
        clips = x.permute(0, 2, 3, 1).reshape(-1, self.num_segments, height * width, channels)
        pooled = max_pool2d(clips.permute(0, 3, 1, 2), (3, 1), stride=(2, 1), padding=(1, 0))
        return pooled.permute(0, 2, 3, 1).reshape(-1, height, width, channels).permute(0, 3, 1, 2)


def add_non_local(
    backbone: nn.Module, blocks: bool | Sequence[str], num_segments: int, affinity: Affinity
) -> list[str]:
    """Puts a `NonLocal` after each of `blocks`, or where the paper does. Returns their names."""
    _require_resnet(backbone, "non_local")
    known = list(residual_branches(backbone))
    wanted = [name for name in PAPER_NON_LOCAL if name in known] if blocks is True else blocks
    names = select_blocks("non_local", wanted, known)
    for name in names:
        stage, index = name.split(".")
        children = list(backbone.get_submodule(stage).named_children())
        position = [child for child, _ in children].index(index)
        block: Any = children[position][1]
        channels = (block.conv3 if hasattr(block, "conv3") else block.conv2).out_channels
        layer = NonLocal(channels, num_segments, affinity)
        children.insert(position + 1, (f"non_local{index}", layer))
        setattr(backbone, stage, nn.Sequential(OrderedDict(children)))
    return names


def add_temporal_pool(backbone: nn.Module, num_segments: int) -> int:
    """Halves the frames before the second stage. Returns how many a clip has from there on."""
    resnet = _require_resnet(backbone, "temporal_pool")
    remaining = (num_segments + 1) // 2
    for stage in resnet.layer2, resnet.layer3, resnet.layer4:
        for module in stage.modules():
            if isinstance(module, TemporalShift | NonLocal):
                module.num_segments = remaining
    children = [("temporal_pool", TemporalPool(num_segments)), *resnet.layer2.named_children()]
    resnet.layer2 = nn.Sequential(OrderedDict(children))
    return remaining


def _require_resnet(backbone: nn.Module, argument: str) -> Any:
    from timm.models.resnet import ResNet

    if not isinstance(backbone, ResNet):
        raise ArgumentError(f"{argument} needs a ResNet or ResNeXt backbone")
    return backbone
