"""Argument checks that the ops share. They run before a device is chosen, so all devices agree."""

from numbers import Integral

import torch
from torch import Tensor

from tsm.errors import ArgumentError, ArgumentTypeError

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LARGEST = 2**48  # beyond any tensor's size, and safe to add up in 64 bits


def check_tensor(name: str, value: object, dims: int | None = None) -> None:
    """A floating tensor, with `dims` dimensions if that is given."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise ArgumentTypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}"
        )
    if dims is not None and value.dim() != dims:
        raise ArgumentError(f"{name} must have {dims} dimensions, got shape {tuple(value.shape)}")


def check_int(name: str, value: object, least: int | None = None) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
    if type(value) is int and not -LARGEST < value < LARGEST:
        raise ArgumentError(f"{name} must be smaller than 2^48, got {value}")
    if least is not None and value < least:
        raise ArgumentError(f"{name} must be at least {least}, got {value}")


def check_same_device(name: str, value: Tensor, x: Tensor) -> None:
    if value.device != x.device:
        raise ArgumentError(f"{name} must be on x's device, {x.device}, got {value.device}")
