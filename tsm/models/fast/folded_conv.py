"""A convolution for inference, with its BatchNorm in its weights, as cuDNN runs it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from tsm.models.fast.resnet import Block, Layer
from tsm.ops._runtime import packed_nhwc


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


def fold_block(block: Block) -> tuple[list[FoldedConv], FoldedConv | None]:
    """The branch's convolutions, and the downsampling one, whose bias the last of those adds."""
    *convs, last = map(FoldedConv.of, block.layers)
    if not block.downsample:
        return [*convs, last], None
    downsample = FoldedConv.of(block.downsample)
    return [*convs, replace(last, bias=last.bias + downsample.bias)], downsample
