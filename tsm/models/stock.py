"""Tells whether a module runs anybody's own code, which a fast path must never bypass."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

LIBRARIES = ("timm", "torch", "tsm")


def has_global_hooks() -> bool:
    return torch_module._has_any_global_hook()


def is_bare(module: nn.Module) -> bool:
    """Whether calling it runs a `forward` of torch's, timm's or ours, and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or "_conv_forward" in module.__dict__
        or not is_library_code(type(module).forward)
    )


def is_bare_throughout(model: nn.Module) -> bool:
    return not has_global_hooks() and all(map(is_bare, model.modules()))


def is_stock(model: nn.Module) -> bool:
    """Whether it may be copied or replayed. A subclass may bring code other than a `forward`."""
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    return packages <= set(LIBRARIES) and is_bare_throughout(model)


def is_library_method(method: Any) -> bool:
    """Whether nobody has replaced it, on its object or on the class."""
    return is_library_code(getattr(method, "__func__", None))


@functools.lru_cache(maxsize=256)
def is_library_code(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    is_decorated = hasattr(function, "__wrapped__")  # as by torch.no_grad, whose home is torch
    return home.partition(".")[0] in LIBRARIES and not is_decorated
