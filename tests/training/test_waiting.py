import time

import pytest
import torch

from tsm import stopwatch
from tsm.training import waiting


@pytest.fixture
def clock(monkeypatch):
    """Only the arrival of batches and their steps advance it."""
    clock = [0.0]
    for module in waiting, stopwatch:
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    return clock


@pytest.fixture
def meter(clock):
    with stopwatch.timing() as running:
        yield waiting.WaitMeter(torch.device("cpu"), running, "Prepare.")


def spend(clock, watch, name, delays, step):
    def batches():
        for delay in delays:
            clock[0] += delay
            yield delay

    with stopwatch.phase(name):
        for _ in watch(batches()):
            clock[0] += step


def test_every_second_is_accounted_for(clock, meter):
    clock[0] += 4
    spend(clock, meter.watch, "training", [30, 1, 1], step=9)
    spend(clock, stopwatch.waited_for, "validation", [2, 2], step=1)
    seconds = {"start-up": 4 + 9, "training": 18, "waiting for data": 36, "validation": 2}
    assert meter._stopwatch.seconds() == seconds and sum(seconds.values()) == clock[0]


def test_advice_comes_once_and_only_past_a_fifth_with_validation(clock, meter, capsys):
    spend(clock, meter.watch, "training", [6, 1, 1], step=20)
    meter.judge()
    assert capsys.readouterr().err == ""
    spend(clock, stopwatch.waited_for, "validation", [6], step=2)
    meter.judge()
    meter.judge()
    assert capsys.readouterr().err == "Training waits for data 25% of the time. Prepare.\n"


def test_advice_does_not_wait_for_the_end_of_a_long_epoch(clock, meter, capsys):
    spend(clock, meter.watch, "training", [9] * 10 + [0] * 1000, step=1)
    assert "Prepare." in capsys.readouterr().err


@pytest.mark.gpu
def test_a_host_that_blocks_while_the_gpu_works_is_no_wait():
    def waited(blocks_until_idle):
        def batches():
            for _ in range(4):
                if blocks_until_idle:
                    torch.cuda.synchronize()
                time.sleep(0.02)
                yield None

        meter = waiting.WaitMeter(torch.device("cuda"), running := stopwatch.Stopwatch(), "")
        for _ in meter.watch(batches()):
            torch.cuda._sleep(200_000_000)
        return running.seconds()["waiting for data"]

    assert 0 <= waited(False) < waited(True) < 1
