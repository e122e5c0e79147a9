"""What every reader promises, whatever it reads with."""

import os
import pickle
import shutil
from importlib.util import find_spec
from operator import methodcaller

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from tests.video.numbered_videos import BROKEN, FIXTURES, assert_shows, picture
from tsm.errors import ArgumentError, ArgumentTypeError, VideoError
from tsm.video.prepared_video import Encoding, write_prepared
from tsm.video.readers import open_video

CLIP = FIXTURES / "bt601.mp4"
DECODERS = ["pyav", "decord"] if find_spec("decord") else ["pyav"]
each_decoder = pytest.mark.parametrize("decoder", DECODERS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    for number in range(60):
        Image.fromarray(picture(number, 96, 128)).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    path = tmp_path_factory.mktemp("prepared") / "clip.frames"
    source, encoding = open_video(CLIP), Encoding(short_side=256, quality=90, fps=None)
    write_prepared(path, source, encoding, [], encoding.jpegs(source, encoding.stand_ins(source)))
    return path


@pytest.fixture(params=[*DECODERS, "folder", "prepared"])
def video(request):
    if request.param not in DECODERS:
        return open_video(request.getfixturevalue(request.param))
    return open_video(CLIP, decoder=request.param)


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, torch.tensor])
def test_reads_any_order_with_repeats(video, kind):
    frames = video.read(kind([59, 5, 5, 0, 31]))
    assert (frames.shape, frames.dtype) == ((5, 96, 128, 3), torch.uint8)
    assert frames.is_contiguous()
    assert_shows(frames, [59, 5, 5, 0, 31])


@pytest.mark.parametrize("indices", [[], range(0), np.array([]), torch.tensor([])])
def test_no_indices_give_no_frames(video, indices):
    assert video.read(indices).shape == (0, 96, 128, 3)


@pytest.mark.parametrize("index", [-1, 60, 2**70])
def test_index_out_of_range(video, index):
    with pytest.raises(ArgumentError, match=f"from 0 to 59 .* got {index}"):
        video.read([0, index])


@pytest.mark.parametrize("indices", [3, "3", [1.0], [True], [[1]], torch.ones(2), np.array(1)])
def test_indices_of_a_wrong_type(indices):
    with pytest.raises(ArgumentTypeError, match="indices"):
        open_video(CLIP).read(indices)


def test_closed_video_is_not_read(video):
    with video:
        assert len(video) == 60
    video.close()
    with pytest.raises(VideoError, match="closed"):
        video.read([0])


def test_unknown_decoder():
    with pytest.raises(ArgumentError, match="'opencv'"):
        open_video(CLIP, decoder="opencv")


def test_survives_pickling(video):
    assert_shows(pickle.loads(pickle.dumps(video)).read([40]), [40])


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_reader_used_by_the_parent_works_in_a_worker(start_method, folder):
    videos = [open_video(folder), *(open_video(CLIP, decoder=decoder) for decoder in DECODERS)]
    read = methodcaller("read", [3, 44])
    expected = [read(video) for video in videos]
    loader = DataLoader(
        videos,
        batch_size=None,
        collate_fn=read,
        num_workers=1,
        multiprocessing_context=start_method,
        timeout=120,
    )
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


@each_decoder
@pytest.mark.parametrize("name", [*BROKEN, "missing.mp4"])
def test_broken_file_is_named(name, decoder):
    with pytest.raises(VideoError, match=name):
        open_video(FIXTURES / name, decoder=decoder)


def test_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(VideoError, match="not a regular file"):
        open_video(tmp_path / "pipe.mp4")


@each_decoder
def test_file_removed_after_opening(tmp_path, decoder):
    video = open_video(shutil.copy(CLIP, tmp_path / "gone.mp4"), decoder=decoder)
    video.path.unlink()
    with pytest.raises(VideoError, match=r"gone\.mp4"):
        video.read([0])


@each_decoder
@pytest.mark.parametrize("name", ["12:30.mp4", "concat:a.mp4", "a%d.mp4", "-a.mp4", "a?b#c.mp4"])
def test_name_is_only_a_name(name, decoder, tmp_path, monkeypatch):
    shutil.copy(CLIP, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert_shows(open_video(name, decoder=decoder).read([7]), [7])


@each_decoder
@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_not_followed(text, name, decoder, tmp_path):
    shutil.copy(FIXTURES / "h264.ts", tmp_path / "other.ts")
    (tmp_path / name).write_text(text)
    with pytest.raises(VideoError, match=f"{name}: not a video"):
        open_video(tmp_path / name, decoder=decoder)
