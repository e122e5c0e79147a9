"""The convolutions between the fused ops, mostly cuDNN's, with weights' gradients as side work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsm.ops import _gemm_3x3
from tsm.ops._capture import SideWork
from tsm.ops._checks import check_same_device
from tsm.ops._gemm import Totals, gemm, gemm_with_totals, in_packs
from tsm.ops._gemm_launch import Window
from tsm.ops.resnet._batch_norm import refuse_double_backward


@torch.no_grad()
def cast_weights(convs: Sequence[nn.Conv2d], dtype: torch.dtype) -> dict[nn.Conv2d, Tensor]:
    """In the convolutions' type and layout. Autocast would launch a kernel for each."""
    if dtype == torch.float32:
        return {conv: conv.weight.detach() for conv in convs}
    casts = {
        conv: torch.empty_like(conv.weight, dtype=dtype, memory_format=torch.channels_last)
        for conv in convs
    }
    for alike in True, False:  # one pair in two layouts would cost each of its list a launch
        own = [c for c in casts if (casts[c].is_contiguous() == c.weight.is_contiguous()) == alike]
        if own:
            torch._foreach_copy_([casts[conv] for conv in own], [conv.weight for conv in own])
    return casts


def _matrix(weight: Tensor) -> Tensor:
    return weight.movedim(1, 3).flatten(1).contiguous()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        cast: Tensor,
        window: Window,
        groups: int,
        side: SideWork,
    ) -> tuple[Tensor, Totals | None]:
        ctx.save_for_backward(x, weight, cast)
        ctx.settings, ctx.side = (window.stride, window.padding, window.dilation, groups), side
        ctx.is_ours = groups == 1 and _gemm_3x3.suits(x, len(cast), window)
        if ctx.is_ours:
            return gemm_with_totals(in_packs(x), _matrix(cast), window=window)
        return torch.conv2d(x, cast, None, *ctx.settings), None

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (x, weight, cast), (*window, groups) = ctx.saved_tensors, ctx.settings

        def gradient(of: int) -> Tensor:
            if of == 0 and ctx.is_ours:
                turned = _matrix(cast.transpose(0, 1))
                return gemm(in_packs(grad), turned, window=_gemm_3x3.FLIPPED)
            wanted = [of == 0, of == 1, False]
            arguments = grad, x, cast, None, *window, False, (0, 0), groups, wanted
            return torch.ops.aten.convolution_backward(*arguments)[of]

        grad_x, grad_weight = gradient(0) if ctx.needs_input_grad[0] else None, None
        if ctx.needs_input_grad[1]:
            grad_weight = ctx.side.start(lambda: torch.empty_like(weight).copy_(gradient(1)))
        return grad_x, grad_weight, None, None, None, None


def convolve(
    conv: nn.Conv2d, x: Tensor, cast: Tensor, side: SideWork, is_strided: bool = False
) -> tuple[Tensor, Totals | None]:
    """`conv(x)` given its weight from `cast_weights`, and its totals if they came with it.

    x may already be at its stride.
    """
    check_same_device("a convolution's weight", cast, x)
    window = Window.of(conv)._replace(stride=(1, 1)) if is_strided else Window.of(conv)
    return _Function.apply(x, conv.weight, cast, window, conv.groups, side)
