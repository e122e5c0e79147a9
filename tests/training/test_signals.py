"""Signals to a whole process group, as a terminal or a scheduler sends them."""

import multiprocessing
import os
import signal
import sys

import pytest
from torch.utils.data import DataLoader

from tests.toys import write_colours
from tests.training.runs import signal_group, train
from tests.training.test_resuming import CHECKPOINT, exit_status
from tsm import progress
from tsm.data.workers import start_steadfast
from tsm.training.checkpoint import read_checkpoint
from tsm.training.stopping import deferred_signals

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")

SETTINGS = {"train__epochs": 2, "train__batch_size": 5, "data__val_fraction": 0, "data__workers": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"))


def lead_group(method):
    os.setsid()
    multiprocessing.set_start_method(method, force=True)


def place(run):
    state = read_checkpoint(run / CHECKPOINT)
    return len(state["metrics"]["epochs"]), state["steps"]


def read_through_signals(method):
    lead_group(method)
    batches = start_steadfast(DataLoader(range(12), num_workers=1))
    for number in range(12):  # the first reaches the worker as it starts
        with deferred_signals():
            signal_group(["TERM", "HUP", "INT"][number % 3])
            assert next(batches) == number
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    (worker,) = multiprocessing.active_children()
    worker.terminate()
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_obey_only_their_parent(method):
    assert exit_status(read_through_signals, method) == 0


def terminate_under_a_fork_server(data, out):
    lead_group("forkserver")
    start = DataLoader.__iter__
    # While the run waits for its first batch, so that it needs the worker after the signal.
    DataLoader.__iter__ = lambda loader: (start(loader), signal_group("TERM"))[0]
    train(data, out, **SETTINGS)


def test_sigterm_saves_the_run_under_a_fork_server(data, tmp_path):
    assert exit_status(terminate_under_a_fork_server, data, tmp_path) == 143
    assert place(tmp_path) == (0, 1)


def hang_up(data, out, line, handler, batch):
    lead_group("fork")
    signal.signal(signal.SIGHUP, handler)
    os.environ["TERM"], progress.REDRAW_SECONDS = "xterm", 0
    far_end, near_end = os.openpty() if line == "terminal" else os.pipe()
    os.dup2(near_end, sys.stderr.fileno())
    os.register_at_fork(after_in_child=lambda: os.close(far_end))

    def drop():
        os.close(far_end)
        signal_group("HUP")

    train(data, out, at_batch=(batch, drop), **SETTINGS)


@pytest.mark.parametrize(
    ("line", "handler", "batch", "status", "saved"),
    [
        ("terminal", signal.SIG_DFL, 2, 129, (0, 2)),
        ("pipe", signal.SIG_DFL, 3, 129, (1, 0)),
        ("terminal", signal.SIG_IGN, 2, 0, (2, 0)),  # nohup
    ],
)
def test_a_dropped_connection_loses_nothing(data, tmp_path, line, handler, batch, status, saved):
    assert exit_status(hang_up, data, tmp_path, line, handler, batch) == status
    assert place(tmp_path) == saved
