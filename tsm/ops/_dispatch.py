"""Makes a kernel launcher a torch op, and chooses between that op and its reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tsm.ops._runtime import has_cupy

_LIBRARY = torch.library.Library("tsm", "FRAGMENT")


def define(
    schema: str, launch: Callable[..., Any], allocate: Callable[..., Any], device: str = "CUDA"
) -> Any:
    """Registers an op. `allocate` makes its outputs, which is all that torch.compile needs.

    Gradients come from an `autograd.Function` around the op: `torch.library.custom_op` would
    double the host time of a call.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, launch, device)
    torch.library.register_fake(f"tsm::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.tsm, name).default


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda and has_cupy()


def is_exporting() -> bool:
    if torch.compiler.is_dynamo_compiling():  # where older torch claims to be exporting too
        return False
    return torch.compiler.is_exporting() or torch._C._is_tracing()


def needs_standard_ops() -> bool:
    """Exporters, torch.func and forward-mode AD understand nothing else, and get the references."""
    return (
        is_exporting()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def uses_kernels(x: Tensor) -> bool:
    return has_kernels(x) and not needs_standard_ops()


def can_launch_directly(x: Tensor) -> bool:
    """Whether torch's dispatcher, a quarter of a small call's time, has nothing to do for x."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or (x.requires_grad and torch.is_grad_enabled())
        or torch.overrides.has_torch_function_unary(x)
        or torch._C._len_torch_dispatch_stack()
        or x.is_neg()
        or x._is_zerotensor()
    )


def apply(function: type[torch.autograd.Function], op: Any, *args: Any) -> Any:
    """Calls an op through its autograd function, or directly when there is nothing to record."""
    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                return function.apply(*args)
    return op(*args)


def memory_format_of(x: Tensor) -> torch.memory_format:
    """The format of an [N, C, H, W] tensor, or of the tensor that it was sliced from."""
    if not x.is_contiguous() and 0 < x.stride(1) < max(x.stride(2), x.stride(3)):
        return torch.channels_last
    return torch.contiguous_format
