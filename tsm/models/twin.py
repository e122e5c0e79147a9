"""Copies of a module that cost no memory, since they share its weights."""

import copy
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def twin(module: Module) -> Module:
    """In evaluation mode, with modules of its own. Weights, hooks and the rest are shared."""
    shared = {
        id(value): value
        for part in module.modules()
        for name, value in vars(part).items()
        if name != "_modules" and not callable(value)
    }
    (evaluated := copy.deepcopy(module, shared)).eval()
    return evaluated


def evaluating(module: Module) -> Module:
    """Switching the mode of `module` itself would disturb the other threads that run it."""
    return twin(module) if any(part.training for part in module.modules()) else module
