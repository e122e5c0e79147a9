import time

import pytest
import torch

from tsm.training import waiting


@pytest.fixture
def epoch(monkeypatch):
    """Runs batches on a clock that only their arrival and their steps advance."""
    clock = [0.0]
    monkeypatch.setattr(waiting, "perf_counter", lambda: clock[0])

    def epoch(meter, delays, step):
        def batches():
            for delay in delays:
                clock[0] += delay
                yield delay

        for _ in meter.watch(batches()):
            clock[0] += step
        return meter.share

    return epoch


def test_advice_comes_once_and_only_past_a_fifth(epoch, capsys):
    meter = waiting.WaitMeter(torch.device("cpu"), "Prepare.")
    assert epoch(meter, [30, 1, 1], step=9) == pytest.approx(0.1)
    assert capsys.readouterr().err == ""
    assert epoch(meter, [1, 1], step=3) == epoch(meter, [1], step=3) == pytest.approx(0.25)
    assert capsys.readouterr().err == "Training waits for data 25% of the time. Prepare.\n"


def test_advice_does_not_wait_for_the_end_of_a_long_epoch(epoch, capsys):
    meter = waiting.WaitMeter(torch.device("cpu"), "Prepare.")
    assert epoch(meter, [9] * 10 + [0] * 1000, step=1) < 0.1
    assert "Prepare." in capsys.readouterr().err


@pytest.mark.gpu
def test_a_host_that_blocks_while_the_gpu_works_is_no_wait():
    def share(blocks_until_idle):
        def batches():
            for _ in range(4):
                if blocks_until_idle:
                    torch.cuda.synchronize()
                time.sleep(0.02)
                yield None

        meter = waiting.WaitMeter(torch.device("cuda"), "")
        for _ in meter.watch(batches()):
            torch.cuda._sleep(200_000_000)
        return meter.share

    assert 0 <= share(False) < share(True) < 1
