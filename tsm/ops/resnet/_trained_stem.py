"""A ResNet's whole stem in training, for frames that need no gradient. Private and first-order.

The convolution's result is summed for the BatchNorm and pooled where it is computed. The backward
pass computes it again, and turns it into the weights' gradient there. Where a window has two
equal values, or the BatchNorm's weight is zero, another tap than PyTorch's may get the gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tsm.ops._checks import check_same_device
from tsm.ops._gemm import Totals, empty_nhwc
from tsm.ops._gemm_launch import DTYPES
from tsm.ops._runtime import PACK_BYTES, SCALARS, Kernel, ceil_div
from tsm.ops.resnet import _batch_norm_launch as kernels
from tsm.ops.resnet._batch_norm import (
    Forked,
    as_forked,
    checked_inputs,
    fork_grads,
    fork_outputs,
    refuse_double_backward,
    restored,
)
from tsm.ops.resnet._batch_norm_launch import Fork, Norm, Scratch
from tsm.ops.resnet._pooled_stem import (
    CHANNELS,
    HEADERS,
    SHARED_BYTES,
    THREADS,
    Bands,
    pooled_size,
    stem_panels,
)

_BLOCKS_A_PROCESSOR = 2
_POOLED_LINES_BYTES = 3 * (THREADS + 64 * 8) * PACK_BYTES
_HALVES = [(SCALARS[dtype],) for dtype in DTYPES]
_BEFORE_NORM = Kernel("trained_stem", "stem_before_norm", _HALVES, SHARED_BYTES, HEADERS)
_WEIGHT_GRAD = Kernel(
    "trained_stem", "stem_weight_grad", _HALVES, SHARED_BYTES + _POOLED_LINES_BYTES, HEADERS
)


def _convolved_size(frames: Tensor) -> tuple[int, int]:
    return ceil_div(frames.shape[2], 2), ceil_div(frames.shape[3], 2)


def _pool(frames: Tensor, panels: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor, Totals]:
    """The values that the max-pool will pick, their places, and the totals of all values."""
    bands, (lines, columns) = Bands.of(frames, _BLOCKS_A_PROCESSOR), _convolved_size(frames)
    picked = empty_nhwc(frames, CHANNELS, pooled_size(frames))
    threads = len(frames) * bands.strips * picked.shape[2] * THREADS
    places = frames.new_empty(threads * PACK_BYTES, dtype=torch.uint8)
    sums = frames.new_empty(bands.blocks, CHANNELS, 2, dtype=torch.float64)
    bands.launch(
        _BEFORE_NORM, (SCALARS[frames.dtype],), frames, panels, gamma, picked, places, sums
    )
    return picked, places, Totals(sums, len(frames) * lines * columns)


def _weight_grad(
    frames: Tensor, panels: Tensor, grad: Tensor, places: Tensor, *norm: Any
) -> Tensor:
    bands = Bands.of(frames, _BLOCKS_A_PROCESSOR)
    partials = frames.new_empty(bands.blocks, CHANNELS, 3, 7, 7, dtype=torch.float32)
    bands.launch(
        _WEIGHT_GRAD, (SCALARS[frames.dtype],), frames, panels, grad, places, partials, *norm
    )
    return partials.sum(0)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        module: nn.BatchNorm2d,
        fork: Fork | None,
        scratch: Scratch,
        frames: Tensor,
        weight: Tensor,
        gamma: Tensor,
        beta: Tensor,
    ) -> Any:
        panels = stem_panels(weight, None, frames.dtype)
        picked, places, totals = _pool(frames, panels, gamma)
        norm = kernels.statistics(totals, module, gamma, beta, scratch)
        branch, copy, mask = kernels.apply(picked, norm, None, None, None, fork, True, scratch)
        ctx.save_for_backward(frames, panels, picked, places, mask, *norm[:4])
        ctx.fork, ctx.scratch, ctx.eps = fork, scratch, norm.eps
        ctx.share = 1 / totals.values if module.training else 0.0
        return fork_outputs(ctx, branch, copy, fork)

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, grad_skip: Tensor | None = None, _: None = None
    ) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        frames, panels, picked, places, mask, *saved = ctx.saved_tensors
        picked, norm = restored(picked), Norm._make((*saved, ctx.eps))
        joined, given = torch.empty_like(picked), fork_grads(picked, grad, grad_skip)
        grads = kernels.parameter_grads(picked, norm, *given, mask, joined, ctx.fork, ctx.scratch)
        grad_weight = None
        if ctx.needs_input_grad[4]:
            factors = norm.mean, norm.variance, norm.weight, norm.eps, *grads, ctx.share
            grad_weight = _weight_grad(frames, panels, joined, places, *factors)
        return None, None, None, None, grad_weight, *grads


def trained_stem(
    frames: Tensor, weight: Tensor, module: nn.BatchNorm2d, scratch: Scratch, fork: Fork | None
) -> Forked:
    """max_pool2d(relu(module(conv2d(frames, weight, None, 2, 3))), 3, 2, 1), in half precision."""
    check_same_device("a convolution's weight", weight, frames)
    convolved = frames[:, :1, :1, :1].expand(-1, CHANNELS, *_convolved_size(frames))
    affine = checked_inputs(convolved, module)
    return as_forked(_Function.apply(module, fork, scratch, frames, weight, *affine), fork)
