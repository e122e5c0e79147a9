"""A ResNet's blocks for inference in half precision, with no shifted or downsampled tensor.

Our GEMM takes each convolution that has something to gather, and every 1x1 one. cuDNN is quicker
at the others, except for the narrowest and in the smallest batches.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tsm.models.fast.folded_conv import FoldedConv, fold_block
from tsm.models.fast.resnet import Block
from tsm.ops import _gemm_3x3
from tsm.ops._gemm import empty_nhwc, gemm, has_tensor_cores
from tsm.ops._gemm_launch import MAX_TAPS, STEP, Window, card_of
from tsm.ops._runtime import packed_nhwc
from tsm.ops._temporal_shift import Groups
from tsm.ops.resnet._gemm_chain import GemmChain

_FEW_PRODUCTS = 10**9
_SHORT_SUM = 9 * 128  # a card without clusters leaves longer ones to cuDNN


def suits_gemm(block: Block | nn.Module, dtype: torch.dtype) -> bool:
    if not isinstance(block, Block):
        return False
    first, last = block.layers[0].conv, block.layers[-1].conv
    side = [block.downsample.conv] if block.downsample else []
    return (
        has_tensor_cores(first.weight.device, dtype)
        and all(
            conv.groups == 1
            and conv.weight.shape[1] % STEP == 0
            and max(conv.weight.shape[2:]) <= MAX_TAPS
            for conv in (first, last, *side)
        )
        and all(Window.of(conv)._replace(stride=(1, 1)) == Window() for conv in side)
    )


class Opened(NamedTuple):
    """A block after its first convolution."""

    branch: Tensor
    skip: Tensor
    """The pixels of the input that the skip connection takes."""


class GemmConv:
    def __init__(self, conv: FoldedConv, side: FoldedConv | None, dtype: torch.dtype) -> None:
        weights = [each.weight.movedim(1, 3).flatten(1) for each in (conv, side) if each]
        self.weight = (torch.cat(weights, 1) if side else weights[0]).to(dtype).contiguous()
        self.bias = conv.bias
        self.window = Window.of(conv)

    def __call__(self, x: Tensor, shift: Groups | None = None, **added: Any) -> Tensor:
        out = empty_nhwc(x, len(self.weight), self.window.fits(x.shape[2:]))
        added |= {"bias": self.bias, "relu": True, "has_fixed_weights": True}
        return gemm(x, self.weight, out, window=self.window, shift=shift or Groups(), **added)


class QuickerConv:
    """cuDNN's, or ours if it is narrow, or so small that the time goes into starting a kernel."""

    def __init__(self, conv: FoldedConv, dtype: torch.dtype) -> None:
        self.theirs, self.ours = conv.to(dtype), None
        if (
            conv.groups == 1
            and max(conv.weight.shape[2:]) <= MAX_TAPS
            and (conv.weight[0].numel() <= _SHORT_SUM or card_of(conv.weight.device).has_clusters)
        ):
            self.ours = GemmConv(replace(conv, weight=self.theirs.weight), None, dtype)

    def __call__(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if self.ours:
            pixels = len(x) * math.prod(self.ours.window.fits(x.shape[2:]))
            is_small = pixels * self.ours.weight.numel() <= _FEW_PRODUCTS
            if is_small or _gemm_3x3.suits(x, len(self.ours.weight), self.ours.window):
                return self.ours(x, skip=skip)
        return self.theirs.relu(x, skip)


class GemmBlock:
    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        (first, *inner, last), side = fold_block(block)
        self.block, self.inner = block, [QuickerConv(conv, dtype) for conv in inner]
        self.first, self.stride = GemmConv(first, None, dtype), side.stride if side else (1, 1)
        is_ours = side or Window.of(last) == Window()
        self.last = GemmConv(last, side, dtype) if is_ours else QuickerConv(last, dtype)

    def open(self, x: Tensor) -> Opened:
        block, (down, across) = self.block, self.stride
        if shift := block.gathered_shift(*x.shape[:2]):
            branch = self.first(x, shift)
        else:
            assert block.shift
            branch = self.first(packed_nhwc(block.shift(x)))
        skip = packed_nhwc(block.pool(x)) if block.pool else x
        return Opened(branch, skip if self.stride == (1, 1) else skip[..., ::down, ::across])

    def middle(self, x: Tensor) -> Tensor:
        for conv in self.inner:
            x = conv(x)
        return x

    def close(self, x: Tensor, skip: Tensor) -> Tensor:
        if isinstance(self.last, GemmConv) and self.block.downsample:
            return self.last(x, side=skip)
        return self.last(x, skip=skip)


class Joint:
    """Closes a block and opens the next, if it pays in one kernel that spares a wide read."""

    def __init__(self, block: GemmBlock, follower: GemmBlock) -> None:
        self.block, self.follower, self.chain = block, follower, None
        last, first = block.last, follower.first
        if (
            isinstance(last, GemmConv)
            and last.window == first.window == Window()
            and not follower.block.pool
            and follower.stride in ((1, 1), (2, 2))
            and GemmChain.fits(last.weight, first.weight)
        ):
            self.chain = GemmChain((last.weight, last.bias), (first.weight, first.bias))

    def __call__(self, x: Tensor, skip: Tensor) -> Opened:
        follower = self.follower
        if self.chain:
            shift = follower.block.gathered_shift(len(x), follower.first.weight.shape[1])
            if shift and self.chain.pays(x, shift):
                return Opened(*self.chain(x, skip, shift, halved=follower.stride == (2, 2)))
        return follower.open(self.block.close(x, skip))


class GemmBlocks:
    """Blocks in a row. They take a packed NHWC tensor."""

    def __init__(self, blocks: Iterable[Block], dtype: torch.dtype) -> None:
        own = [GemmBlock(block, dtype) for block in blocks]
        self.first, self.joints, self.last = own[0], [*starmap(Joint, pairwise(own))], own[-1]

    def __call__(self, x: Tensor) -> Tensor:
        x, skip = self.first.open(x)
        for joint in self.joints:
            x, skip = joint(joint.block.middle(x), skip)
        return self.last.close(self.last.middle(x), skip)
