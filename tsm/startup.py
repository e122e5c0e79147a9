"""Shortens the seconds before a command can begin, most of which go into imports."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def starting(device: str | None, is_onnx: bool = False) -> Iterator[None]:
    """For importing in. Meanwhile a thread starts CUDA, which hardly needs the interpreter.

    Imports make a million objects and no garbage, so the collector need not look at them.
    """
    if "torch" in sys.modules:  # in somebody's program, whose collector is not ours to change
        yield
        return
    gc.disable()
    try:
        import torch  # noqa: F401

        device = "cpu" if is_onnx else device or "auto"
        (thread := threading.Thread(target=_wake_gpu, args=(device,))).start()
        try:
            if not is_onnx:
                import timm  # noqa: F401
            yield
        finally:
            thread.join()  # before any worker is forked
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton would report its objects as leaks
        gc.enable()


def _wake_gpu(device: str) -> None:
    import torch

    with suppress(RuntimeError):  # for the command itself to meet and explain
        is_alone = "LOCAL_RANK" not in os.environ  # torchrun's processes have yet to choose
        if is_alone and device.startswith(("auto", "cuda")) and torch.cuda.is_available():
            x = torch.zeros(8, 8, 8, 8, dtype=torch.half, device=device.replace("auto", "cuda"))
            torch.conv2d(x, x[..., :3, :3].contiguous(memory_format=torch.channels_last))
            torch.nn.functional.linear(x[0, 0].float(), x[0, 0].float(), x[0, 0, 0].float())
