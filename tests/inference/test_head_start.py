import json
import threading

import pytest

import tsm
from tests.inference.model_files import noise, write_model, write_timed_video
from tsm.cli import main
from tsm.data.plans import Views
from tsm.errors import VideoError
from tsm.inference.head_start import with_head_start


@pytest.fixture
def model(tmp_path):
    return str(write_model(tmp_path / "model.safetensors"))


@pytest.fixture
def video(tmp_path):
    return str(write_timed_video(tmp_path / "a.mkv", noise(9), [n / 10 for n in range(9)]))


@pytest.mark.parametrize("workers", [[], ["--data.workers", "2"]])
def test_a_lone_video_is_decoded_once_in_a_thread(model, video, workers, monkeypatch, capsys):
    expected, threads, cut = tsm.load(model).predict(video), [], Views.cut

    def noted(plan, reader):
        threads.append(threading.current_thread())
        yield from cut(plan, reader)

    monkeypatch.setattr(Views, "cut", noted)
    assert main(["predict", model, video, "--json", *workers]) == 0
    line = json.loads(capsys.readouterr().out)
    assert line["video"] == video
    assert [(each["label"], each["probability"]) for each in line["predictions"]] == expected
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_model_that_wants_other_views_gets_its_own(model, video, tmp_path):
    other = tsm.load(write_model(tmp_path / "other.safetensors", size=48))
    ((_, ranking),) = other.predict_many(with_head_start([video], model))
    assert ranking == other.predict(video)


def test_a_fault_in_the_thread_is_the_videos_own(model, video, monkeypatch, capsys):
    def damaged(plan, reader):
        raise VideoError(f"{plan.video}: the video is damaged at frame 3")
        yield

    monkeypatch.setattr(Views, "cut", damaged)
    assert main(["predict", model, video]) == 1
    assert capsys.readouterr().err == f"error: {video}: the video is damaged at frame 3\n"


def test_all_else_is_left_to_the_command(model, video, tmp_path):
    (text := tmp_path / "text.mp4").write_text("not a video")
    (folder := tmp_path / "folder.mp4").mkdir()
    for videos in [video, video], [str(text)], [str(folder)], ["absent.mp4"], [model]:
        assert with_head_start(videos, model) == videos
    for wrong in video, str(tmp_path / "absent"):
        assert with_head_start([video], wrong) == [video]
