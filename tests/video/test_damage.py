"""Reading on past damage."""

import shutil
from functools import cache
from importlib.util import find_spec

import av
import numpy as np
import pytest
from PIL import Image

from tests.video.numbered_videos import (
    assert_shows,
    damage,
    picture,
    remux,
    textured,
    write_video,
)
from tsm.errors import VideoError
from tsm.video.prepared_video import Encoding, write_prepared
from tsm.video.readers import open_video

LENGTH = 60
RECORDINGS = {
    "h264.mp4": {},
    "h264.mkv": {"mux": {"cluster_time_limit": "400"}},
    "h264.ts": {},
    "h264.avi": {},
    "h264.flv": {},
    "open_gop.mp4": {"options": {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}},
    "hevc.mp4": {"codec": "libx265", "options": {"qp": "15"}},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg4_b_frames.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    return cache(
        lambda name: write_video(folder / name, range(LENGTH), draw=textured, **RECORDINGS[name])
    )


def packet_at(path, number):
    with av.open(path) as container:
        return list(container.demux(video=0))[number]


def lost_frames(video, indices, whole):
    """Checks that the other frames are exact, and that all come in order."""
    pictures = list(video.pictures(list(indices), 256, skip_damage=True))
    assert [index for index, _ in pictures] == list(indices)
    for index, frame in pictures:
        assert frame is None or np.array_equal(frame, whole[index]), index
    return [index for index, frame in pictures if frame is None]


@pytest.mark.parametrize("noise", [bytes(400), np.random.default_rng(0).bytes(400)], ids=["0", "?"])
@pytest.mark.parametrize("packet", [24, 29])
@pytest.mark.parametrize("name", RECORDINGS)
def test_only_the_frames_around_the_damage_are_lost(name, packet, noise, recording, tmp_path):
    whole, path = open_video(recording(name)), shutil.copy(recording(name), tmp_path)
    damage(path, packet_at(path, packet).pos - 20, noise)
    video, frames = open_video(path), whole.read(range(LENGTH))
    assert video.times == pytest.approx(whole.times, abs=0.002)
    lost = lost_frames(video, range(LENGTH), frames)
    assert {*range(lost[0], lost[-1])} - {*lost} <= {24}  # an open GOP's key may lie between
    assert packet - 6 <= lost[0] <= packet + 1 and 33 <= lost[-1] < 48
    assert set(lost_frames(video, range(1, LENGTH, 5), frames)) <= set(lost)
    with pytest.raises(VideoError, match=f"{name}: the video is damaged at frame"):
        video.read(range(LENGTH))


@pytest.mark.parametrize("name", ["h264.mp4", "open_gop.mp4", "hevc.mp4"])
def test_frames_that_are_shown_before_their_damaged_base(name, recording, tmp_path):
    frames, path = open_video(recording(name)).read(range(LENGTH)), tmp_path / name
    packet = packet_at(shutil.copy(recording(name), path), 1)
    damage(path, packet.pos + packet.size // 3, bytes(40))
    video = open_video(path)
    assert lost_frames(video, [0, 1, 30], frames) == [1]


@pytest.mark.parametrize(
    ("name", "mux", "mark"),
    [("a.mkv", {}, b"\xa3"), ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}, b"moof")],
)
def test_an_end_that_ffmpeg_cannot_reach_is_lost_and_not_left_out(name, mux, mark, tmp_path):
    path = write_video(tmp_path / name, range(LENGTH), draw=textured, mux=mux)
    frames = open_video(path).read(range(LENGTH))
    start = path.read_bytes().rindex(mark, 0, packet_at(path, 50 if "mkv" in name else 24).pos)
    damage(path, start - 4, bytes(16))
    video = open_video(path)
    assert len(video) == pytest.approx(LENGTH, abs=0 if "mkv" in name else 6)
    assert lost_frames(video, [0, 20, len(video) - 1], frames) == [len(video) - 1]


@pytest.mark.parametrize("suffix", [".mkv", ".ts", ".m2ts", ".flv"])
def test_a_pause_is_no_damage(suffix, tmp_path):
    whole = write_video(tmp_path / "whole.ts", range(36))
    video = open_video(remux(whole, tmp_path / f"a{suffix}", lambda p: p[:12] + p[24:]))
    assert_shows(video.read(range(len(video))), [*range(12), *range(24, 36)])


@pytest.mark.skipif(not find_spec("decord"), reason="needs decord")
def test_decord(recording, tmp_path):
    frames = open_video(recording("h264.mp4")).read(range(LENGTH))
    path = shutil.copy(recording("h264.mp4"), tmp_path)
    damage(path, packet_at(path, 24).pos + 20, bytes(100))
    assert lost_frames(open_video(path, decoder="decord"), [5, 30, 40], frames) == [30]


def test_folder_and_prepared_file(tmp_path):
    for number in range(3):
        Image.fromarray(picture(number)).save(tmp_path / f"{number}.png")
    encoding, prepared = Encoding(short_side=256, quality=90, fps=None), tmp_path / "a.frames"
    source = open_video(tmp_path)
    jpegs = encoding.jpegs(source, encoding.stand_ins(source))
    write_prepared(prepared, source, encoding, [], jpegs)
    middle = int(open_video(prepared)._table["offset"][2]) - 30
    for path, file, start in (tmp_path, tmp_path / "1.png", 50), (prepared, prepared, middle):
        frames = open_video(path).read(range(3))
        damage(file, start, bytes(8))
        assert lost_frames(open_video(path), range(3), frames) == [1]
