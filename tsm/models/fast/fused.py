"""The training path of a ResNet on CUDA: convolutions with fused ops between them."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from tsm.models.fast.replay import release_graphs, run_or_replay
from tsm.models.fast.resnet import Block, Parts, read_resnet
from tsm.ops import _dispatch
from tsm.ops._gemm import has_tensor_cores
from tsm.ops._runtime import WHOLE_PACKS, packed_nhwc
from tsm.ops._temporal_shift import Groups
from tsm.ops.resnet import _stem
from tsm.ops.resnet._batch_norm import Forked, Skip, batch_norm_relu
from tsm.ops.resnet._batch_norm_launch import Fork, Scratch
from tsm.ops.resnet._bottleneck import enter, leave

Follower = Block | nn.Module | None


def frame_features(backbone: Any, frames: Tensor, fused: bool) -> Tensor:
    """What `backbone(frames)` returns."""
    if fused and _suits_kernels(frames) and (parts := read_resnet(backbone)):
        out = run_or_replay(lambda frames: _Pass(frames).run(parts), frames, backbone, parts)
        return backbone.forward_head(out)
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


class _Pass:
    """One forward pass. Each fused op writes its result in the form that the next block takes."""

    def __init__(self, frames: Tensor) -> None:
        kind = frames.device.type
        self.frames, self.scratch = frames, Scratch(frames.device)
        self.dtype = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        )

    def run(self, parts: Parts) -> Tensor:
        followers = iter([*parts.blocks, None])
        state = self.stem(parts, next(followers))
        for stage in parts.stages:
            # Stage by stage, so that DDP has gradients to send while the backward pass goes on.
            weights = self.weights([block for block in stage if isinstance(block, Block)])
            for block, follower in zip(stage, followers, strict=False):
                if not isinstance(block, Block):
                    state = _unforked(block(state.branch))
                elif self.folds(block):
                    state = self.folded_block(block, state, next(weights), follower)
                else:
                    state = self.block(block, state, weights, follower)
        return state.branch

    def folds(self, block: Follower) -> TypeGuard[Block]:
        """Whether its wide BatchNorms go into the weights before them."""
        return (
            isinstance(block, Block)
            and block.has_pointwise_ends
            and not block.pool
            and all(norm.training for _, norm in block.all_layers[2:])
            and has_tensor_cores(self.frames.device, self.dtype)
        )

    def weights(self, blocks: list[Block]) -> Iterator[Tensor]:
        """Those of cuDNN's convolutions."""
        layers = (block.layers[1:2] if self.folds(block) else block.all_layers for block in blocks)
        weights = [conv.weight for own in layers for conv, _ in own]
        if weights and self.dtype != torch.float32:
            weights = _Cast.apply(self.dtype, *weights)
        return iter(weights)

    def stem(self, parts: Parts, follower: Follower) -> Forked:
        stem, frames = parts.stem, self.frames
        if stem is None:
            frames = frames.contiguous(memory_format=torch.channels_last)
            return _unforked(nn.Sequential(*parts.stem_modules)(frames))
        if stem.is_standard:
            pixels = _stem.pixels_a_cell(frames)
            weight = _stem.cell_weights(stem.conv.weight, pixels)
            x = _stem.from_cells(torch.conv2d(_stem.cells(frames, self.dtype), weight), pixels)
        else:
            x = stem.conv(frames.contiguous(memory_format=torch.channels_last)).to(self.dtype)
        return batch_norm_relu(x, stem.norm, self.scratch, pool=True, fork=self.fork(x, follower))

    def block(
        self, block: Block, state: Forked, weights: Iterator[Tensor], follower: Follower
    ) -> Forked:
        x, skip, front, fork, _ = state
        if fork is None:
            x = skip = packed_nhwc(x.to(self.dtype))
        if block.shift and not (fork and fork.groups.moving_channels):
            x = block.shift(x)
        *inner, last = block.layers
        for conv, norm in inner:
            x = batch_norm_relu(_convolve(conv, x, next(weights)), norm, self.scratch).branch
        x = _convolve(last.conv, x, next(weights))

        added = Skip(skip, front)
        if block.downsample:
            conv, norm = block.downsample
            if fork and fork.skip_stride == 2:
                skip = torch.conv2d(skip, next(weights), groups=conv.groups)
            else:
                skip = _convolve(conv, block.pool(skip) if block.pool else skip, next(weights))
            added = Skip(skip, module=norm)
        return batch_norm_relu(x, last.norm, self.scratch, added, fork=self.fork(x, follower))

    def folded_block(
        self, block: Block, state: Forked, weight: Tensor, follower: Follower
    ) -> Forked:
        x, (first, middle, *wide) = packed_nhwc(state.branch.to(self.dtype)), block.all_layers
        stride = block.downsample.conv.stride[0] if block.downsample else 1
        if shift := block.gathered_shift(*x.shape[:2]):
            x, skip = enter(x, first.conv.weight, state.mask, shift, stride)
        else:
            assert block.shift
            skip = x[..., ::stride, ::stride]
            x, _ = enter(packed_nhwc(block.shift(x)), first.conv.weight, None, Groups(), 1)
        x = batch_norm_relu(x, first.norm, self.scratch).branch
        x = batch_norm_relu(_convolve(middle.conv, x, weight), middle.norm, self.scratch).branch
        shape = len(x), wide[0].norm.num_features
        is_taken = self.folds(follower) and follower.gathered_shift(*shape) is not None
        out, mask = leave(x, skip, wide, hands_over_mask=is_taken)
        return Forked(out, out, mask=mask)

    def fork(self, x: Tensor, follower: Follower) -> Fork | None:
        if not isinstance(follower, Block) or self.folds(follower):
            return None
        return _fork(x, follower)


def _unforked(x: Tensor) -> Forked:
    return Forked(x, x)


def _convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
    return torch.conv2d(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)


def _fork(x: Tensor, follower: Block) -> Fork:
    """How a result with x's frames and channels is best handed to the block that follows."""
    groups = follower.groups(*x.shape[:2]) or Groups()
    if follower.downsample is None:
        return Fork(groups, groups.moving_channels)
    conv = follower.downsample.conv
    # A strided 1x1 convolution reads a quarter of the pixels, and gives the rest no gradient.
    window = (conv.kernel_size, conv.stride, conv.padding)
    if not follower.pool and window == ((1, 1), (2, 2), (0, 0)):
        return Fork(groups, x.shape[1], skip_stride=2)
    return Fork(groups, x.shape[1] if groups.moving_channels else 0)


class _Cast(torch.autograd.Function):
    """Weights in the convolutions' type and layout. Autocast would launch a kernel for each."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*weights)
        casts = [
            torch.empty_like(w, dtype=dtype, memory_format=torch.channels_last) for w in weights
        ]
        _copy_all(casts, weights)
        ctx.mark_non_differentiable(
            *(cast for cast, w in zip(casts, weights, strict=True) if not w.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(casts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, grads, strict=True)
        wide = [None if grad is None else torch.empty_like(weight) for weight, grad in pairs]
        _copy_all(wide, grads)
        return None, *wide


def _copy_all(targets: Any, sources: Any) -> None:
    """One pair in different layouts would cost every pair of its list a launch of its own."""
    lists: dict[bool, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            lists.setdefault(target.is_contiguous() == source.is_contiguous(), []).append(
                (target, source)
            )
    for pairs in lists.values():
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])
