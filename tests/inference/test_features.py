from pathlib import Path

import numpy as np
import pytest
import torch

import tsm
from tests.inference.model_files import noise, write_model, write_timed_video
from tsm.cli import main

FIXTURE = Path(__file__).parents[1] / "fixtures/features_v1.npz"


@pytest.fixture
def video(tmp_path):
    """Five seconds: ten slots, or two and a half clips."""
    return write_timed_video(tmp_path / "video.mkv", noise(50), np.arange(50) / 10)


def test_the_classifier_turns_features_into_the_prediction(video, tmp_path):
    recognizer = tsm.load(write_model(tmp_path / "m.safetensors", heads=["context"]), "cpu")

    def assert_predicts(vector, source):
        probabilities = recognizer.model.classifier(torch.from_numpy(vector)).softmax(0).tolist()
        expected = dict(zip(recognizer.classes, probabilities, strict=True))
        assert dict(recognizer.predict(source)) == pytest.approx(expected, abs=1e-5)

    assert_predicts(recognizer.features(video, per="video")["features"][0], video)
    clips, frames = recognizer.features(video), recognizer.features(video, per="frame")
    assert (clips["start"].tolist(), clips["end"].tolist()) == ([0, 2, 3], [2, 4, 5])
    assert_predicts(clips["features"][2], noise(50)[30:])
    assert frames["start"].tolist() == [n / 2 for n in range(10)]
    assert_predicts(frames["features"][4:8].mean(0), noise(50)[20:40])


def test_a_pooled_frame_spans_two(video, tmp_path):
    recognizer = tsm.load(write_model(tmp_path / "m.safetensors", temporal_pool=True), "cpu")
    frames = recognizer.features(video, per="frame")
    assert (frames["start"].tolist(), frames["end"].tolist()) == ([0, 1, 2, 3, 4], [1, 2, 3, 4, 5])


def test_the_command_goes_on_after_a_bad_video(video, tmp_path, capsys):
    model, out = write_model(tmp_path / "m.safetensors"), tmp_path / "features.npz"
    assert main(["features", str(model), "absent.mp4", str(video), "--out", str(out)]) == 1
    assert "absent.mp4" in capsys.readouterr().err
    with np.load(out) as saved, np.load(FIXTURE) as stored:
        assert saved["features"].shape == (3, 512)
        assert saved["videos"][saved["video"]].tolist() == [str(video)] * 3
        for name in stored:
            assert (saved[name].dtype.kind, saved[name].ndim) == (
                stored[name].dtype.kind,
                stored[name].ndim,
            )
