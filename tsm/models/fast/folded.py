"""The inference path on CUDA, on a copy of the weights with BatchNorm folded into them.

A ResNet's convolutions add the bias and the skip and apply the ReLU as they write their results.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from tsm.models.fast.folded_conv import FoldedConv, fold_block
from tsm.models.fast.gemm_blocks import GemmBlocks, suits_gemm
from tsm.models.fast.resnet import Block, Layer, Parts, only_averages, read_resnet
from tsm.models.shift import ShiftedConv2d
from tsm.models.stock import is_stock
from tsm.models.twin import evaluating
from tsm.ops import Im2ColConv2d
from tsm.ops._capture import side_stream
from tsm.ops._gemm_launch import DTYPES
from tsm.ops._runtime import packed_nhwc
from tsm.ops.resnet import _stem
from tsm.ops.resnet._mean_pixels import mean_pixels
from tsm.ops.resnet._pooled_stem import PooledStem, suits_bands
from tsm.ops.resnet._shift_in_place import shift_in_place, undo_shift

# A smaller tensor stays in L2, where a shifted copy is the quickest.
_LARGE_BYTES = 2**24
# Memory serves shorter runs than this, with gaps between them, no quicker than the whole tensor.
_RUN_BYTES = 256

Step = Callable[[Tensor], Tensor]


@torch.inference_mode(False)
@torch.no_grad()
def fold(backbone: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """What `backbone` computes in evaluation mode. Call it under autocast."""
    if parts := read_resnet(backbone):
        is_ours = dtype in DTYPES and parts.is_standard and only_averages(backbone)
        return FoldedResNet(parts, mean_pixels if is_ours else backbone.forward_head, dtype)
    return FoldedModule(backbone, dtype)


class FoldedBlock:
    """Takes a packed NHWC tensor, which it may overwrite."""

    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        convs, downsample = fold_block(block)
        self.block, self.downsample = block, downsample.to(dtype) if downsample else None
        self.first, *self.inner, self.last = (conv.to(dtype) for conv in convs)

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
        shift, groups, large = (
            self.block.shift,
            self.block.groups(*x.shape[:2]),
            x.nbytes >= _LARGE_BYTES,
        )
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


def _fold_blocks(blocks: Iterable[Block | nn.Module], dtype: torch.dtype) -> Iterator[Step]:
    for on_gemm, run in groupby(blocks, partial(suits_gemm, dtype=dtype)):
        if on_gemm:
            yield GemmBlocks(cast(Iterable[Block], run), dtype)
        else:
            for block in run:
                yield (
                    FoldedBlock(block, dtype)
                    if isinstance(block, Block)
                    else FoldedModule(block, dtype)
                )


def _fold_stem(parts: Parts, dtype: torch.dtype) -> Step:
    if not (parts.stem and parts.stem.is_standard):
        return FoldedModule(nn.Sequential(*parts.stem_modules), dtype)
    conv = FoldedConv.of(Layer(parts.stem.conv, parts.stem.norm))
    if suits_bands(conv.weight, dtype):
        return PooledStem(conv.weight, conv.bias, dtype)
    return FoldedStem(conv, dtype)


class FoldedStem:
    def __init__(self, conv: FoldedConv, dtype: torch.dtype) -> None:
        self.dtype = dtype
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
        self.pool, self.dtype = pool, dtype
        self.steps = [_fold_stem(parts, dtype), *_fold_blocks(parts.blocks, dtype)]

    def __call__(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
            if isinstance(step, FoldedModule):  # a copy, as the module may have kept its result
                x = packed_nhwc(x.to(self.dtype, copy=True))
        return self.pool(x)
