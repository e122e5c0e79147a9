"""A bottleneck's two ends in training, each as one GEMM. Private and first-order.

The wide tensor between two blocks is written once each way. Forward, the next block's first
convolution reads it shifted. Backward, that convolution's GEMM moves its gradient back in time,
adds the skip connection's, and applies the mask of the ReLU before it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError
from tsm.ops._capture import SideWork
from tsm.ops._checks import check_same_device
from tsm.ops._gemm import (
    Totals,
    empty_mask,
    empty_nhwc,
    gemm,
    gemm_backward,
    gemm_over_rows,
    gemm_with_totals,
    in_packs,
)
from tsm.ops._temporal_shift import Groups
from tsm.ops.resnet._batch_norm import checked_inputs, refuse_double_backward
from tsm.ops.resnet._folded_norm import Fold, fold, unfold


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        mask: Tensor | None,
        shift: Groups,
        stride: int,
        side: SideWork,
    ) -> tuple[Tensor, Tensor, Totals]:
        ctx.save_for_backward(x, weight, mask)
        ctx.shift, ctx.side = shift, side
        out, totals = gemm_with_totals(x, weight.flatten(1).to(x.dtype).contiguous(), shift)
        skip = x.detach()[..., ::stride, ::stride]
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(skip)
        ctx.set_materialize_grads(False)
        return out, skip, totals

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor, grad_skip: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (x, weight, mask), grad = ctx.saved_tensors, in_packs(grad)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[1]:
            work = partial(gemm_over_rows, grad, in_packs(x), shift=ctx.shift)
            grad_weight = ctx.side.start(work).view(weight.shape)
        if ctx.needs_input_grad[0]:
            turned = grad.new_empty(x.shape[1], len(weight)).copy_(weight.flatten(1).T)
            added = None if grad_skip is None else in_packs(grad_skip)
            grad_x = gemm_backward(grad, turned, ctx.shift, added, mask)
        return grad_x, grad_weight, None, None, None, None


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        norms: list[nn.BatchNorm2d],
        hands_over_mask: bool,
        a: Tensor,
        skip: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        inputs, outputs = [a, skip][: len(norms)], len(parameters[0])
        widths = [x.shape[1] for x in inputs]
        weight = a.new_empty(outputs, sum(widths))
        bias = a.new_empty(outputs, dtype=torch.float32)
        folds = [
            fold(x, parameters[3 * at : 3 * at + 3], norms[at], part, bias, adds_to_bias=at > 0)
            for at, (x, part) in enumerate(zip(inputs, weight.split(widths, 1), strict=True))
        ]
        out = empty_nhwc(a, outputs)
        mask = empty_mask(out) if hands_over_mask else None
        added: dict[str, Any] = {"side" if len(norms) == 2 else "skip": skip}
        gemm(a, weight, out, bias=bias, relu=True, mask=mask, **added)
        ctx.save_for_backward(None if hands_over_mask else out, *(x for f in folds for x in f))
        ctx.set_materialize_grads(False)
        return out, mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        out, *saved = ctx.saved_tensors
        if out is not None:
            grad = torch.ops.aten.threshold_backward(grad, out, 0)
        grad, size, wanted = in_packs(grad), len(Fold._fields), ctx.needs_input_grad
        grad_a, *grads = unfold(Fold(*saved[:size]), grad, wanted[2])
        grad_skip, *more = unfold(Fold(*saved[size:]), grad, wanted[3]) if saved[size:] else [grad]
        return None, None, grad_a, grad_skip, *grads, *more


def enter(
    x: Tensor, weight: Tensor, mask: Tensor | None, shift: Groups, stride: int, side: SideWork
) -> tuple[Tensor, Tensor, Totals]:
    """The 1x1 convolution of the shifted x, x at a stride of 1 or 2, and the convolution's totals.

    `mask` is what `leave` gave with x, whose only use this must be.
    """
    check_same_device("a convolution's weight", weight, x)
    return _Entry.apply(x, weight, mask, shift, stride, side)


def leave(
    a: Tensor,
    skip: Tensor,
    layers: Sequence[tuple[nn.Conv2d, nn.BatchNorm2d]],
    hands_over_mask: bool,
) -> tuple[Tensor, Tensor | None]:
    """relu(norm(conv(a)) + skip). With a second layer, the skip goes through that, at stride 1.

    If it `hands_over_mask`, the ReLU's gradient is left to the `enter` that takes the result.
    """
    parameters, outputs = [], len(layers[0][0].weight)
    for x, (conv, norm) in zip((a, skip), layers, strict=False):
        if conv.weight.shape[:2] != (outputs, x.shape[1]):
            raise ArgumentError(
                f"a block's layers do not fit: weights {list(conv.weight.shape)} meet the input "
                f"{list(x.shape)} and {outputs} outputs"
            )
        result = x[:, :1].expand(-1, outputs, -1, -1)
        parameters += [conv.weight, *checked_inputs(result, norm)]
    return _Exit.apply([norm for _, norm in layers], hands_over_mask, a, skip, *parameters)
