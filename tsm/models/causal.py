"""Runs a causal TSM a frame at a time."""

import copy
from itertools import chain
from typing import TypeGuard

import torch
from torch import Tensor, nn

from tsm.models.fast.resnet import is_bare_throughout
from tsm.models.network import TSM
from tsm.models.shift import ShiftedConv2d
from tsm.ops._temporal_shift import group_ends


def runs_frame_by_frame(model: nn.Module) -> TypeGuard[TSM]:
    """Whether each frame has logits of its own, which depend on no later frame.

    A model with hooks or a user's modules never counts: they may look ahead, or be bypassed.
    """
    if type(model) is not TSM or not is_bare_throughout(model):
        return False
    network = model.architecture
    looks_ahead = network["heads"] or network["non_local"] or network["temporal_pool"]
    return network["shift"] == "causal" and not looks_ahead


class CachedShift(nn.Module):
    """The causal shift of one frame: its first channels change places with the cache."""

    def __init__(self, channels: int, shift_ratio: float) -> None:
        super().__init__()
        self.width, _ = group_ends(channels, shift_ratio)
        self.cache: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        moving = x[:, : self.width]
        if self.cache is None:
            self.cache = torch.zeros_like(moving)
        shifted = torch.cat([self.cache, x[:, self.width :]], dim=1)
        self.cache.copy_(moving)  # in place, as a CUDA graph needs
        return shifted


class CausalStep(nn.Module):
    """Turns the next frame `[B, C, H, W]` into its logits. It shares the weights of `model`."""

    def __init__(self, model: TSM) -> None:
        super().__init__()
        shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        self.backbone, self.classifier = copy.deepcopy((model.backbone, model.classifier), shared)
        self.shifts: list[CachedShift] = []
        for conv in list(self.backbone.modules()):
            if isinstance(conv, ShiftedConv2d):
                self.shifts.append(CachedShift(conv.in_channels, conv.shift.shift_ratio))
                conv.add_module("shift", self.shifts[-1])
        self.eval()

    def forward(self, frame: Tensor) -> Tensor:
        return self.classifier(self.backbone(frame))
