"""Lays the fused BatchNorm's passes over the GPU, and launches them. All tensors are NHWC."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tsm.ops._gemm import Totals
from tsm.ops._runtime import (
    PACK_BYTES,
    SCALARS,
    WHOLE_PACKS,
    Kernel,
    ceil_div,
    divisor_fields,
    struct,
)
from tsm.ops._temporal_shift import Groups
from tsm.ops.resnet._stem import pool_axes

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_BLOCK = 512
_LANES = 8
_ROWS_A_THREAD = 4  # the fewest that are worth another block

_VARIANTS = WHOLE_PACKS.values()
_STATISTICS = Kernel("batch_norm", "batch_norm_statistics", _VARIANTS)
_FROM_TOTALS = Kernel("batch_norm", "batch_norm_from_totals", [("double", 2)])
_APPLY = Kernel(
    "batch_norm",
    "batch_norm_apply",
    [(*variant, skip) for variant in _VARIANTS for skip in ("NO_SKIP", "IDENTITY", "NORMALISED")],
)
_PARAMETER_GRADS = Kernel("batch_norm", "batch_norm_parameter_grads", _VARIANTS)
_INPUT_GRAD = Kernel("batch_norm", "batch_norm_input_grad", _VARIANTS)
_POOLED_GRAD = Kernel("batch_norm", "batch_norm_pooled_grad", _VARIANTS)


class Scratch:
    """Memory that the sums of one forward and backward pass use in turn, on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.blocks = _processors(device)
        self.partials = torch.empty(self.blocks * _LANES * 16, dtype=torch.float64, device=device)
        self.arrivals = torch.zeros(self.blocks, dtype=torch.int32, device=device)


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class Fork(NamedTuple):
    """How the next block takes a result: shifted for its branch, and as it is for its skip."""

    groups: Groups = Groups()
    copied_channels: int = 0
    """How many channels are also written unshifted. The skip finds the rest in the branch."""
    skip_stride: int = 1


class Norm(NamedTuple):
    """What normalises one tensor, in the order in which the kernels take it."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float


class _Plan(NamedTuple):
    blocks: int
    threads: int
    grid: np.void
    fork: np.void
    copy_shape: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def _plan(shape: tuple[int, ...], itemsize: int, blocks: int, fork: Fork | None = None) -> _Plan:
    frames, channels, height, width = shape
    rows, pack = frames * height * width, PACK_BYTES // itemsize
    packs = channels // pack
    lanes = max(count for count in range(1, _LANES + 1) if packs % count == 0)
    teams, tiles = min(_BLOCK // lanes, max(rows, pack)), packs // lanes
    bands = max(1, min(blocks // tiles, rows // (teams * _ROWS_A_THREAD)))
    (segments, ends, steps), copied, stride = fork or Fork()
    skip_height, skip_width = ceil_div(height, stride), ceil_div(width, stride)
    fork_fields = (*(end // pack for end in ends), *steps, stride - 1, skip_width, skip_height)
    is_whole = copied == channels
    copy_fields = (copied // pack, *((packs, 1) if is_whole else (1, rows)))
    return _Plan(
        blocks=bands * tiles,
        threads=teams * lanes,
        grid=struct(*divisor_fields(lanes, tiles), teams, bands, rows, packs),
        fork=struct(*divisor_fields(width, height, segments), *fork_fields, *copy_fields),
        copy_shape=(frames, skip_height, skip_width, copied)
        if is_whole
        else (copied // pack, rows, pack),
    )


def _launch(kernel: Kernel, plan: _Plan, x: Tensor, *args: object, skip: str = "") -> None:
    variant = SCALARS[x.dtype], PACK_BYTES // x.itemsize
    kernel.launch(
        (*variant, skip) if skip else variant,
        plan.blocks,
        *(x, *args),
        extent=x.numel(),
        threads=plan.threads,
        shared=64 * plan.threads if kernel in (_STATISTICS, _FROM_TOTALS, _PARAMETER_GRADS) else 0,
    )


def running_statistics(module: nn.BatchNorm2d) -> tuple[Any, ...]:
    """The mean, the variance, the count and the momentum, as the kernels take them."""
    mean, variance, batches = map(module._buffers.get, _BUFFERS)
    assert batches is not None
    momentum = 1 / (int(batches) + 1) if module.momentum is None else float(module.momentum)
    return mean, variance, batches, momentum


def statistics(
    x: Tensor | Totals, module: nn.BatchNorm2d, weight: Tensor, bias: Tensor, scratch: Scratch
) -> Norm:
    """The batch's, which also update the running ones; or the running ones, if they are frozen."""
    if not module.training:
        frozen: Any = map(module._buffers.get, _BUFFERS[:2])
        return Norm._make((*frozen, weight, bias, float(module.eps)))
    mean, variance = torch.empty_like(weight), torch.empty_like(weight)
    if isinstance(x, Totals):
        kernel, source, values = _FROM_TOTALS, x.sums, x.values
        plan = _plan((*source.shape[:2], 1, 1), PACK_BYTES, scratch.blocks)
    else:
        kernel, source, values = _STATISTICS, x, x.numel() // x.shape[1]
        plan = _plan(x.shape, x.itemsize, scratch.blocks)
    results = mean, variance, *running_statistics(module), float(values)
    _launch(kernel, plan, source, *results, scratch.partials, scratch.arrivals, plan.grid)
    return Norm(mean, variance, weight, bias, float(module.eps))


