"""The causal step at its fastest: on a copy of the weights, with BatchNorm folded into them."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from tsm.models.causal import CachedShift, CausalStep
from tsm.models.fast.folded import FoldedBlock, FoldedResNet
from tsm.models.fast.resnet import Block, Parts, read_resnet
from tsm.models.network import TSM
from tsm.ops import _dispatch


class FoldedStep:
    """As `CausalStep`, computing in `dtype` up to the classifier."""

    @torch.no_grad()
    def __init__(self, model: TSM, dtype: torch.dtype) -> None:
        step = copy.deepcopy(CausalStep(model))
        self.shifts, self._classifier, self._dtype = step.shifts, step.classifier, dtype
        self._head = step.backbone.forward_head
        self._body: Callable[[Tensor], Tensor]
        parts = read_resnet(model.backbone)
        if parts and parts.is_standard and _dispatch.has_kernels(model.classifier.weight):
            self._body = FoldedResNet(_with_caches(parts, step.shifts, dtype), dtype)
        else:
            _fold_norms(step.backbone)
            self._body = step.backbone.to(dtype, memory_format=torch.channels_last).forward_features

    def __call__(self, frame: Tensor) -> Tensor:
        maps = self._body(frame.to(self._dtype, memory_format=torch.channels_last))
        return self._classifier(self._head(maps).float())


class _CachedBlock(FoldedBlock):
    """Keeps the shift from its base class, which would look for the frame before in `x`."""

    def __init__(self, block: Block, shift: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(block._replace(shift=None), dtype)
        self._shift = shift

    def branch(self, x: Tensor) -> Tensor:
        return super().branch(self._shift(x))


def _with_caches(parts: Parts, shifts: list[CachedShift], dtype: torch.dtype) -> Parts:
    remaining = iter(shifts)
    blocks: Any = parts.blocks
    stage: Any = [_CachedBlock(b, next(remaining), dtype) if b.shift else b for b in blocks]
    return parts._replace(stages=[stage])


def _fold_norms(backbone: nn.Module) -> None:
    """timm registers a block's layers in the order in which they run."""
    layers = [item for item in backbone.named_modules() if not isinstance(item[1], CachedShift)]
    norm: Any
    for (_, conv), (name, norm) in pairwise(layers):
        if isinstance(conv, nn.Conv2d) and type(norm) in (nn.BatchNorm2d, BatchNormAct2d):
            statistics = norm.running_mean, norm.running_var, norm.eps
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, *statistics, norm.weight, norm.bias
            )
            backbone.set_submodule(name, getattr(norm, "act", nn.Identity()))
