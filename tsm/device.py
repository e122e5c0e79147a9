"""Chooses where, and in what precision, a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tsm.config import Precision
from tsm.errors import ArgumentError, TSMError

_TOO_SMALL = "Kernel size can't be greater than actual input size", "Output size is too small"


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Checks that `device` is present. None and "auto" mean CUDA, else MPS, else the CPU."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if device is None or device == "auto":
        return torch.device(next(kind for kind, count in counts.items() if count))
    present = [f"{kind}:{index}" for kind, count in counts.items() for index in range(count)]
    if str(device) not in present and f"{device}:0" not in present:
        choices = ", ".join(present).replace("cpu:0", "cpu")
        raise ArgumentError(
            f"device '{device}' is not present; choose from auto, {choices}, or run `tsm doctor`"
        )
    return torch.device(device)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """The dtype for autocast; float32 means none."""
    if precision != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]
    if device.type != "cuda":
        return torch.float32
    # Cards before Ampere only emulate bfloat16, slowly.
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def choose_inference_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Without gradients fp16 has range enough, and is both finer and faster than bf16."""
    return choose_dtype(
        "fp16" if (precision, device.type) == ("auto", "cuda") else precision, device
    )


def as_current(device: torch.device) -> torch.cuda.device:
    """Makes a GPU this thread's current one, which is where NVDEC decodes."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def place(model: torch.nn.Module, device: torch.device) -> None:
    """Moves `model` to `device`, in the layout that is fastest there."""
    model.to(device)
    if device.type == "cuda":
        # Module.to(memory_format=channels_last) would fail on a module that has a Conv3d.
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "CPUAllocator" not in str(error):
            raise
        raise TSMError(f"the device ran out of memory; {remedy}") from None


@contextmanager
def explaining_small_frames() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _TOO_SMALL):
            raise
        raise TSMError(
            "the frames are too small for this network, whose layers shrink them to nothing; "
            "give a larger data.size or eval.size"
        ) from None
