"""cuDNN's convolutions between the fused ops, with the weights' gradients as side work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsm.ops._capture import SideWork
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


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cast: Tensor, settings: tuple[Any, ...], side: SideWork
    ) -> Tensor:
        ctx.save_for_backward(x, weight, cast)
        ctx.settings, ctx.side = settings, side
        return torch.conv2d(x, cast, None, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (x, weight, cast), (*window, groups) = ctx.saved_tensors, ctx.settings

        def gradient(of: int) -> Tensor:
            wanted = [of == 0, of == 1, False]
            arguments = grad, x, cast, None, *window, False, (0, 0), groups, wanted
            return torch.ops.aten.convolution_backward(*arguments)[of]

        grad_x, grad_weight = gradient(0) if ctx.needs_input_grad[0] else None, None
        if ctx.needs_input_grad[1]:
            grad_weight = ctx.side.start(lambda: torch.empty_like(weight).copy_(gradient(1)))
        return grad_x, grad_weight, None, None, None


def convolve(
    conv: nn.Conv2d, x: Tensor, cast: Tensor, side: SideWork, is_strided: bool = False
) -> Tensor:
    """`conv(x)`, given its weight from `cast_weights`. x may already be at its stride."""
    stride = (1, 1) if is_strided else conv.stride
    settings = stride, conv.padding, conv.dilation, conv.groups
    return _Function.apply(x, conv.weight, cast, settings, side)
