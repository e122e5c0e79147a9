"""Context projection: each step of a sequence beside its neighbours, in one row."""

from typing import Any

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError
from tsm.ops._checks import check_int, check_same_device, check_tensor
from tsm.ops._dispatch import apply, define, uses_kernels
from tsm.ops._offsets import Offsets, offsets_for
from tsm.ops._runtime import (
    FLOAT_WORD_PACKS,
    SCALAR_PACKS,
    SCALARS,
    THREADS,
    WORDS,
    Kernel,
    ceil_div,
    divisor,
    pack_width,
    sum_dtype,
)

_FILE = "context_projection"
_KERNEL = Kernel(_FILE, "context_projection", FLOAT_WORD_PACKS)
_GRAD_KERNEL = Kernel(_FILE, "context_projection_grad", SCALAR_PACKS)
_PADDING_KERNEL = Kernel(_FILE, "context_projection_padding_grad", SCALAR_PACKS)
_PADDING_LANES = 512  # a block's threads, which may all work on one pack
_SEQUENCES_A_LANE = 8


def _padding_rows(length: int, start: int) -> int:
    return max(0, -start) + max(0, start + length - 1)


def reference(
    x: Tensor, padding: Tensor | None, offsets: Tensor, length: int, start: int
) -> Tensor:
    rows, features = x.shape
    row = torch.arange(rows, device=x.device)[:, None]
    # A row's sequence is the number of sequences that end at or before it.
    ends = offsets[1:-1].clamp(0, rows)
    sequence = ends.new_zeros(rows + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]
    begin = torch.minimum(offsets[sequence, None].clamp(min=0), row)
    end = torch.maximum(offsets[sequence + 1, None].clamp(max=rows), row + 1)

    source = row + start + torch.arange(length, device=x.device)
    beyond = source - torch.where(source < begin, begin, end)
    if padding is None:
        padding, padding_row = x.new_zeros(1, features), torch.zeros_like(beyond)
    else:
        padding_row = max(0, -start) + beyond
    index = torch.where((begin <= source) & (source < end), source, rows + padding_row)
    table = torch.cat([x.to(sum_dtype(x.dtype)), padding.to(sum_dtype(x.dtype))])
    return table.index_select(0, index.flatten()).to(x.dtype).reshape(rows, length * features)


def _allocate(
    x: Tensor, padding: Tensor | None, offsets: Tensor, length: int, start: int
) -> Tensor:
    return x.new_empty(x.shape[0], length * x.shape[1])


def _allocate_grads(
    grad: Tensor, padding_rows: int, offsets: Tensor, length: int, start: int
) -> tuple[Tensor, Tensor]:
    features = grad.shape[1] // length
    return grad.new_empty(grad.shape[0], features), grad.new_empty(padding_rows, features)


