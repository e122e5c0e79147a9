import errno
import io
import os
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest

import tsm
from tests.inference.watch.rig import (
    colour_recognizer,
    painted,
    until,
    watching,
    without_drops,
    write_shades,
)
from tests.video.numbered_videos import decode_in_order, remux, textured, write_video
from tsm.data import open_video
from tsm.video import footage
from tsm.video.footage import Remuxer, Ring

FORMATS = {
    "h264.mp4": {},
    "h264.mkv": {},
    "h264.ts": {},
    "turned.mp4": {"turn": (90, False)},
    "hevc.mp4": {
        "codec": "libx265",
        "options": {"x265-params": "log-level=none:pools=none:open-gop=0:scenecut=0:qp=5"},
    },
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
}


def write_event(path, **options):
    """Red from 3 s to 4 s, of 5. Each frame has a grain of its own."""

    def draw(number):
        return painted("r" if 75 <= number < 100 else ".") + textured(number) % 16

    return write_video(path, range(125), draw=draw, **options)


def ends(watch):
    return [line for line in watch if line["type"] == "end"]


def assert_is_the_event(clip, video):
    """From the key frame before 1.8 s until the end was known, with the very same pictures."""
    whole, part = decode_in_order(video), decode_in_order(clip)
    numbers = [int((whole == frame).all((1, 2, 3)).argmax()) for frame in part]
    assert np.array_equal(whole[numbers], part) and 33 < numbers[0] <= 45
    assert numbers[: 100 - numbers[0]] == list(range(numbers[0], 100)) and numbers[-1] < 110
    with open_video(clip) as saved, open_video(video) as original:
        assert saved.times == pytest.approx((np.array(numbers) - numbers[0]) / 25, abs=2e-3)
        assert np.array_equal(saved.read([0]), original.read(numbers[:1]))


@pytest.mark.parametrize("name", FORMATS)
def test_a_files_clip_has_the_event_and_the_time_before_it(name, tmp_path):
    video = write_event(tmp_path / name, **FORMATS[name])
    (end,) = ends(colour_recognizer().watch(video, clips=tmp_path / "clips", pre_roll=1))
    assert_is_the_event(end["clip"], video)


def test_a_cameras_clip_is_there_when_its_end_is_told(tmp_path, monkeypatch):
    without_drops(monkeypatch)
    monkeypatch.setattr("tsm.inference.watch.loop.MAX_CLIP_WAIT_SECONDS", 60)
    video, options = write_event(tmp_path / "v.ts"), {"clips": tmp_path / "clips", "pre_roll": 1}
    with watching(colour_recognizer(), video.read_bytes(), b"", **options) as watch:
        assert_is_the_event(until(watch, "end")[-1]["clip"], video)


def test_a_camera_joined_between_key_frames_gives_a_whole_clip(tmp_path, monkeypatch):
    without_drops(monkeypatch)
    monkeypatch.setattr("tsm.inference.watch.loop.MAX_CLIP_WAIT_SECONDS", 60)
    keys = {"x264-params": "keyint=50:min-keyint=50:scenecut=0"}
    whole = write_shades(tmp_path / "whole.ts", "..r..", options=keys)
    joined = remux(whole, tmp_path / "joined.ts", lambda packets: [*packets][5:]).read_bytes()
    with watching(colour_recognizer(), joined, b"", clips=tmp_path / "clips") as watch:
        frames = decode_in_order(until(watch, "end")[-1]["clip"])
    assert np.array_equal(frames[:24], decode_in_order(whole)[50:74])


def test_no_name_becomes_a_path(tmp_path):
    cameras = {"cameras": {"../../door": write_shades(tmp_path / "v.mp4", "b")}}
    (end,) = ends(colour_recognizer().watch(cameras=cameras, clips=tmp_path / "a/b/clips"))
    assert (end["source"], end["label"]) == ("../../door", "../blue")
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {tmp_path / "v.mp4", tmp_path / f"a/b/clips/{end['id']}.mp4"}