def apply(
    x: Tensor,
    norm: Norm,
    skip: Tensor | None,
    front: Tensor | None,
    skip_norm: Norm | None,
    fork: Fork | None,
    masked: bool,
    scratch: Scratch,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The result as the branch takes it, the unshifted copy, and the ReLU's mask."""
    plan = _plan(x.shape, x.itemsize, scratch.blocks, fork)
    branch, copy, mask = torch.empty_like(x), None, None
    if fork and fork.copied_channels:
        copy = x.new_empty(plan.copy_shape)
        copy = copy.movedim(3, 1) if fork.copied_channels == x.shape[1] else copy
    if masked:
        mask = x.new_empty(x.nbytes // PACK_BYTES, dtype=torch.uint8)
    front_packs = 0 if front is None else len(front)
    _launch(
        *(_APPLY, plan, x, branch, copy, mask, skip, front, front_packs, *norm),
        *(*(skip_norm or (None, None, None, None, 0.0)), plan.grid, plan.fork),
        skip="NO_SKIP" if skip is None else "NORMALISED" if skip_norm else "IDENTITY",
    )
    return branch, copy, mask


def parameter_grads(
    x: Tensor,
    norm: Norm,
    grad_branch: Tensor,
    grad_skip: Tensor | None,
    mask: Tensor | None,
    joined: Tensor | None,
    fork: Fork | None,
    scratch: Scratch,
) -> tuple[Tensor, Tensor]:
    """The weight's and the bias's. Fills `joined`, if given, with the gradient before the ReLU."""
    plan = _plan(x.shape, x.itemsize, scratch.blocks, fork)
    grads = torch.empty_like(norm.weight), torch.empty_like(norm.weight)
    _launch(
        *(_PARAMETER_GRADS, plan, x, grad_branch, grad_skip, mask, joined),
        *(norm.mean, norm.variance, norm.eps, *grads),
        *(scratch.partials, scratch.arrivals, plan.grid, plan.fork),
    )
    return grads


def input_grad(
    x: Tensor,
    norm: Norm,
    frozen: bool,
    parameter_grads: tuple[Tensor, Tensor],
    grad: Tensor,
    mask: Tensor | None,
    taps: Tensor | None,
    scratch: Scratch,
) -> Tensor:
    """With `taps`, `grad` is that of the values which the max-pool chose."""
    plan, grad_x = _plan(grad.shape, x.itemsize, scratch.blocks), torch.empty_like(x)
    share = 0.0 if frozen else x.shape[1] / x.numel()
    args = (grad_x, norm.mean, norm.variance, norm.weight, norm.eps, *parameter_grads, share)
    if taps is None:
        _launch(_INPUT_GRAD, plan, x, grad, mask, *args, plan.grid)
    else:
        _launch(_POOLED_GRAD, plan, x, grad, taps, *args, plan.grid, *pool_axes(*x.shape[2:]))
    return grad_x
