"""Clips that an annotation cuts from a longer video."""

import av
import pytest
from torch.utils.data import DataLoader

from tests.video.numbered_videos import FIXTURES, assert_shows, picture, write_video
from tsm.cli import main
from tsm.data import VideoDataset, open_video
from tsm.data.dataset import typical_duration
from tsm.errors import VideoError
from tsm.video import index_cache


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    write_video(folder / "long.mp4", range(100), draw=lambda number: picture(number, 48, 48))
    rows = ["0.4,0.56", "2,4", "1.01,1.02", "3.9,9", "4,5"]
    text = "".join(f"long.mp4,a,{row}\n" for row in rows)
    (folder / "clips.csv").write_text(f"path,label,start,end\n{text}")
    return folder / "clips.csv"


def clips_of(data):
    return VideoDataset(data, num_segments=2, size=48, crop_scale=(1, 1))


@pytest.mark.parametrize("prepared", [False, True])
def test_a_clip_shows_the_frames_between_its_times(table, tmp_path, prepared):
    if prepared:
        assert main(["prepare", str(table), str(tmp_path)]) == 0
    dataset = clips_of(tmp_path if prepared else table)
    for index, numbers in enumerate([[11, 13], [62, 87], [25, 25], [98, 99]]):
        assert_shows(dataset[index].frames, numbers)
    with pytest.raises(VideoError, match=r"milliseconds.*starts at 4 s, but the video ends at 4 s"):
        dataset[4]


def test_clips_that_end_past_the_video_are_clamped_and_counted(table, tmp_path, caplog):
    rows = "".join(f"long.mp4,a,{row}\n" for row in ["0,4.01", "1,50", "1,100"])
    (tmp_path / "a.csv").write_text(f"path,label,start,end\n{rows}")
    dataset = VideoDataset(tmp_path / "a.csv", root=table.parent)
    assert "2 of 3 clips checked end past their video, as in long.mp4 at 50 s of 4 s" in caplog.text
    assert typical_duration(dataset) == 3


def test_times_follow_a_variable_rate():
    video = open_video(FIXTURES / "variable_rate.mp4")
    with av.open(video.path) as container:
        times = [frame.time for frame in container.decode(video=0)]
    assert video.frames_between(times[10] - times[0], times[-5] - times[0]) == range(
        10, len(times) - 5
    )


def test_one_process_indexes_a_long_file_for_all(table, monkeypatch):
    monkeypatch.setattr(index_cache, "MIN_FRAMES", 100)
    dataset = clips_of(table)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    list(DataLoader(dataset, batch_size=None, sampler=[0], **options))
    monkeypatch.delattr(index_cache, "build_index")
    assert_shows(dataset[1].frames, [62, 87])
    folder = dataset._decoding._index_folder
    del dataset
    assert not folder.exists()
