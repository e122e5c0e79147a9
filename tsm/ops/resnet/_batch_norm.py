"""BatchNorm, residual add, ReLU, max-pool and temporal shift as one op. Private and first-order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError, TSMError
from tsm.ops._gemm import Totals
from tsm.ops._runtime import packed_nhwc
from tsm.ops._temporal_shift import move_groups
from tsm.ops.resnet import _batch_norm_launch as kernels
from tsm.ops.resnet._batch_norm_launch import Fork, Norm, Scratch
from tsm.ops.resnet._stem import max_pool_before_norm

CHANNEL_UNIT = 8
"""Channel counts, and the ends of a fused shift's groups, are multiples of this."""


class Forked(NamedTuple):
    """A result as the next block takes it.

    Two tensors, so that their gradients come back apart and need no pass to be added.
    """

    branch: Tensor
    skip: Tensor
    front: Tensor | None = None
    """If present, the skip's first packs, as `[pack, pixel, channel]`. The skip's memory is then
    the branch's, which is shifted in those."""
    fork: Fork | None = None
    mask: Tensor | None = None
    """If present, the next block has to apply this mask of the ReLU to the gradient."""


class Skip(NamedTuple):
    """What is added before the ReLU: a `Forked` result's skip, or a tensor after a BatchNorm."""

    tensor: Tensor
    front: Tensor | None = None
    module: nn.BatchNorm2d | None = None


def reference(
    x: Tensor, module: nn.BatchNorm2d, skip: Skip | None, pool: bool, fork: Fork
) -> tuple[Tensor, Tensor]:
    """The branch and the skip."""
    y = module(x)
    if skip:
        y = y + (skip.module(skip.tensor) if skip.module else skip.tensor)
    y = nn.functional.max_pool2d(y.relu(), 3, 2, 1) if pool else y.relu()
    stride = fork.skip_stride
    return move_groups(y, *fork.groups), y[..., ::stride, ::stride]


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise TSMError(
            "the fused kernels have no double backward: for create_graph=True, "
            "set model.fused = False before the forward pass"
        )


class _Call(NamedTuple):
    """The arguments that have no gradient."""

    module: nn.BatchNorm2d
    skip_module: nn.BatchNorm2d | None
    front: Tensor | None
    pool: bool
    fork: Fork | None
    scratch: Scratch
    recorded: bool
    totals: Totals | None


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        skip: Any = None,
        *affine: Any,
    ) -> Any:
        module, skip_module, front, pool, fork, scratch, recorded, totals = call
        norm = kernels.statistics(totals or x, module, weight, bias, scratch)
        skip_norm = None
        if skip_module:
            skip_norm = kernels.statistics(skip, skip_module, affine[0], affine[1], scratch)
        picked, taps = max_pool_before_norm(x, weight) if pool else (x, None)
        branch, copy, mask = kernels.apply(
            picked, norm, skip, front, skip_norm, fork, recorded, scratch
        )

        ctx.save_for_backward(
            x, picked, taps, mask, *norm[:4], *((skip, *skip_norm[:4]) if skip_norm else ())
        )
        ctx.norms = [(float(each.eps), not each.training) for each in (module, skip_module) if each]
        ctx.fork, ctx.scratch, ctx.has_skip = fork, scratch, skip is not None
        return fork_outputs(ctx, branch, copy, fork)

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, grad_skip: Tensor | None = None, _: None = None
    ) -> Any:
        refuse_double_backward()
        x, picked, taps, mask, *saved = map(restored, ctx.saved_tensors)
        scratch, (eps, frozen) = ctx.scratch, ctx.norms[0]
        norm = Norm._make((*saved[:4], eps))
        grad, grad_skip = fork_grads(picked, grad, grad_skip)
        joined = torch.empty_like(picked) if ctx.has_skip or ctx.fork or taps is not None else None

        grads = kernels.parameter_grads(
            picked, norm, grad, grad_skip, mask, joined, ctx.fork, scratch
        )
        if joined is not None:
            grad, mask = joined, None
        results = [
            None,
            kernels.input_grad(x, norm, frozen, grads, grad, mask, taps, scratch),
            *grads,
        ]
        if len(ctx.norms) == 2:
            skip, (eps, frozen) = saved[4], ctx.norms[1]
            norm = Norm._make((*saved[5:], eps))
            grads = kernels.parameter_grads(skip, norm, grad, None, None, None, None, scratch)
            results += (
                kernels.input_grad(skip, norm, frozen, grads, grad, None, None, scratch),
                *grads,
            )
        elif ctx.has_skip:
            results.append(grad)
        return tuple(results)


def fork_outputs(ctx: Any, branch: Tensor, copy: Tensor | None, fork: Fork | None) -> Any:
    """What a `Function` returns, for `as_forked`."""
    ctx.set_materialize_grads(False)
    if fork is None:
        return branch
    if copy is None:
        return branch, branch.detach(), None
    if fork.copied_channels == branch.shape[1]:
        return branch, copy, None
    ctx.mark_non_differentiable(copy)
    return branch, branch.detach(), copy


def as_forked(outputs: Any, fork: Fork | None) -> Forked:
    return Forked(outputs[0], outputs[1], outputs[2], fork) if fork else Forked(outputs, outputs)


def fork_grads(
    like: Tensor, branch: Tensor | None, skip: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    branch = torch.zeros_like(like) if branch is None else packed_nhwc(branch)
    return branch, None if skip is None else packed_nhwc(skip)


def restored(saved: Any) -> Any:
    """A hook that offloads a saved tensor may bring it back in another layout."""
    return packed_nhwc(saved) if saved is not None and saved.ndim == 4 else saved


def batch_norm_relu(
    x: Tensor,
    module: nn.BatchNorm2d,
    scratch: Scratch,
    skip: Skip | None = None,
    pool: bool = False,
    fork: Fork | None = None,
    totals: Totals | None = None,
) -> Forked:
    """`reference` on kernels. Without a `fork`, the branch and the skip are one tensor.

    The modules are affine, keep running statistics and are float32, on x's device. Given x's
    `totals`, the statistics need no pass.
    """
    inputs = _inputs(x, module)
    front = skip_module = None
    if skip:
        tensor, front, skip_module = skip
        if tensor.shape != x.shape or tensor.dtype != x.dtype:
            raise ArgumentError(
                f"a skip connection is {tensor.dtype} {tuple(tensor.shape)}, "
                f"but its branch is {x.dtype} {tuple(x.shape)}"
            )
        inputs += _inputs(tensor, skip_module) if skip_module else (packed_nhwc(tensor),)
    call = _Call(module, skip_module, front, pool, fork, scratch, torch.is_grad_enabled(), totals)
    return as_forked(_Function.apply(call, *inputs), fork)


def _inputs(x: Tensor, module: nn.BatchNorm2d) -> tuple[Any, ...]:
    return packed_nhwc(x), *checked_inputs(x, module)


def checked_inputs(x: Tensor, module: nn.BatchNorm2d) -> tuple[Any, Any]:
    """The weight and the bias of a module that can normalise x."""
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    assert weight is not None
    if x.shape[1] != len(weight) or (module.training and x.numel() == x.shape[1]):
        raise ArgumentError(
            f"a BatchNorm of {len(weight)} channels needs that many, and in training more than one "
            f"value of each; got shape {tuple(x.shape)}"
        )
    if weight.device != x.device:
        raise ArgumentError(f"a BatchNorm is on {weight.device}, but its input is on {x.device}")
    return weight, bias
