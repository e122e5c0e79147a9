"""Files that an earlier version wrote must always open. Never regenerate these fixtures."""

import json
from pathlib import Path

import pytest

import tsm
from tests.toys import ColourModel, colour_frames, toy_config, write_colours
from tests.video.numbered_videos import assert_shows
from tsm.checkpoints.model_file import load_model
from tsm.config import load_config
from tsm.data import VideoDataset, open_video
from tsm.data.catalog.split_file import read_split

RUN = Path(__file__).parent / "fixtures/run_v1"


def test_model_file_version_1():
    recognizer = tsm.load(RUN / "model.safetensors", "cpu", model=ColourModel())
    assert recognizer.classes == ["blue", "green", "red"]
    assert recognizer.predict(colour_frames("red"))[0] == ("red", pytest.approx(0.91344, abs=1e-4))


def test_model_file_version_2():
    file = RUN.parent / "model_v2.safetensors"
    recognizer = tsm.load(file, "cpu", model=ColourModel())
    assert recognizer.predict(colour_frames("red"))[0] == ("red", pytest.approx(0.91344, abs=1e-4))
    assert load_model(file, ColourModel())[1].preprocessing.three_crop_size == 18


def test_prepared_names_that_are_not_text_open_escaped(tmp_path):
    text = (RUN.parent / "prepared_v1/prepared.json").read_text()
    (tmp_path / "prepared.json").write_text(text.replace('"second"', r'"caf\udce9"'))
    dataset = VideoDataset(tmp_path, "train")
    assert (dataset.classes, dataset.labels) == (["first", r"caf\udce9"], [0, 1])


def test_network_of_model_file_version_1():
    """Stands in for a file of megabytes: its architecture, and the names and shapes it holds."""
    stored = json.loads((RUN.parent / "resnet18_v1.json").read_text())
    model = tsm.TSM(**stored["architecture"])
    assert {name: list(w.shape) for name, w in model.state_dict().items()} == stored["tensors"]


def test_config_version_1():
    config = load_config(RUN / "config.yaml")
    assert (config.model.pretrained, config.data.size, config.train.lr) == (False, 16, 0.2)


def test_split_version_1():
    splits = read_split(RUN)
    assert len(splits["train"]) == 12
    assert splits["val"] == {"blue/s2.mp4", "green/s2.mp4", "red/s1.mp4"}


def test_prepared_data_version_1():
    dataset = VideoDataset(RUN.parent / "prepared_v1", "train", num_segments=2, size=16)
    assert (dataset.classes, dataset.labels) == (["first", "second"], [0, 1])
    with open_video(dataset.paths[1]) as video:
        assert (len(video), video.duration) == (4, pytest.approx(0.16))
        assert_shows(video.read(range(4)), [11, 11, 13, 13])


def test_metrics_keep_every_field_of_version_1(tmp_path):
    stored = json.loads((RUN / "metrics.json").read_text())
    data = write_colours(tmp_path / "data", per_class=2)
    run = tsm.train(data, tmp_path / "run", config=toy_config(train__epochs=1), model=ColourModel())
    fresh = json.loads((run / "metrics.json").read_text())
    assert fresh["version"] == stored["version"]
    assert fresh.keys() >= stored.keys()
    assert fresh["epochs"][0].keys() >= stored["epochs"][0].keys()
    assert fresh["epochs"][0]["val"].keys() >= stored["epochs"][0]["val"].keys()
