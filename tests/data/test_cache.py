import json
import os
import shutil
import signal
import threading
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch

import tsm
from tests.toys import ColourModel, write_colours
from tests.training.runs import train
from tsm import files
from tsm.cache_folder import copies_in
from tsm.checkpoints.model_file import load_model
from tsm.cli import main
from tsm.data import cache, open_video
from tsm.data.preprocessing import Preprocessing
from tsm.training import caching
from tsm.video import video as video_module
from tsm.video.prepared_video import Encoding

STEPS = Preprocessing(num_segments=2, size=16, crop_scale=1, mean=[0] * 3, std=[1] * 3)


def write_recording(path, frames=240, seed=0):
    """Eight seconds of H.264, with B-frames and a key frame every second."""
    rng = np.random.default_rng(seed)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "h264", 30, {"g": "30", "sc_threshold": "0"}, width=64, height=48
        )
        for _ in range(frames):
            pixels = rng.integers(256, size=(6, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def source(tmp_path):
    return write_recording(tmp_path / "day.mp4")


def filled(source, spans=((1, 3), (5, 6)), limit=1e9, workers=0):
    frames = cache.Cache(source.parent / "cache", {source: cache.Needs([*spans], 0, STEPS)})
    frames.fill(open_video, limit, workers)
    return frames


def never(path):
    raise AssertionError("the source was opened")


def spans_of(video):
    return video.read([*video.frames_between(1, 3), *video.frames_between(5, 6)])


def test_the_needed_stretches_are_decoded_once_for_later_runs_too(source, capsys):
    video = filled(source, workers=3).open(source, never)
    assert "once, into" in capsys.readouterr().err
    assert spans_of(video).shape == (90, 16, 21, 3) and video.duration == 8
    with pytest.raises(AssertionError, match="was opened"):
        video.read([0])
    again = cache.Cache(source.parent / "cache", filled(source)._needs)
    again.fill(never, 1e9, 0)
    assert torch.equal(spans_of(again.open(source, never)), spans_of(video))


@pytest.mark.parametrize(
    "mishap", ["no room", "little room", "full disk", "a file", "damage", "emptied"]
)
def test_frames_are_the_same_whatever_becomes_of_the_cache(mishap, source, monkeypatch):
    expected, folder = spans_of(filled(source).open(source, never)), source.parent / "cache"
    ((copy, size),) = copies_in(folder).items()
    if mishap == "damage":
        copy.write_bytes(bytes(1000) + copy.read_bytes()[1000:])
    elif mishap != "emptied":
        shutil.rmtree(folder)
    if mishap == "a file":
        folder.touch()
    if mishap == "full disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    limit = {"no room": 0, "little room": size // 2}.get(mishap, 1e9)
    video = filled(source, limit=limit).open(source, open_video)
    if mishap == "emptied":
        assert tsm.clear_cache(folder) == size
    assert torch.equal(spans_of(video), expected)
    assert bool(copies_in(folder)) == (mishap in ("little room", "damage"))
    assert sum(copies_in(folder).values()) <= limit
    if mishap == "little room":
        assert torch.equal(spans_of(filled(source).open(source, never)), expected)


def test_a_changed_source_is_noticed_and_the_old_copy_makes_room(source):
    before, status = spans_of(filled(source).open(source, never)), source.stat()
    (size,) = copies_in(source.parent / "cache").values()
    write_recording(source, seed=1)
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not torch.equal(spans_of(filled(source, limit=1.5 * size).open(source, never)), before)
    assert len(copies_in(source.parent / "cache")) == 1


def test_a_second_run_waits_for_the_first_and_a_killed_one_leaves_nothing(source, monkeypatch):
    (folder := source.parent / "cache").mkdir()
    waits = threading.Event()
    monkeypatch.setattr(cache, "say", lambda message: "Waiting" in message and waits.set())
    with files.locked(folder):
        (second := threading.Thread(target=filled, args=(source,))).start()
        assert waits.wait(30) and not copies_in(folder)
        (folder / ".tsm-0.partial").touch()
    second.join()
    assert list(folder.iterdir()) == list(copies_in(folder)) != []


def test_the_command_empties_the_cache_and_nothing_else(source, capsys):
    (mine := filled(source).folder / "mine.mp4.frames").touch()
    assert main(["cache", "--data.cache", str(mine.parent)]) == 0
    assert "of 1 video(s)" in capsys.readouterr().out
    assert main(["cache", "--clear", "--data.cache", str(mine.parent)]) == 0
    assert list(mine.parent.iterdir()) == [mine]


def test_threads_give_the_frames_that_one_does(source, monkeypatch):
    monkeypatch.setattr(video_module, "THREADED_EFFORT", 0)
    one, many, wanted = open_video(source), open_video(source), np.arange(0, 240, 2)
    many.threads, encoding = 3, Encoding(short_side=16, quality=90, fps=None)
    assert [part[0] for part in many.stretches(list(range(240)), 48)] == [0, 60, 120, 180]
    assert torch.equal(many.read(wanted), one.read(wanted))
    assert list(encoding.jpegs(many, wanted)) == list(encoding.jpegs(one, wanted))


def test_a_seed_gives_one_run_cold_warm_and_resumed(tmp_path, monkeypatch, capsys):
    def result(name, **options):
        run = train(data, tmp_path / name, train__epochs=6, train__batch_size=4, **options)
        metrics = json.loads((run / "metrics.json").read_text())
        return metrics["cached"], [epoch["loss"] for epoch in metrics["epochs"]]

    data = write_colours(tmp_path / "data")
    assert not result("quick to decode")[0]
    with monkeypatch.context() as patch:
        for name in "LEAST_EFFORT", "CPU_EFFORT", "GPU_EFFORT", "CACHED_EFFORT", "STORING":
            patch.setattr(caching, name, 0)
        cold = result("cold")
        assert cold[0] and result("warm", data__workers=1) == cold != result(
            "off", data__cache=False
        )
        with pytest.raises(SystemExit):
            result("broken", at_batch=(5, lambda: signal.raise_signal(signal.SIGTERM)))
    assert tsm.clear_cache() > 0
    assert result("broken", resume=True, data__cache_gb=0) == cold
    assert "caching" in capsys.readouterr().err.rpartition("Took ")[2]


def test_a_folder_may_lie_among_the_classes_but_not_in_the_run(tmp_path, capsys):
    data = write_colours(tmp_path / "data", per_class=2)
    for name in "cold", "warm":
        run = train(data, tmp_path / name, train__epochs=1, data__cache=data / "cache")
    assert load_model(run, ColourModel())[1].classes == ["blue", "green", "red"]
    assert f"`tsm cache --clear --data.cache {data / 'cache'}`" in capsys.readouterr().err
    with pytest.raises(tsm.TSMError, match="a folder outside it"):
        train(data, tmp_path / "run", data__cache=tmp_path / "run")


def test_another_decoder_has_copies_of_its_own(source):
    frames = filled(source)
    assert not cache.Cache(frames.folder, frames._needs, "decord")._copy(source).exists()
