import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from tsm import TSMError
from tsm.data import BatchTransform, collate, workers
from tsm.data.augmentation import View
from tsm.data.batch import Clip
from tsm.data.workers import allowed_cpus, default_workers, map_unordered
from tsm.video.threads import in_threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_cpus_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert allowed_cpus(tmp_path) == expected


@pytest.fixture
def small_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=6000, free=6000))


def test_little_shared_memory_means_fewer_workers(small_shared_memory, monkeypatch, caplog):
    monkeypatch.setattr(workers, "allowed_cpus", lambda: 9)
    assert default_workers(batches=100, batch_bytes=10) == 8 and not caplog.text
    assert default_workers(batches=100, batch_bytes=1000) == 2 and "--shm-size" in caplog.text


def test_a_batch_that_does_not_fit_names_the_remedy(small_shared_memory):
    clips = [Clip(torch.zeros(1, 50, 50, 3, dtype=torch.uint8), View(0, 0, 50, 50), 8)]
    (batch,) = DataLoader(clips, collate_fn=collate, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(TSMError, match=r"no room.*--shm-size.*--data.workers"):
        BatchTransform("cpu")(batch)


def test_a_killed_worker_is_explained():
    with pytest.raises(TSMError, match="worker process died"):
        list(map_unordered(signal.raise_signal, [signal.SIGKILL] * 2, workers=1))


def test_a_stopped_worker_ends_though_nobody_takes_its_large_results():
    before = set(multiprocessing.active_children())
    results = map_unordered(bytes, [10**6] * 4, workers=1)
    next(results)
    (worker,) = set(multiprocessing.active_children()) - before
    time.sleep(0.2)  # for it to fill the pipe
    worker.terminate()
    worker.join(20)
    assert worker.exitcode == 0


def count_to(reader, number):
    yield from range(1, number + 1)
    if number == 4:
        raise KeyError(number)


def test_threads_keep_the_order_pass_errors_on_and_end_when_left():
    before = set(threading.enumerate())
    counted = partial(in_threads, count_to, nullcontext, threads=2, ahead=1)
    assert list(counted([3, 0, 5, 1])) == [1, 2, 3, 1, 2, 3, 4, 5, 1]
    with pytest.raises(KeyError):
        list(counted([4, 10**9]))
    next(counted([10**9] * 5))
    assert set(threading.enumerate()) <= before


def test_threads_end_at_whichever_line_an_interrupt_strikes():
    def take_all(lines):
        def interrupt(frame, event, _):
            if event == "line" and next(lines) == 0:
                raise KeyboardInterrupt
            return interrupt

        results = in_threads(count_to, nullcontext, [3] * 6, threads=2, ahead=1)
        next(results)
        with suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            for _ in range(12):
                next(results)
            sys.settrace(None)
        results.close()

    before = set(threading.enumerate())
    for line in range(100):
        (taker := threading.Thread(target=take_all, args=[count(-line)], daemon=True)).start()
        taker.join(20)
        assert set(threading.enumerate()) <= before
