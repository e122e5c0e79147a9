"""TSM in plain PyTorch: as its paper ran it, and under `torch.compile`."""

from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn

import tsm
from benchmarks.op_cases import FRAMES, shift_by_cat, shift_by_slices


class Shifted(nn.Module):
    def __init__(self, conv: nn.Module, shift: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.conv, self.shift = conv, shift

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.shift(x))


class Peer(nn.Module):
    """torchvision's ResNet with the weights of one of our models."""

    def __init__(
        self, like: tsm.TSM, shift: Callable[[Tensor], Tensor], layout: torch.memory_format
    ) -> None:
        super().__init__()
        name, classes = like.architecture["backbone"], like.classifier.out_features
        self.net, self.layout = torchvision.models.get_model(name, num_classes=classes), layout
        self.net.load_state_dict(
            like.backbone.state_dict() | like.classifier.state_dict(prefix="fc.")
        )
        for block in (*self.net.layer1, *self.net.layer2, *self.net.layer3, *self.net.layer4):
            block.conv1 = Shifted(block.conv1, shift)
        self.net.to("cuda", memory_format=layout)
        self.train(like.training)

    def forward(self, clips: Tensor) -> Tensor:
        frames = clips.flatten(0, 1).contiguous(memory_format=self.layout)
        return self.net(frames).unflatten(0, (-1, FRAMES)).mean(dim=1)


def papers_way(like: tsm.TSM) -> nn.Module:
    """To be run eagerly in float32."""
    return Peer(like, shift_by_slices, torch.contiguous_format)


def compiled(like: tsm.TSM, mode: str | None) -> nn.Module:
    """To be run under autocast. For inference the weights are frozen into the graph."""
    torch.compiler.reset()
    torch._inductor.config.freezing = not like.training
    peer = Peer(like, shift_by_cat, torch.channels_last)
    peer.compile(fullgraph=True, dynamic=False, mode=mode)
    return peer
