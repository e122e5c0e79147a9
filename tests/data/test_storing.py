import numpy as np
import pytest

from tests.video.numbered_videos import damage, textured, write_video
from tsm.data import storing
from tsm.errors import VideoError
from tsm.video.prepared_video import Encoding
from tsm.video.readers import open_video


def test_processes_give_the_jpegs_that_one_thread_does(tmp_path, monkeypatch):
    for name, value in {"MOST_THREADS": 1, "LEAST_EFFORT": 0, "STRETCH": 1}.items():
        monkeypatch.setattr(storing, name, value)
    path = write_video(tmp_path / "v.mp4", range(60), draw=textured)
    damage(path, path.stat().st_size // 2, b"\xff" * 400)
    video, encoding = open_video(path), Encoding(short_side=16, quality=90, fps=None)
    expected = list(encoding.jpegs(video, np.arange(60), skip_damage=True))
    video.threads = 2
    assert list(storing.jpegs_of(video, encoding, np.arange(60), skip_damage=True)) == expected
    assert 0 < len(expected) < 60
    with pytest.raises(VideoError, match="damaged at frame"):
        list(storing.jpegs_of(video, encoding, np.arange(60)))
