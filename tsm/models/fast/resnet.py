"""Reads a timm ResNet as the parts that the fused and the folded paths compute.

A module is recognised only if it is of exactly the known type, and nothing is attached to it.
Whatever is not recognised gets called, so nobody's own code is ever bypassed.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tsm.models.causal import CachedShift
from tsm.models.shift import ShiftedConv2d
from tsm.models.stock import has_global_hooks, is_bare, is_library_code, is_library_method
from tsm.ops._gemm_launch import STEP
from tsm.ops._temporal_shift import STEPS, Groups, TemporalShift, group_ends
from tsm.ops.resnet._batch_norm import CHANNEL_UNIT

_SHIFTS = TemporalShift, CachedShift


class Layer(NamedTuple):
    conv: nn.Conv2d
    norm: nn.BatchNorm2d


class Block(NamedTuple):
    shift: TemporalShift | CachedShift | None
    layers: list[Layer]
    downsample: Layer | None
    pool: nn.Module | None
    """ResNet-D has one before the downsampling convolution."""

    @property
    def all_layers(self) -> list[Layer]:
        return [*self.layers, self.downsample] if self.downsample else self.layers

    @property
    def has_pointwise_ends(self) -> bool:
        """Whether it is a bottleneck whose 1x1 convolutions can be our GEMM."""
        if len(self.layers) != 3 or (
            self.downsample and not _is_pointwise(self.downsample.conv, 2)
        ):
            return False
        return _is_pointwise(self.layers[0].conv) and _is_pointwise(self.layers[2].conv)

    def gathered_shift(self, frames: int, channels: int) -> Groups | None:
        """As `groups`, but to have no shift is one that a GEMM can gather too."""
        return self.groups(frames, channels) if self.shift else Groups()

    def groups(self, frames: int, channels: int) -> Groups | None:
        """The shift of such a tensor, if it moves whole packs."""
        shift = self.shift
        if not isinstance(shift, TemporalShift) or frames % shift.num_segments:
            return None
        return _groups(channels, shift.num_segments, shift.shift_ratio, shift.direction)


class Stem(NamedTuple):
    conv: Any
    norm: nn.BatchNorm2d
    is_standard: bool
    """Whether `conv` is the usual 7x7 convolution of three colours."""


class Parts(NamedTuple):
    stem: Stem | None
    stem_modules: list[nn.Module]
    stages: list[list[Block | nn.Module]]

    @property
    def blocks(self) -> Iterator[Block | nn.Module]:
        return (block for stage in self.stages for block in stage)

    @property
    def is_standard(self) -> bool:
        """Whether the stem is the usual one and every block was recognised."""
        has_usual_stem = self.stem is not None and self.stem.is_standard
        return has_usual_stem and all(isinstance(block, Block) for block in self.blocks)

    @property
    def layers_by_stage(self) -> list[list[Layer]]:
        """Those of the parts that were recognised: the stem's, and then each stage's."""
        stages = (
            [layer for block in stage if isinstance(block, Block) for layer in block.all_layers]
            for stage in filter(None, self.stages)
        )
        return [[Layer(self.stem.conv, self.stem.norm)] if self.stem else [], *stages]

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.layers_by_stage for layer in stage]


def read_resnet(backbone: Any) -> Parts | None:
    from timm.models.resnet import ResNet

    if not _is(backbone, ResNet) or backbone.grad_checkpointing or has_global_hooks():
        return None
    if "forward_features" in vars(backbone) or not is_library_code(ResNet.forward_features):
        return None
    children = backbone._modules
    stem = [children.get(name) for name in ("conv1", "bn1", "act1", "maxpool")]
    stages = [children.get(f"layer{number}") for number in range(1, 5)]
    if None in stem or None in stages:
        return None
    return Parts(
        _read_stem(*stem),
        stem,
        [
            [_read_block(block) or block for block in stage]
            if _is(stage, nn.Sequential)
            else [stage]
            for stage in stages
        ],
    )


def only_averages(backbone: Any) -> bool:
    """Whether a ResNet's `forward_head` is the mean of the pixels, when nothing is learnt."""
    from timm.layers import SelectAdaptivePool2d

    head = backbone.global_pool
    return (
        is_library_method(backbone.forward_head)
        and _is(backbone.fc, nn.Identity)
        and _is(head, SelectAdaptivePool2d)
        and _is(head.pool, nn.AdaptiveAvgPool2d)
        and _is(head.flatten, nn.Flatten)
        and head.pool.output_size == 1
    )


