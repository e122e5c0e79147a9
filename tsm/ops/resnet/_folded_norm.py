"""A 1x1 convolution's BatchNorm, folded into its weights in training. Private and first-order.

The batch's statistics follow from the narrow input, so the wide result is never normalised or
stored. With `a` the input's n rows, `W` the weights, and the small matrices in float32:

    mu = mean(a)      C = a'a / n - mu mu'      inv = (diag(W C W') + eps)^-1/2
    F = round(gamma inv W)                      out = a F' + beta - F mu

The bias comes from the rounded F, so rounding cannot move the mean. For the result's gradient `g`,
whose rows sum to `t`:

    P = g'a - t mu'      dbeta = t      dgamma = rowsum(P * W) inv
    dW = gamma inv (P - dgamma inv W C)         M = round(-(gamma inv^2 dgamma W / n)' W)
    da = g F + a M - F't / n - M mu
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tsm.ops._gemm import gemm, in_packs, moments
from tsm.ops._gemm_launch import DTYPES
from tsm.ops._runtime import SCALARS, Kernel
from tsm.ops.resnet._batch_norm_launch import running_statistics

_THREADS = 128
_HALVES = [(SCALARS[dtype],) for dtype in DTYPES]
_FOLD = Kernel("fold_norm", "fold_norm", _HALVES)
_PARAMETER_GRADS = Kernel("fold_norm", "fold_norm_parameter_grads", [("float",)])
_INPUT_WEIGHTS = Kernel("fold_norm", "fold_norm_input_weights", _HALVES)


class Fold(NamedTuple):
    """What the backward pass needs."""

    a: Tensor
    weight: Tensor
    gamma: Tensor
    folded: Tensor
    spread: Tensor
    """W C"""
    means: Tensor
    inverse_stds: Tensor


def _launch(kernel: Kernel, dtype: torch.dtype, rows: int, *args: Any, extent: int) -> None:
    kernel.launch((SCALARS[dtype],), rows, *args, extent=extent, threads=_THREADS, shared=16)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if torch.backends.cuda.matmul.fp32_precision == "tf32":  # which can move a variance by 2%
        return (left.double() @ right.double()).float()
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def fold(
    a: Tensor,
    parameters: tuple[Tensor, ...],
    module: nn.BatchNorm2d,
    folded: Tensor,
    bias: Tensor,
    adds_to_bias: bool,
) -> Fold:
    """Fills `folded` and `bias` from (W, gamma, beta), and updates the running statistics."""
    (weight, gamma, beta), (outputs, inputs) = parameters, folded.shape
    (gram, sums), matrix = moments(a, a, centred=True), weight.flatten(1).contiguous()
    spread, means, inverse_stds = (
        _product(matrix, gram),
        torch.empty_like(sums),
        torch.empty_like(gamma),
    )
    _launch(
        *(_FOLD, a.dtype, outputs, matrix, spread, sums, a, gamma, beta, means, inverse_stds),
        *(folded, bias, *running_statistics(module), float(module.eps), a.numel() / inputs),
        *(inputs, folded.stride(0), int(adds_to_bias)),
        extent=outputs * folded.stride(0),
    )
    return Fold(a, weight, gamma, folded, spread, means, inverse_stds)


def unfold(saved: Fold, grad: Tensor, for_input: bool) -> tuple[Tensor | None, ...]:
    """The gradients of a, W, gamma and beta."""
    a, weight, gamma, folded, spread, means, inverse_stds = saved
    a = in_packs(a)  # a hook that offloads a saved tensor may bring it back in another layout
    (outputs, inputs), matrix = folded.shape, weight.flatten(1).contiguous()
    rows, extent = a.numel() / inputs, (outputs + inputs) * folded.stride(0)
    products, totals = moments(grad, a)
    grads = weight.new_empty(weight.shape), torch.empty_like(gamma), torch.empty_like(gamma)
    _launch(
        *(_PARAMETER_GRADS, torch.float32, outputs, matrix, products, totals, spread, means),
        *(inverse_stds, gamma, *grads, rows, inputs),
        extent=extent,
    )
    if not for_input:
        return None, *grads
    joined, bias = folded.new_empty(inputs, outputs + inputs), torch.empty_like(means)
    _launch(
        *(_INPUT_WEIGHTS, a.dtype, inputs, folded, _product(products.T, matrix), totals, means),
        *(joined, bias, rows, outputs, inputs, folded.stride(0)),
        extent=extent,
    )
    return gemm(grad, joined, side=a, bias=bias), *grads