def test_the_oldest_clips_make_way_and_no_other_file(tmp_path):
    video, folder = write_shades(tmp_path / "v.mp4", "r.b." * 3), tmp_path / "clips"
    ends(colour_recognizer().watch(video, clips=folder, pre_roll=0))
    (own := folder / "wedding.mp4").write_bytes(bytes(50_000))
    lines = ends(colour_recognizer().watch(video, clips=folder, clips_gb=15e-6, pre_roll=0))
    kept = {*folder.iterdir()} - {own}
    assert kept == {Path(line["clip"]) for line in lines[-len(kept) :]} and 1 < len(kept) < 6
    assert own.exists() and sum(path.stat().st_size for path in kept) <= 15_000


def test_a_clip_that_outgrows_the_limit_is_cut_short(tmp_path, capsys):
    video = write_shades(tmp_path / "v.mp4", "r" * 8)
    (end,) = ends(colour_recognizer().watch(video, clips=tmp_path / "clips", clips_gb=1e-5))
    assert 25 < len(decode_in_order(end["clip"])) < 175 and Path(end["clip"]).stat().st_size < 1e4
    assert "cut short: 1 so far" in capsys.readouterr().err


def test_a_full_disk_costs_the_clips_and_no_event(tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr("tsm.inference.watch.loop.MAX_CLIP_WAIT_SECONDS", 60)
    watch = colour_recognizer().watch(write_shades(tmp_path / "v.mp4", "rb"), clips=tmp_path / "c")
    assert [line["clip"] for line in ends(watch)] == [None, None] and not (tmp_path / "c").exists()
    assert "2 so far; cannot write" in capsys.readouterr().err


def test_a_log_on_a_full_disk_costs_no_clip(tmp_path, monkeypatch):
    class Log:
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("sys.stderr", Log())
    video = write_shades(tmp_path / "v.mp4", "r" * 8)
    (end,) = ends(colour_recognizer().watch(video, clips=tmp_path / "clips", clips_gb=1e-5))
    assert len(decode_in_order(end["clip"])) > 25


def test_a_folder_serves_one_watch(tmp_path):
    recognizer, video = colour_recognizer(), write_shades(tmp_path / "v.mp4", "r")
    with watching(recognizer, b"", clips=tmp_path), pytest.raises(tsm.TSMError, match="at work"):
        recognizer.watch(video, clips=tmp_path)


def test_a_clip_of_a_long_event_has_its_beginning(tmp_path, monkeypatch):
    monkeypatch.setattr("tsm.inference.watch.clips.MAX_CLIP_SECONDS", 1)
    video = write_shades(tmp_path / "v.mp4", "rrr", options={"bf": "0"})
    (end,) = ends(colour_recognizer().watch(video, clips=tmp_path / "clips", pre_roll=0))
    assert len(decode_in_order(end["clip"])) == 26


def filled(path, passes=1):
    with av.open(path) as container:
        ring, packets = Ring(container.streams.video[0]), [*container.demux(video=0)]
        for number, packet in enumerate((passes * packets)[3:]):
            ring.add(packet, number / 25)
    return ring


def test_the_ring_is_bounded_and_starts_at_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "MAX_RING_BYTES", 50_000)
    packets = filled(write_event(tmp_path / "v.mp4")).packets(0)
    assert packets[0].is_key and packets[0].number > 0
    assert 10_000 < sum(len(packet.data) for packet in packets) <= 50_000


def test_the_ring_leaves_no_hole_where_its_rough_times_go_back(tmp_path):
    with av.open(write_event(tmp_path / "v.mp4")) as container:
        ring = Ring(container.streams.video[0])
        for seconds, packet in zip([0, 3, 1, 2, 4], container.demux(video=0), strict=False):
            ring.add(packet, seconds)
    assert [[packet.number for packet in ring.packets(0, t)] for t in (2, 3)] == [[0], [0, 1, 2, 3]]


def test_a_clip_goes_on_when_its_senders_clock_starts_again(tmp_path):
    ring = filled(write_event(tmp_path / "v.ts"), passes=2)
    (remuxer := Remuxer(file := io.BytesIO(), ring)).write(ring.packets(0))
    remuxer.close()
    with av.open(io.BytesIO(file.getvalue())) as clip:
        steps = [b.time - a.time for a, b in pairwise(clip.decode())]
    assert steps == pytest.approx([0.04] * (250 - 12 - 1))
