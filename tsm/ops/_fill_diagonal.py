"""A copy of a tensor with one diagonal replaced."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.ops._checks import check_int, check_same_device
from tsm.ops._dispatch import apply, define, uses_kernels
from tsm.ops._runtime import (
    PACK_BYTES,
    THREADS,
    WORDS,
    Kernel,
    ceil_div,
    divisor_fields,
    pack_width,
    pack_widths,
    struct,
)

Number = bool | int | float | complex

_WORDS = {**WORDS, 16: "Pack<unsigned long long, 2>"}
_KERNEL = Kernel(
    "fill_diagonal",
    "fill_diagonal",
    [(word, pack, "false") for size, word in _WORDS.items() for pack in pack_widths(size)]
    + [(word, PACK_BYTES // size, "true") for size, word in _WORDS.items()],
)


def _diagonal_shape(x: Tensor, offset: int, dim1: int, dim2: int) -> tuple[int, ...]:
    others = [size for dim, size in enumerate(x.shape) if dim not in (dim1, dim2)]
    return (*others, min(x.shape[dim1] + min(offset, 0), x.shape[dim2] - max(offset, 0)))


def reference(x: Tensor, y: Tensor | Number, offset: int, dim1: int, dim2: int) -> Tensor:
    if isinstance(y, Tensor):
        steps, skipped = y.shape[-1], max(-offset, 0)
        by_row = nn.functional.pad(y, (skipped, x.shape[dim1] - skipped - steps))[..., None]
    else:
        by_row = x.new_full((), y)
    row = torch.arange(x.shape[dim1], device=x.device)[:, None]
    column = torch.arange(x.shape[dim2], device=x.device)
    filled = torch.where(column == row + offset, by_row, x.movedim((dim1, dim2), (-2, -1)))
    return torch.empty_like(x).copy_(filled.movedim((-2, -1), (dim1, dim2)))


def _allocate(
    x: Tensor, y: Tensor | None, value: Number, keep: bool, offset: int, dim1: int, dim2: int
) -> tuple[Tensor, Tensor]:
    """The result, and the elements that it replaces if they are to be kept."""
    if not keep:
        return torch.empty_like(x), x.new_empty(0)
    out = torch.empty_like(x)
    shape = _diagonal_shape(x, offset, dim1, dim2)
    order = _diagonal_order(out, dim1, dim2)
    return out, torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _memory_order(x: Tensor) -> list[int]:
    strides = x.stride()
    return sorted(range(x.dim()), key=lambda dim: -strides[dim])


def _diagonal_order(x: Tensor, dim1: int, dim2: int) -> list[int]:
    """The diagonal's dimensions in the order that x has them in memory, then its steps."""
    others = [dim for dim in _memory_order(x) if dim not in (dim1, dim2)]
    return [dim - (dim > dim1) - (dim > dim2) for dim in others] + [x.dim() - 2]


