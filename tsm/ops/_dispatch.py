"""Makes a kernel launcher a torch op, and chooses between that op and its reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tsm.ops._runtime import has_cupy

_LIBRARY = torch.library.Library("tsm", "FRAGMENT")


def define(schema: str, launch: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """Registers a CUDA op. `allocate` makes its outputs, which is all that torch.compile needs.

    Gradients come from an `autograd.Function` around the op: `torch.library.custom_op` would
    double the host time of a call.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, launch, "CUDA")
    torch.library.register_fake(f"tsm::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.tsm, name).default


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda and has_cupy()


def uses_kernels(x: Tensor) -> bool:
    """Exporters and torch.func get the reference, because they understand only standard ops."""
    if torch.compiler.is_dynamo_compiling():  # older torch claims to be exporting here too
        return has_kernels(x)
    return (
        not torch.compiler.is_exporting()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and has_kernels(x)
    )


def apply(function: type[torch.autograd.Function], op: Any, *args: Any) -> Any:
    """Calls an op through its autograd function, or directly when nothing is being recorded."""
    return function.apply(*args) if torch.is_grad_enabled() else op(*args)


def memory_format_of(x: Tensor) -> torch.memory_format:
    """The format of an [N, C, H, W] tensor, or of the tensor that it was sliced from."""
    if not x.is_contiguous() and 0 < x.stride(1) < max(x.stride(2), x.stride(3)):
        return torch.channels_last
    return torch.contiguous_format
