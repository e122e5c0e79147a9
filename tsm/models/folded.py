"""The inference path of a ResNet on CUDA.

BatchNorm is folded into the weights; cuDNN adds the bias and the skip and applies the ReLU as it
writes each convolution's result.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from tsm.models.resnet import Block, Layer, Parts
from tsm.ops import _stem
from tsm.ops._runtime import packed_nhwc
from tsm.ops._shift_in_place import shift_in_place, undo_shift

# Below this a tensor stays in L2, where one copy is quicker than two launches.
_IN_PLACE_BYTES = 2**24


@dataclass(frozen=True)
class FoldedConv:
    weight: Tensor
    bias: Tensor
    stride: Any = (1, 1)
    padding: Any = (0, 0)
    dilation: Any = (1, 1)
    groups: int = 1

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

    def to(self, dtype: torch.dtype) -> "FoldedConv":
        weight = self.weight.to(dtype, memory_format=torch.channels_last)
        return replace(self, weight=weight, bias=self.bias.to(dtype))

    def unbiased(self, x: Tensor) -> Tensor:
        return torch.conv2d(
            x, self.weight, None, self.stride, self.padding, self.dilation, self.groups
        )

    def relu(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """relu(conv(x) + bias + skip)"""
        if not (x.is_cuda and torch.backends.cudnn.enabled):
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
            last, self.downsample = (
                replace(last, bias=last.bias + downsample.bias),
                downsample.to(dtype),
            )
        self.first, *self.inner, self.last = (conv.to(dtype) for conv in (first, *inner, last))

    def __call__(self, x: Tensor) -> Tensor:
        skip, shift, groups = x, self.block.shift, self.block.groups(x)
        if self.downsample:
            skip = self.downsample.unbiased(self.block.pool(x) if self.block.pool else x)
        if groups and (self.downsample or x.nbytes >= _IN_PLACE_BYTES):
            edges = shift_in_place(x, groups)
            branch = self.first.relu(x)
            if not self.downsample:
                undo_shift(x, groups, edges)
        else:
            branch = self.first.relu(shift(x) if shift else x)
        for conv in self.inner:
            branch = conv.relu(branch)
        return self.last.relu(branch, skip)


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


class FoldedResNet:
    """Frames to the last stage's output, on a copy of the weights.

    Parts that cannot be folded are called as they are: see to evaluation mode and autocast.
    """

    def __init__(self, parts: Parts, dtype: torch.dtype) -> None:
        self.dtype, stem = dtype, parts.stem
        self.steps: list[Any] = [
            FoldedBlock(block, dtype) if isinstance(block, Block) else block
            for block in parts.blocks
        ]
        if stem and stem.is_standard:
            self.steps.insert(0, FoldedStem(Layer(stem.conv, stem.norm), dtype))
        else:
            self.steps.insert(0, nn.Sequential(*parts.stem_modules))

    def __call__(self, x: Tensor) -> Tensor:
        for step in self.steps:
            if isinstance(step, nn.Module):
                # A copy, because the module may have kept its result.
                x = step(x.contiguous(memory_format=torch.channels_last))
                x = packed_nhwc(x.to(self.dtype, copy=True))
            else:
                x = step(x)
        return x