def _is(module: Any, *kinds: type) -> bool:
    return type(module) in kinds and is_bare(module)


@functools.lru_cache(maxsize=1024)
def _groups(channels: int, num_segments: int, shift_ratio: float, direction: str) -> Groups | None:
    ends = group_ends(channels, shift_ratio)
    if not ends[0] or any(end % CHANNEL_UNIT for end in ends):
        return None
    return Groups(num_segments, ends, STEPS[direction])


def _read_stem(conv: Any, norm: Any, act: nn.Module, pool: Any) -> Stem | None:
    is_usual_pool = (
        _is(pool, nn.MaxPool2d)
        and (pool.kernel_size, pool.stride, pool.padding, pool.dilation) == (3, 2, 1, 1)
        and not (pool.ceil_mode or pool.return_indices)
    )
    if not (_is_norm(norm) and _is(act, nn.ReLU) and is_usual_pool):
        return None
    is_standard = (
        _is_conv(conv)
        and conv.weight.shape[1:] == (3, 7, 7)
        and (conv.stride, conv.padding, conv.dilation, conv.groups) == ((2, 2), (3, 3), (1, 1), 1)
    )
    return Stem(conv, norm, is_standard)


@functools.cache
def _depths() -> dict[type, int]:
    from timm.models.resnet import BasicBlock, Bottleneck

    return {BasicBlock: 2, Bottleneck: 3}


def _read_block(block: Any) -> Block | None:
    depth, children = _depths().get(type(block)), block._modules
    if depth is None or not is_bare(block) or block.se is not None or block.drop_path is not None:
        return None
    if not (_is(children.get("aa"), nn.Identity) and _is(children.get("drop_block"), nn.Identity)):
        return None
    layers, shift = [], None
    for number in range(1, depth + 1):
        conv, norm, kind = children.get(f"conv{number}"), children.get(f"bn{number}"), nn.Conv2d
        if number == 1 and type(conv) is ShiftedConv2d and _is(conv.shift, *_SHIFTS):
            shift, kind = conv.shift, ShiftedConv2d
        if not (
            _is_conv(conv, kind) and _is_norm(norm) and _is(children.get(f"act{number}"), nn.ReLU)
        ):
            return None
        layers.append(Layer(conv, norm))

    if (downsample := block.downsample) is None:
        return Block(shift, layers, None, None)
    if not _is(downsample, nn.Sequential) or len(downsample) not in (2, 3):
        return None
    *pools, conv, norm = downsample
    pool = next((pool for pool in pools if not _is(pool, nn.Identity)), None)
    if not (_is_conv(conv) and _is_norm(norm) and (pool is None or _is(pool, nn.AvgPool2d))):
        return None
    return Block(shift, layers, Layer(conv, norm), pool)


def _is_conv(conv: Any, kind: type = nn.Conv2d) -> bool:
    return (
        _is(conv, kind)
        and conv.padding_mode == "zeros"
        and type(conv.padding) is type(conv.stride) is type(conv.dilation) is tuple
        and conv._parameters.get("bias") is None
        and _is_float32(conv._parameters.get("weight"))
    )


def _is_pointwise(conv: nn.Conv2d, largest_stride: int = 1) -> bool:
    outputs, inputs, *taps = conv.weight.shape
    return (
        (taps, conv.padding, conv.groups) == ([1, 1], (0, 0), 1)
        and conv.stride[0] == conv.stride[1] <= largest_stride
        and outputs % STEP == inputs % STEP == 0
    )


def _is_norm(norm: Any) -> bool:
    if not _is(norm, nn.BatchNorm2d) or not norm.track_running_stats:
        return False
    parameters, buffers = norm._parameters, norm._buffers
    tensors = (
        parameters.get("weight"),
        parameters.get("bias"),
        buffers.get("running_mean"),
        buffers.get("running_var"),
    )
    if getattr(buffers.get("num_batches_tracked"), "dtype", None) != torch.int64:
        return False
    channels = norm.num_features
    return channels % CHANNEL_UNIT == 0 and all(
        _is_float32(tensor) and tensor.is_contiguous() and tensor.numel() == channels
        for tensor in tensors
    )


def _is_float32(tensor: Any) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and tensor.dtype == torch.float32
