import sys
from importlib.util import find_spec

import pytest

from tests.video.numbered_videos import FIXTURES, MANIFEST, PLAYABLE, assert_shows, write_video
from tsm.errors import TSMError, VideoError
from tsm.video.readers import open_video

needs_decord = pytest.mark.skipif(not find_spec("decord"), reason="needs decord")

REFUSED = [
    "all_marked_key.avi",
    "animation.gif",
    "av1.mp4",
    "crop_left.mp4",
    "h264.ts",
    "h264_open_gop.mp4",
    "hevc.mp4",
    "intra_refresh_cut.ts",
    "joined_midway.ts",
    "mpeg2.mpg",
    "palette.avi",
    "trimmed_edit_list.mp4",
    "xvid_packed.avi",
]


@needs_decord
@pytest.mark.parametrize("name", [name for name in PLAYABLE if name not in REFUSED])
def test_plain_file(name):
    entry, video = MANIFEST[name], open_video(FIXTURES / name, decoder="decord")
    assert len(video) == entry["frames"]
    assert video.duration == open_video(FIXTURES / name).duration
    indices = range(len(video) - 1, -1, -7)
    assert_shows(video.read(indices), [entry["indices"][i] for i in indices], entry["gray"])


@needs_decord
@pytest.mark.parametrize("name", REFUSED)
def test_file_that_decord_misreads_is_refused(name):
    with pytest.raises(VideoError, match=f"{name}: .*use the decoder 'pyav'"):
        open_video(FIXTURES / name, decoder="decord")


@needs_decord
@pytest.mark.parametrize(("name", "turn"), [("a.mp4", (0, True)), ("a.mkv", (90, False))])
def test_orientation_that_decord_misreads_is_refused(name, turn, tmp_path):
    with pytest.raises(VideoError, match="orientation"):
        open_video(write_video(tmp_path / name, range(3), turn=turn), decoder="decord")


@needs_decord
@pytest.mark.parametrize("name", ["SOX5yA1l24A.mp4", "v_Basketball_g01_c01.avi", "76198.webm"])
def test_real_file_matches_pyav(name, external_data):
    path, indices = external_data / "videos" / "real" / name, [0, 13, 33]
    frames = open_video(path, decoder="decord").read(indices)
    # The two bring their own builds of FFmpeg, which may round differently.
    assert (frames.float() - open_video(path).read(indices)).abs().mean() < 0.1


def test_missing_decord_gives_an_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    with pytest.raises(TSMError, match="pip install decord"):
        open_video(FIXTURES / "bt601.mp4", decoder="decord")
