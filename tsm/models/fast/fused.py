"""The training path of a ResNet on CUDA: convolutions with fused ops between them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from tsm.models.fast.replay import computing_dtype, release_graphs, run_or_replay
from tsm.models.fast.resnet import Block, Layer, Parts, only_averages, read_resnet
from tsm.ops import _dispatch
from tsm.ops._capture import SideWork
from tsm.ops._gemm import Totals, has_tensor_cores
from tsm.ops._runtime import WHOLE_PACKS, packed_nhwc
from tsm.ops._temporal_shift import Groups
from tsm.ops.resnet import _stem
from tsm.ops.resnet._batch_norm import Forked, Skip, batch_norm_relu
from tsm.ops.resnet._batch_norm_launch import Fork, Scratch
from tsm.ops.resnet._bottleneck import enter, leave
from tsm.ops.resnet._convolution import cast_weights, convolve
from tsm.ops.resnet._pooled_stem import suits_bands
from tsm.ops.resnet._trained_stem import trained_stem

Follower = Block | nn.Module | None


def frame_features(backbone: Any, frames: Tensor, fused: bool) -> Tensor:
    """What `backbone(frames)` returns."""
    if fused and _suits_kernels(frames) and (parts := read_resnet(backbone)):
        out = run_or_replay(partial(_Pass, parts), frames, backbone, parts)
        is_mean = parts.is_standard and only_averages(backbone) and not backbone.drop_rate
        return _MeanOfPixels.apply(out) if is_mean else backbone.forward_head(out)
    if not torch.compiler.is_compiling():
        release_graphs(backbone)
    if frames.is_cuda:
        frames = frames.contiguous(memory_format=torch.channels_last)
    return backbone(frames)


def describe_path(backbone: nn.Module, device: torch.device | str, fused: bool) -> str:
    if not _dispatch.has_kernels(torch.empty(0, device=device)):
        return "plain path, layers run as PyTorch references"
    parts = read_resnet(backbone) if fused else None
    blocks = [isinstance(block, Block) for block in parts.blocks] if parts else []
    path = f"{sum(blocks)} of {len(blocks)} blocks fused" if any(blocks) else "plain path"
    return f"{path}, layers run as CUDA kernels"


def _suits_kernels(frames: Tensor) -> bool:
    """Compilers, tracers and tensor subclasses get the plain path."""
    return (
        not torch.compiler.is_compiling()
        and type(frames) is Tensor
        and _dispatch.uses_kernels(frames)
        and frames.dtype in WHOLE_PACKS
        and frames.numel() > 0
        and (frames.dtype == torch.float32 or torch.is_autocast_enabled(frames.device.type))
    )


class _MeanOfPixels(torch.autograd.Function):
    """torch would write its gradient out in NCHW, which then has to be transposed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.mean((2, 3))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return (grad / ctx.shape[2:].numel())[..., None, None].expand(ctx.shape)


