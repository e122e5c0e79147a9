"""The inference path on CUDA, on a copy of the weights with BatchNorm folded into them.

A ResNet's convolutions add the bias and the skip and apply the ReLU as they write their results.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from tsm.models.fast.resnet import Block, Layer, Parts, read_resnet
from tsm.models.shift import ShiftedConv2d
from tsm.models.stock import is_stock
from tsm.models.twin import evaluating
from tsm.ops import Im2ColConv2d
from tsm.ops._capture import side_stream
from tsm.ops._runtime import packed_nhwc
from tsm.ops.resnet import _stem
from tsm.ops.resnet._pointwise_conv import CHANNEL_STEP, DTYPES, PointwiseConv
from tsm.ops.resnet._shift_in_place import shift_in_place, undo_shift

# A smaller tensor stays in L2, where a shifted copy is the quickest.
_LARGE_BYTES = 2**24
# Memory serves shorter runs than this, with gaps between them, no quicker than the whole tensor.
_RUN_BYTES = 256
# Wider 1x1 convolutions are bound by arithmetic, at which cuDNN is better.
_NARROW_CHANNELS = 256


@torch.inference_mode(False)
@torch.no_grad()
def fold(backbone: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """What `backbone` computes in evaluation mode. Call it under autocast."""
    if parts := read_resnet(backbone):
        return FoldedResNet(parts, backbone.forward_head, dtype)
    return FoldedModule(backbone, dtype)


@dataclass
class FoldedConv:
    weight: Tensor
    bias: Tensor
    stride: Any = (1, 1)
    padding: Any = (0, 0)
    dilation: Any = (1, 1)
    groups: int = 1
    _began_finite: bool | None = field(default=None, init=False)

    @classmethod
    def of(cls, layer: Layer) -> "FoldedConv":
        conv, norm = layer
        assert norm.running_mean is not None and norm.running_var is not None
        weight, bias = fuse_conv_bn_weights(
            conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        return cls(
            weight.detach(), bias.detach(), conv.stride, conv.padding, conv.dilation, conv.groups
        )

    @property
    def is_pointwise(self) -> bool:
        """Whether `PointwiseConv` can take its weights."""
        outputs, inputs, *window = self.weight.shape
        is_aligned = outputs % CHANNEL_STEP == inputs % CHANNEL_STEP == 0
        is_square = self.stride[0] == self.stride[1]
        return (
            is_aligned and is_square and (window, self.padding, self.groups) == ([1, 1], (0, 0), 1)
        )

    def to(self, dtype: torch.dtype) -> "FoldedConv":
        weight = self.weight.to(dtype, memory_format=torch.channels_last)
        return replace(self, weight=weight, bias=self.bias.to(dtype))

    def unbiased(self, x: Tensor) -> Tensor:
        return torch.conv2d(
            x, self.weight, None, self.stride, self.padding, self.dilation, self.groups
        )

    def relu(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """relu(conv(x) + bias + skip)"""
        if self._began_finite is None:
            # Whether a ReLU keeps NaN is up to cuDNN's kernel, and a 0 would hide an overflow.
            # A check at every call would cost another pass over the activations.
            operands = [x, self.weight, self.bias] + ([] if skip is None else [skip])
            self._began_finite = all(operand.isfinite().all() for operand in operands)
        if not (x.is_cuda and torch.backends.cudnn.enabled and self._began_finite):
            out = self.unbiased(x) + self.bias[:, None, None]
            return packed_nhwc((out if skip is None else out + skip).relu_())
        settings = (self.bias, self.stride, self.padding, self.dilation, self.groups)
        if skip is None:
            return packed_nhwc(torch.cudnn_convolution_relu(x, self.weight, *settings))
        return packed_nhwc(torch.cudnn_convolution_add_relu(x, self.weight, skip, 1, *settings))


class FoldedBlock:
    """Takes a packed NHWC tensor, which it may overwrite."""

    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        self.block, self.downsample = block, None
        first, *inner, last = map(FoldedConv.of, block.layers)
        if block.downsample:
            downsample = FoldedConv.of(block.downsample)
            last = replace(last, bias=last.bias + downsample.bias)
            self.downsample = downsample.to(dtype)
        self.first, *self.inner, self.last = (conv.to(dtype) for conv in (first, *inner, last))

    def __call__(self, x: Tensor) -> Tensor:
        if self.downsample is None:
            return self.last.relu(self.branch(x), x)
        if x.nbytes >= _LARGE_BYTES or not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            skip = self.skip(x)
            return self.last.relu(self.branch(x), skip)
        # Small convolutions leave most of the GPU idle, and a graph can run two at once.
        stream, side = torch.cuda.current_stream(), side_stream(x.device)
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            skip = self.skip(x)
        branch = self.branch(x)
        stream.wait_stream(side)
        return self.last.relu(branch, skip)

    def skip(self, x: Tensor) -> Tensor:
        assert self.downsample
        return self.downsample.unbiased(self.block.pool(x) if self.block.pool else x)

    def branch(self, x: Tensor) -> Tensor:
        """Up to the last convolution. It leaves x as it was, unless the skip is done with it."""
        shift, groups, large = self.block.shift, self.block.groups(x), x.nbytes >= _LARGE_BYTES
        if large and groups and groups.moving_channels * x.itemsize >= _RUN_BYTES:
            edges = shift_in_place(x, groups)
            out = self.first.relu(x)
            if self.downsample is None:
                undo_shift(x, groups, edges)
        else:
            out = self.first.relu(shift(x) if shift else x)
        for conv in self.inner:
            out = conv.relu(out)
        return out


class NarrowBlock:
    """A bottleneck in three passes, with no shifted tensor and no downsampled one in memory."""

    def __init__(self, folded: FoldedBlock) -> None:
        self.block, (self.middle,), last = folded.block, folded.inner, folded.last
        self.first = PointwiseConv(folded.first.weight.flatten(1), folded.first.bias)
        if downsample := folded.downsample:
            both = torch.cat([last.weight, downsample.weight], dim=1).flatten(1)
            self.last = PointwiseConv(both, last.bias, side_stride=downsample.stride[0])
        else:
            self.last = PointwiseConv(last.weight.flatten(1), last.bias)

    @staticmethod
    def suits(folded: FoldedBlock) -> bool:
        first, last, weight = folded.first, folded.last, folded.first.weight
        convs = [first, last, folded.downsample] if folded.downsample else [first, last]
        return (
            len(folded.inner) == 1
            and all(conv.is_pointwise for conv in convs)
            and first.stride == last.stride == (1, 1)
            and len(weight) <= _NARROW_CHANNELS
            and weight.dtype in DTYPES
            and (not weight.is_cuda or torch.cuda.get_device_capability(weight.device) >= (8, 0))
        )

    def __call__(self, x: Tensor) -> Tensor:
        block = self.block
        if groups := block.groups(x):
            out = self.first(x, groups)
        else:
            out = self.first(packed_nhwc(block.shift(x)) if block.shift else x)
        out = self.middle.relu(out)
        if block.downsample is None:
            return self.last(out, skip=x)
        return self.last(out, side=packed_nhwc(block.pool(x)) if block.pool else x)


def _fold_block(block: Block | nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    if not isinstance(block, Block):
        return FoldedModule(block, dtype)
    folded = FoldedBlock(block, dtype)
    return NarrowBlock(folded) if NarrowBlock.suits(folded) else folded


class FoldedStem:
    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        conv, self.dtype = FoldedConv.of(layer), dtype
        self.convs = {
            pixels: FoldedConv(
                _stem.cell_weights(conv.weight, pixels), conv.bias.repeat(pixels)
            ).to(dtype)
            for pixels in (1, 2)
        }

    def __call__(self, frames: Tensor) -> Tensor:
        pixels = _stem.pixels_a_cell(frames)
        x = self.convs[pixels].relu(_stem.cells(frames, self.dtype))
        return _stem.max_pool(_stem.from_cells(x, pixels))


class FoldedModule:
    """Any other part of a network. One with somebody's own code in it is called as it is."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        from timm.layers import BatchNormAct2d, Conv2dSame

        if not is_stock(module):
            self.module = evaluating(module)
            return
        self.module = module = copy.deepcopy(module).eval()
        # timm registers a block's layers in the order in which they run.
        layers: Any = [item for item in module.named_modules() if not item[0].endswith(".shift")]
        convs = nn.Conv2d, ShiftedConv2d, Im2ColConv2d, Conv2dSame
        norms = nn.BatchNorm2d, BatchNormAct2d
        for (_, conv), (name, norm) in pairwise(layers):
            if type(conv) in convs and type(norm) in norms and norm.track_running_stats:
                statistics = norm.running_mean, norm.running_var, norm.eps
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                module.set_submodule(name, getattr(norm, "act", nn.Identity().eval()))
        for _, layer in layers:
            if isinstance(layer, nn.Conv2d):
                layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __call__(self, x: Tensor) -> Tensor:
        return evaluating(self.module)(x.contiguous(memory_format=torch.channels_last))


class FoldedResNet:
    def __init__(self, parts: Parts, pool: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        self.pool, self.dtype, stem = pool, dtype, parts.stem
        self.steps: list[Callable[[Tensor], Tensor]] = [
            FoldedStem(Layer(stem.conv, stem.norm), dtype)
            if stem and stem.is_standard
            else FoldedModule(nn.Sequential(*parts.stem_modules), dtype),
            *(_fold_block(block, dtype) for block in parts.blocks),
        ]

    def __call__(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
            if isinstance(step, FoldedModule):  # a copy, as the module may have kept its result
                x = packed_nhwc(x.to(self.dtype, copy=True))
        return self.pool(x)
