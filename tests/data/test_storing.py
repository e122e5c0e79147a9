import multiprocessing
import threading

import av
import numpy as np
import pytest

from tests.video.numbered_videos import damage, remux, textured, write_video
from tsm.data import storing
from tsm.errors import VideoError
from tsm.video import prepared_video
from tsm.video.prepared_video import Encoding
from tsm.video.readers import open_video

ENCODING = Encoding(short_side=16, quality=90, fps=None)


@pytest.fixture(autouse=True)
def processes_for_any_video(monkeypatch):
    for name, value in {"MOST_THREADS": 1, "LEAST_EFFORT": 0, "STRETCH": 1}.items():
        monkeypatch.setattr(storing, name, value)


def test_processes_give_the_jpegs_that_one_thread_does(tmp_path):
    path = write_video(tmp_path / "v.mp4", range(60), draw=textured)
    damage(path, path.stat().st_size // 2, b"\xff" * 400)
    video, encoding = open_video(path), ENCODING
    expected = list(encoding.jpegs(video, np.arange(60), skip_damage=True))
    video.threads = 2
    assert list(storing.jpegs_of(video, encoding, np.arange(60), skip_damage=True)) == expected
    assert 0 < len(expected) < 60
    with pytest.raises(VideoError, match="damaged at frame"):
        list(storing.jpegs_of(video, encoding, np.arange(60)))


@pytest.mark.parametrize(("threads", "most_threads"), [(1, 8), (2, 8), (2, 1)])
def test_a_turn_between_two_stretches_is_refused(tmp_path, monkeypatch, threads, most_threads):
    def turn_from_second_key(packets):
        # An H.264 message that asks for a quarter turn.
        message = bytes.fromhex("00000007 06 2f 03 080009 80")
        yield from packets[:12]
        for packet in packets[12:]:
            turned = av.Packet(message + bytes(packet))
            for name in "pts", "dts", "time_base", "is_keyframe":
                setattr(turned, name, getattr(packet, name))
            yield turned

    monkeypatch.setattr(storing, "MOST_THREADS", most_threads)
    monkeypatch.setattr(prepared_video, "STRETCH", 1)
    upright = write_video(tmp_path / "upright.mp4", range(48))
    video = open_video(remux(upright, tmp_path / "v.mp4", turn_from_second_key))
    assert [video.read([n]).shape[1:3] for n in (11, 12)] == [(48, 64), (64, 48)]
    video.threads, children = threads, multiprocessing.active_children()
    with pytest.raises(VideoError) as kept:  # as `prepare` keeps it, with its traceback
        list(storing.jpegs_of(video, ENCODING, np.arange(48)))
    assert kept.match("the video turns") and multiprocessing.active_children() == children
    assert not any("serve" in thread.name for thread in threading.enumerate())


def test_a_file_that_cannot_seek_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "MAX_WAITING", 2)
    monkeypatch.setattr(prepared_video, "MAX_WAITING", 2)
    video = open_video(write_video(tmp_path / "v.h264", range(60)))
    video.threads, made = 2, []
    monkeypatch.setattr(prepared_video, "encode_jpeg", lambda *_: made.append(1) or b"jpeg")
    assert next(storing.jpegs_of(video, ENCODING, np.arange(60))) == (0, b"jpeg")
    assert len(made) <= 4
