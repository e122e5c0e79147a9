"""Shortens the seconds before a command can begin, most of which go into imports."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# A thread waits this long for the interpreter after each call that it makes. Python's is 5 ms.
_SWITCH_SECONDS = 2e-4


@contextmanager
def starting(device: str | None, is_onnx: bool = False) -> Iterator[None]:
    """For importing in. Meanwhile a thread starts CUDA, which hardly needs the interpreter.

    Imports make a million objects and no garbage, so the collector need not look at them. timm
    comes last, so that a thread that the block has started works through its import too.
    """
    if "torch" in sys.modules:  # in somebody's program, whose collector is not ours to change
        yield
        return
    gc.disable()
    try:
        import torch  # noqa: F401

        with _waking_gpu("cpu" if is_onnx else device or "auto"):
            yield
            if not is_onnx:
                import timm  # noqa: F401
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton would report its objects as leaks
        gc.enable()


@contextmanager
def _waking_gpu(device: str) -> Iterator[None]:
    interval, is_due = sys.getswitchinterval(), threading.Event()
    (thread := threading.Thread(target=_wake_gpu, args=(device, is_due))).start()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        is_due.set()
        thread.join()  # before any worker is forked


def _wake_gpu(device: str, is_due: threading.Event) -> None:
    import torch

    with suppress(RuntimeError):  # for the command itself to meet and explain
        is_alone = "LOCAL_RANK" not in os.environ  # torchrun's processes have yet to choose
        if is_alone and device.startswith(("auto", "cuda")) and torch.cuda.is_available():
            for _ in _rehearsal(device.replace("auto", "cuda")):
                if is_due.is_set():
                    break


def _rehearsal(device: str) -> Iterator[object]:
    """A kernel takes up to tens of milliseconds to load, on its first use.

    These are the ones that run, check and fold a ResNet. It may be cut short at any step.
    """
    import torch

    yield (x := torch.ones(8, 512, device=device))
    yield torch.nn.functional.linear(x[:1], x, x[0, :8])
    for channels, side in (64, 56), (128, 28), (256, 14), (512, 7):
        frames, weight = (
            x.new_zeros(shape, dtype=torch.half).to(memory_format=torch.channels_last)
            for shape in [(8, channels, side, side), (channels, channels, 3, 3)]
        )
        settings = weight.new_zeros(channels), (1, 1), (1, 1), (1, 1), 1
        yield torch.cudnn_convolution_add_relu(frames, weight, frames, 1, *settings)
    yield torch.stack(torch._foreach_norm([x, x], 1))
    yield (x + 1).rsqrt() * x
    yield x.half().isfinite().all()
    yield x.mean(0)