def _launch(
    x: Tensor, y: Tensor | None, value: Number, keep: bool, offset: int, dim1: int, dim2: int
) -> tuple[Tensor, Tensor]:
    out, replaced = _allocate(x, y, value, keep, offset, dim1, dim2)
    if out.numel() == 0:
        return out, replaced
    if x.stride() != out.stride():
        x = torch.empty_like(out).copy_(x)
    order = _memory_order(out)
    sizes = [x.shape[dim] for dim in order]
    row, column = sorted((order.index(dim1), order.index(dim2)))
    outers, middles = math.prod(sizes[:row]), math.prod(sizes[row + 1 : column])
    inners, steps = math.prod(sizes[column + 1 :]), _diagonal_shape(x, offset, dim1, dim2)[-1]
    if y is not None:
        y = y.permute(_diagonal_order(out, dim1, dim2)).reshape(outers, middles, inners, steps)
    raw = torch.tensor([value], dtype=x.dtype, device="cpu").view(torch.uint8).numpy()
    bits = int.from_bytes(raw.tobytes(), "little")
    pack = pack_width(x, x.numel())
    within_lines = pack_width(x, sizes[column]) * x.itemsize == PACK_BYTES
    single = "true" if within_lines and inners == 1 else "false"
    diagonal = struct(
        *divisor_fields(sizes[column] * inners, middles, sizes[row]),
        *(inners, offset if order[row] == dim1 else -offset, steps),
        *((0, 0, 0, 0) if y is None else y.stride()),
        *(bits % 2**64, bits >> 64),
    )
    _KERNEL.launch(
        (_WORDS[x.itemsize], pack, single),
        ceil_div(x.numel() // pack, THREADS),
        *(x, y, out, replaced if keep else None, x.numel() // pack, diagonal),
        extent=max(x.numel(), 0 if y is None else y.untyped_storage().nbytes() // y.itemsize),
    )
    return out, replaced


_op = define(
    "fill_diagonal(Tensor x, Tensor? y, Scalar value, bool keep, SymInt offset, int dim1, "
    "int dim2) -> (Tensor, Tensor)",
    _launch,
    _allocate,
)


class _Function(torch.autograd.Function):
    """Exchanging elements between two tensors is its own adjoint."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor | None, value: Number, keep: bool, *diagonal: int
    ) -> tuple[Tensor, Tensor]:
        ctx.keep, ctx.diagonal = keep, diagonal
        return _op(x, y, value, keep, *diagonal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_replaced: Tensor) -> tuple[Tensor | None, ...]:
        keep = ctx.needs_input_grad[1]
        incoming = grad_replaced if ctx.keep else None
        grad_x, grad_y = apply(_Function, _op, grad, incoming, 0, keep, *ctx.diagonal)
        return grad_x, grad_y if keep else None, None, None, None, None, None


def _checked_tensor(y: Tensor, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    check_same_device("y", y, x)
    castable = x.is_complex() and y.is_complex()
    castable |= y.is_floating_point() and (x.is_floating_point() or x.is_complex())
    if y.dtype != x.dtype and not castable:
        raise ArgumentTypeError(f"y must have x's dtype, {x.dtype}, got {y.dtype}")
    trailing = zip(reversed(y.shape), reversed(shape), strict=False)
    if y.dim() > len(shape) or any(size != wanted and size != 1 for size, wanted in trailing):
        raise ArgumentError(
            f"y must broadcast to the diagonal's shape {shape}, got shape {tuple(y.shape)}"
        )
    return y.to(x.dtype).expand(shape)


def _check_number(y: object, dtype: torch.dtype) -> None:
    inexact = dtype.is_floating_point or dtype.is_complex
    kinds = (int, float, complex) if dtype.is_complex else (int, float) if inexact else (int,)
    if not isinstance(y, kinds):
        raise ArgumentTypeError(f"y must be a tensor or a number that {dtype} holds, got {y!r}")
    if inexact:
        parts = (y.real, y.imag) if isinstance(y, complex) else (y,)
        fits = not any(torch.finfo(dtype).max < abs(part) < math.inf for part in parts)
    else:
        fits = y in (0, 1) if dtype == torch.bool else _holds(torch.iinfo(dtype), y)
    if not fits:
        raise ArgumentError(f"y must be within the range of {dtype}, got {y}")


def _holds(limits: torch.iinfo, number: Any) -> bool:
    return limits.min <= number <= limits.max


def fill_diagonal(
    x: Tensor, y: Tensor | Number, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """Returns a copy of x in which `diagonal(offset, dim1, dim2)` is y.

    Args:
        x: Two or more dimensions of any dtype: floating, complex, integer or bool.
        y: A number, or a tensor that broadcasts to the shape of that diagonal.
    """
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"x must be a tensor, got {type(x).__name__}")
    if x.dim() < 2:
        raise ArgumentError(f"x must have 2 or more dimensions, got shape {tuple(x.shape)}")
    check_int("offset", offset)
    for name, dim in (("dim1", dim1), ("dim2", dim2)):
        check_int(name, dim)
        if not -x.dim() <= dim < x.dim():
            raise ArgumentError(f"{name} must be one of x's {x.dim()} dimensions, got {dim}")
    if (dim1 - dim2) % x.dim() == 0:
        raise ArgumentError(f"dim1 and dim2 must be different dimensions, got {dim1} and {dim2}")
    diagonal = (offset, dim1 % x.dim(), dim2 % x.dim())
    shape = _diagonal_shape(x, *diagonal)
    if shape[-1] < 0:
        raise ArgumentError(
            f"offset must be from {-x.shape[dim1]} to {x.shape[dim2]}, got {offset}"
        )

    if isinstance(y, Tensor):
        y = _checked_tensor(y, x, shape)
    else:
        _check_number(y, x.dtype)
    if not uses_kernels(x):
        return reference(x, y, *diagonal)
    fill = (y, 0) if isinstance(y, Tensor) else (None, y)
    return apply(_Function, _op, x, *fill, False, *diagonal)[0]


class FillDiagonal(nn.Module):
    """`fill_diagonal` as a layer. It has no parameters."""

    def __init__(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> None:
        super().__init__()
        for name, value in (("offset", offset), ("dim1", dim1), ("dim2", dim2)):
            check_int(name, value)
        self.offset, self.dim1, self.dim2 = int(offset), int(dim1), int(dim2)

    def forward(self, x: Tensor, y: Tensor | Number) -> Tensor:
        return fill_diagonal(x, y, self.offset, self.dim1, self.dim2)

    def extra_repr(self) -> str:
        return f"offset={self.offset}, dim1={self.dim1}, dim2={self.dim2}"
