import subprocess
import sys
import threading

import pytest
import torch

from tsm import startup

PROGRAM = """
import gc, sys, threading
from tsm.startup import starting

before = sys.getswitchinterval()
with starting("cpu"):
    assert "torch" in sys.modules and "timm" not in sys.modules
    assert sys.getswitchinterval() < before and not gc.isenabled()
assert "timm" in sys.modules and threading.active_count() == 1
assert sys.getswitchinterval() == before and gc.isenabled()
"""


def test_timm_comes_last_and_the_interpreter_is_left_as_it_was():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_every_step_of_the_rehearsal_runs_and_draws_no_random_numbers(device, monkeypatch):
    def plain(x, weight, skip, alpha, *settings):
        return torch.conv2d(x[:1].float(), weight.float(), settings[0].float(), *settings[1:])

    if device == "cpu":
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", plain)
    state = (torch if device == "cpu" else torch.cuda).get_rng_state
    before = state()
    assert {step.device.type for step in startup._rehearsal(device)} == {device}
    assert torch.equal(state(), before)


@pytest.mark.parametrize("fails", [False, True])
def test_the_rehearsal_ends_quietly_with_the_imports_or_at_a_fault(fails, monkeypatch):
    is_due, steps = threading.Event(), []

    def rehearsal(device):
        yield steps.append(device)
        if fails:
            raise RuntimeError("CUDA error: out of memory")
        yield is_due.set()
        yield steps.append("too late")

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(startup, "_rehearsal", rehearsal)
    startup._wake_gpu("auto", is_due)
    assert steps == ["cuda"]