class _Pass:
    """One forward pass. Each fused op writes its result in the form that the next block takes."""

    def __init__(self, parts: Parts, frames: Tensor, side: SideWork) -> None:
        self.parts, self.frames, self.side = parts, frames, side
        self.scratch, self.dtype = Scratch(frames.device), computing_dtype(frames)
        blocks = [block for block in parts.blocks if isinstance(block, Block)]
        layers = (block.layers[1:2] if self.folds(block) else block.all_layers for block in blocks)
        self.weights = cast_weights([conv for own in layers for conv, _ in own], self.dtype)

    def __iter__(self) -> Iterator[list[Tensor]]:
        """What the stem hands on, and then each stage."""
        followers = iter([*self.parts.blocks, None])
        yield _tensors(state := self.stem(next(followers)))
        for stage in filter(None, self.parts.stages):
            for block, follower in zip(stage, followers, strict=False):
                if not isinstance(block, Block):
                    state = _unforked(block(state.branch))
                elif self.folds(block):
                    state = self.folded_block(block, state, follower)
                else:
                    state = self.block(block, state, follower)
            yield _tensors(state)

    def folds(self, block: Follower) -> TypeGuard[Block]:
        """Whether its wide BatchNorms go into the weights before them."""
        return (
            isinstance(block, Block)
            and block.has_pointwise_ends
            and not block.pool
            and all(norm.training for _, norm in block.all_layers[2:])
            and has_tensor_cores(self.frames.device, self.dtype)
        )

    def convolve(
        self, conv: nn.Conv2d, x: Tensor, is_strided: bool = False
    ) -> tuple[Tensor, Totals | None]:
        return convolve(conv, x, self.weights[conv], self.side, is_strided)

    def inner_layer(self, layer: Layer, x: Tensor) -> Tensor:
        x, totals = self.convolve(layer.conv, x)
        return batch_norm_relu(x, layer.norm, self.scratch, totals=totals).branch

    def stem(self, follower: Follower) -> Forked:
        stem, frames = self.parts.stem, self.frames
        if stem is None:
            frames = frames.contiguous(memory_format=torch.channels_last)
            return _unforked(nn.Sequential(*self.parts.stem_modules)(frames))
        fork = self.fork((len(frames), stem.norm.num_features), follower)
        if not stem.is_standard:
            x = stem.conv(frames.contiguous(memory_format=torch.channels_last)).to(self.dtype)
        elif suits_bands(stem.conv.weight, self.dtype) and not frames.requires_grad:
            frames = frames.to(self.dtype)
            return trained_stem(frames, stem.conv.weight, stem.norm, self.scratch, fork)
        else:
            pixels = _stem.pixels_a_cell(frames)
            weight = _stem.cell_weights(stem.conv.weight, pixels)
            x = _stem.from_cells(torch.conv2d(_stem.cells(frames, self.dtype), weight), pixels)
        return batch_norm_relu(x, stem.norm, self.scratch, pool=True, fork=fork)

    def block(self, block: Block, state: Forked, follower: Follower) -> Forked:
        x, skip, front, fork, _ = state
        if fork is None:
            x = skip = packed_nhwc(x.to(self.dtype))
        if block.shift and not (fork and fork.groups.moving_channels):
            x = block.shift(x)
        *inner, last = block.layers
        for layer in inner:
            x = self.inner_layer(layer, x)
        x, totals = self.convolve(last.conv, x)

        added = Skip(skip, front)
        if block.downsample:
            conv, norm = block.downsample
            is_strided = fork is not None and fork.skip_stride == 2
            skip, _ = self.convolve(conv, block.pool(skip) if block.pool else skip, is_strided)
            added = Skip(skip, module=norm)
        fork = self.fork(x.shape, follower)
        return batch_norm_relu(x, last.norm, self.scratch, added, fork=fork, totals=totals)

    def folded_block(self, block: Block, state: Forked, follower: Follower) -> Forked:
        x, (first, middle, *wide) = packed_nhwc(state.branch.to(self.dtype)), block.all_layers
        stride = block.downsample.conv.stride[0] if block.downsample else 1
        if shift := block.gathered_shift(*x.shape[:2]):
            x, skip, totals = enter(x, first.conv.weight, state.mask, shift, stride, self.side)
        else:
            assert block.shift
            x, skip = packed_nhwc(block.shift(x)), x[..., ::stride, ::stride]
            x, _, totals = enter(x, first.conv.weight, None, Groups(), 1, self.side)
        x = batch_norm_relu(x, first.norm, self.scratch, totals=totals).branch
        x = self.inner_layer(middle, x)
        shape = len(x), wide[0].norm.num_features
        is_taken = self.folds(follower) and follower.gathered_shift(*shape) is not None
        out, mask = leave(x, skip, wide, hands_over_mask=is_taken)
        return Forked(out, out, mask=mask)

    def fork(self, shape: tuple[int, ...], follower: Follower) -> Fork | None:
        if not isinstance(follower, Block) or self.folds(follower):
            return None
        return _fork(shape[0], shape[1], follower)


def _unforked(x: Tensor) -> Forked:
    return Forked(x, x)


def _tensors(state: Forked) -> list[Tensor]:
    return [state.branch] if state.skip is state.branch else [state.branch, state.skip]


def _fork(frames: int, channels: int, follower: Block) -> Fork:
    """How such a result is best handed to the block that follows."""
    groups = follower.groups(frames, channels) or Groups()
    if follower.downsample is None:
        return Fork(groups, groups.moving_channels)
    conv = follower.downsample.conv
    # A strided 1x1 convolution reads a quarter of the pixels, and gives the rest no gradient.
    window = (conv.kernel_size, conv.stride, conv.padding)
    if not follower.pool and window == ((1, 1), (2, 2), (0, 0)):
        return Fork(groups, channels, skip_stride=2)
    return Fork(groups, channels if groups.moving_channels else 0)