def _launch(x: Tensor, padding: Tensor | None, offsets: Tensor, length: int, start: int) -> Tensor:
    out = _allocate(x, padding, offsets, length, start)
    if out.numel() == 0:
        return out
    x = x.contiguous()
    rows, features = x.shape
    pack = pack_width(x, features)
    if padding is not None:
        padding = padding.contiguous()
        pack = pack_width(padding, pack)
    _KERNEL.launch(
        (WORDS[x.itemsize], pack),
        ceil_div(x.numel() // pack, THREADS),
        *(x, padding, out, offsets, len(offsets) - 1),
        *(rows, divisor(features // pack), length, start),
        extent=max(
            out.numel(), len(offsets), abs(start), 0 if padding is None else padding.numel()
        ),
    )
    return out


def _launch_grads(
    grad: Tensor, padding_rows: int, offsets: Tensor, length: int, start: int
) -> tuple[Tensor, Tensor]:
    grad_x, grad_padding = _allocate_grads(grad, padding_rows, offsets, length, start)
    if grad.numel() == 0:
        return grad_x, grad_padding.zero_()
    grad = grad.contiguous()
    rows, features = grad_x.shape
    sequences = len(offsets) - 1
    pack = pack_width(grad, features)
    extent = max(grad.numel(), sequences, abs(start), grad_padding.numel())
    _GRAD_KERNEL.launch(
        (SCALARS[grad.dtype], pack),
        ceil_div(grad_x.numel() // pack, THREADS),
        *(grad, grad_x, offsets, sequences, rows, divisor(features // pack), length, start),
        extent=extent,
    )
    if padding_rows:
        lanes = min(_PADDING_LANES, 1 << (sequences - 1).bit_length())
        groups = ceil_div(sequences, lanes * _SEQUENCES_A_LANE)
        wide = sum_dtype(grad.dtype)
        shares = grad.new_empty(groups, padding_rows, features, dtype=wide) if groups > 1 else None
        _PADDING_KERNEL.launch(
            (SCALARS[grad.dtype], pack),
            ceil_div(groups * grad_padding.numel() // pack * lanes, _PADDING_LANES),
            *(grad, shares, grad_padding, offsets, sequences, rows, divisor(features // pack)),
            *(length, start, divisor(padding_rows), groups, lanes.bit_length() - 1),
            extent=max(extent, groups * grad_padding.numel()),
            threads=_PADDING_LANES,
            shared=_PADDING_LANES * pack * wide.itemsize,
        )
        if shares is not None:
            grad_padding = shares.sum(dim=0).to(grad.dtype)
    return grad_x, grad_padding


_op = define(
    "context_projection(Tensor x, Tensor? padding, Tensor offsets, SymInt length, SymInt start) "
    "-> Tensor",
    _launch,
    _allocate,
)
_grads_op = define(
    "context_projection_grads(Tensor grad, SymInt padding_rows, Tensor offsets, SymInt length, "
    "SymInt start) -> (Tensor, Tensor)",
    _launch_grads,
    _allocate_grads,
)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: Tensor | None, offsets: Tensor, *window: int) -> Any:
        ctx.save_for_backward(offsets)
        ctx.window = window
        return _op(x, padding, offsets, *window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = _padding_rows(*ctx.window) if ctx.needs_input_grad[1] else 0
        grad_x, grad_padding = apply(_Grads, _grads_op, grad, rows, *ctx.saved_tensors, *ctx.window)
        return grad_x, grad_padding if ctx.needs_input_grad[1] else None, None, None, None


class _Grads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, padding_rows: int, offsets: Tensor, *window: int) -> Any:
        ctx.save_for_backward(offsets)
        ctx.window = window
        return _grads_op(grad, padding_rows, offsets, *window)

    @staticmethod
    def backward(ctx: Any, like_x: Tensor, like_padding: Tensor) -> tuple[Tensor | None, ...]:
        padding = like_padding if len(like_padding) else None
        like_grad = apply(_Function, _op, like_x, padding, *ctx.saved_tensors, *ctx.window)
        return like_grad, None, None, None, None


def _checked_start(context_length: int, context_start: int | None) -> int:
    check_int("context_length", context_length, least=1)
    if context_start is None:
        return -(context_length // 2)
    check_int("context_start", context_start)
    return context_start


def context_projection(
    x: Tensor,
    offsets: Offsets | None,
    context_length: int,
    context_start: int | None = None,
    padding_weight: Tensor | None = None,
) -> Tensor:
    """Gives each step of each sequence a window of steps, side by side: `[R, D]` to `[R, L * D]`.

    Args:
        x: The sequences' rows, one sequence after another; or `[B, T, D]` if offsets is None.
        offsets: Each sequence's first row, then R. On the host they are checked. On the GPU they
            cost no upload and suit CUDA graphs, but are only clamped.
        context_length: L, the steps in a window.
        context_start: The window's first step, relative to its own. By default it is centred.
        padding_weight: What stands outside a sequence, in place of zeros: `max(0, -start)` rows
            for the steps before it, then `max(0, start + L - 1)` for the steps after it.
    """
    check_tensor("x", x, dims=3 if offsets is None else 2)
    start = _checked_start(context_length, context_start)
    features = x.shape[-1]
    if padding_weight is not None:
        check_tensor("padding_weight", padding_weight)
        check_same_device("padding_weight", padding_weight, x)
        shape = (_padding_rows(context_length, start), features)
        if padding_weight.shape != shape:
            raise ArgumentError(
                f"padding_weight must have shape {shape}, got {tuple(padding_weight.shape)}"
            )
        padding_weight = padding_weight.to(x.dtype)

    if offsets is None:
        packed, bounds = x.flatten(0, 1), torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    else:
        packed, bounds = x, offsets_for(x, offsets)
    args = (packed, padding_weight, bounds, context_length, start)
    out = apply(_Function, _op, *args) if uses_kernels(x) else reference(*args)
    return out.unflatten(0, x.shape[:2]) if offsets is None else out


class ContextProjection(nn.Module):
    """`context_projection` as a layer. Trainable padding is `padding_weight`, zeros at first."""

    def __init__(
        self,
        features: int,
        context_length: int,
        context_start: int | None = None,
        trainable_padding: bool = False,
    ) -> None:
        super().__init__()
        check_int("features", features, least=1)
        self.features = int(features)
        self.context_start = int(_checked_start(context_length, context_start))
        self.context_length = int(context_length)
        rows = _padding_rows(self.context_length, self.context_start)
        if trainable_padding and rows == 0:
            raise ArgumentError(
                "trainable_padding=True needs a window that can leave the sequence, "
                "got context_length=1 and context_start=0"
            )
        weight = nn.Parameter(torch.zeros(rows, features)) if trainable_padding else None
        self.padding_weight: nn.Parameter | None
        self.register_parameter("padding_weight", weight)

    def forward(self, x: Tensor, offsets: Offsets | None = None) -> Tensor:
        check_tensor("x", x, dims=3 if offsets is None else 2)
        if x.shape[-1] != self.features:
            raise ArgumentError(f"x must have {self.features} features, got shape {tuple(x.shape)}")
        return context_projection(
            x, offsets, self.context_length, self.context_start, self.padding_weight
        )

    def extra_repr(self) -> str:
        return (
            f"{self.features}, {self.context_length}, context_start={self.context_start}, "
            f"trainable_padding={self.padding_weight is not None}"
        )
