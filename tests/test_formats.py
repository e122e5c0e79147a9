"""Files that an earlier version wrote must always open. Never regenerate these fixtures."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import tsm
from tests.recordings import GREY, colour_model, window_config, write_recording, write_recordings
from tests.toys import COLOURS, ColourModel, colour_frames, toy_config, write_colours
from tests.video.numbered_videos import assert_shows
from tsm.checkpoints.model_file import load_model
from tsm.checkpoints.thresholds import Rule
from tsm.config import load_config
from tsm.data import VideoDataset, open_video
from tsm.data.catalog.listing import Example
from tsm.data.catalog.split_file import read_split, split_again

RUN = Path(__file__).parent / "fixtures/run_v1"
RECORDINGS_RUN, EVENTS_MODEL = (
    RUN.parent / "recordings_run",
    RUN.parent / "model_v2_events.safetensors",
)
RECORDINGS_CONFIG = window_config(data__window=2, train__epochs=2, train__batch_size=4)


def json_of(path):
    return json.loads(path.read_bytes())


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def keys_of(content, prefix=""):
    """At every depth, with dots between. A list's first item stands for all."""
    if isinstance(content, list) and content:
        return keys_of(content[0], prefix)
    items = content.items() if isinstance(content, dict) else ()
    return {name for k, v in items for name in (prefix + k, *keys_of(v, f"{prefix}{k}."))}


@pytest.fixture
def events_model():
    return tsm.load(EVENTS_MODEL, "cpu", model=colour_model(2))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Of one recording, which a run has to split by time."""
    return write_recordings(tmp_path_factory.mktemp("recording"), [None])


@pytest.fixture(scope="module")
def recordings_run(table):
    torch.manual_seed(0)
    return tsm.train(table, table.parent / "run", config=RECORDINGS_CONFIG, model=colour_model())


def test_model_file_version_1():
    recognizer = tsm.load(RUN / "model.safetensors", "cpu", model=ColourModel())
    assert recognizer.classes == ["blue", "green", "red"]
    assert recognizer.predict(colour_frames("red"))[0] == ("red", pytest.approx(0.91344, abs=1e-4))


def test_model_file_version_2():
    file = RUN.parent / "model_v2.safetensors"
    recognizer = tsm.load(file, "cpu", model=ColourModel())
    assert recognizer.predict(colour_frames("red"))[0] == ("red", pytest.approx(0.91344, abs=1e-4))
    assert load_model(file, ColourModel())[1].preprocessing.three_crop_size == 18


def test_model_file_version_2_with_thresholds_a_region_and_several_labels(events_model):
    info = load_model(EVENTS_MODEL, colour_model(2))[1]
    assert (info.background, info.from_recordings, info.clip_seconds) == ("calm", True, 2)
    assert info.thresholds == {
        "recorded": [Rule(start=0.5, end=0.375, shortest=0.5, gap=0.5)] * 2,
        "live": [Rule(start=0.45, end=0.3375, shortest=0.5, gap=0.5)] * 2,
    }
    for outside_the_region in GREY, 0:
        frames = np.full((4, 16, 64, 3), outside_the_region, np.uint8)
        frames[:, :8, 48:], frames[:, 8:, 48:] = COLOURS["red"], COLOURS["blue"]
        found = dict(events_model.predict(frames))
        assert found == pytest.approx({"red": 0.98451, "blue": 0.97532}, abs=1e-4)


def test_onnx_metadata_keeps_every_field_of_version_2(events_model, tmp_path):
    tsm.export(events_model, tmp_path / "model.onnx")
    metadata = {p.key: p.value for p in onnx.load(tmp_path / "model.onnx").metadata_props}
    fresh, stored = json.loads(metadata["tsm"]), json_of(RUN.parent / "onnx_metadata_v2.json")
    assert fresh.pop("preprocessing").items() >= stored.pop("preprocessing").items()
    assert fresh.items() >= stored.items() and stored["version"] == 2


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


def test_split_version_2(recordings_run):
    early, late = Example("0.mp4", "red", 37, 38), Example("0.mp4", "blue", 37.25, 39.5)
    assert split_again(RECORDINGS_RUN, [early, late]) == {"train": [early], "val": [late]}
    assert json_of(recordings_run / "split.json") == json_of(RECORDINGS_RUN / "split.json")


def test_checkpoint_with_extents(table, tmp_path):
    shutil.copy(RECORDINGS_RUN / "checkpoint.safetensors", tmp_path)
    tsm.train(table, tmp_path, config=RECORDINGS_CONFIG, model=colour_model(), resume=True)
    fresh, stored = json_of(tmp_path / "metrics.json"), json_of(RECORDINGS_RUN / "metrics.json")
    assert fresh["epochs"] == stored["epochs"]
    assert fresh["events"]["hours"] == pytest.approx(stored["events"]["hours"])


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


def test_metrics_of_recordings_keep_every_field(recordings_run):
    fresh, stored = (json_of(run / "metrics.json") for run in (recordings_run, RECORDINGS_RUN))
    assert fresh["version"] == stored["version"] and keys_of(fresh) >= keys_of(stored)


def test_the_table_of_events_keeps_every_column(recordings_run):
    fresh, stored = (rows_of(run / "events.csv") for run in (recordings_run, RECORDINGS_RUN))
    assert fresh[0][: len(stored[0])] == stored[0]
    truths = [[row[:2] + row[3:5] for row in rows if row[3]] for rows in (fresh, stored)]
    assert truths[0] == truths[1]


def test_crossval_keeps_every_field_of_version_1(tmp_path):
    small = {"model__backbone": "test_resnet", "model__num_segments": 2, "train__epochs": 1}
    table, config = write_recordings(tmp_path, [None, None]), window_config(data__window=2, **small)
    tsm.crossval(table, tmp_path / "out", folds=2, config=config)
    fresh = json_of(tmp_path / "out/crossval.json")
    stored = json_of(RUN.parent / "crossval_v1.json")
    assert fresh["version"] == stored["version"] and keys_of(fresh) >= keys_of(stored)


def test_joined_timelines_and_scores_keep_version_1(events_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recording(tmp_path / "a.mp4", [("red", 2, 4)], 6)
    write_recording(tmp_path / "b.mp4", [("red", 2, 4), ("blue", 2, 4)], 6)
    outputs = {"out": ["joined.csv", "joined.json"], "scores": "scores.csv"}
    events_model.timelines(["a.mp4", "b.mp4"], **outputs)
    folders = tmp_path, RUN.parent / "timelines_v1"
    # The last digits of a probability depend on the encoder of these videos.
    for name, exact_columns in ("joined.csv", 4), ("scores.csv", 2):
        fresh, stored = (rows_of(folder / name) for folder in folders)
        assert fresh[0][: len(stored[0])] == stored[0]
        assert [row[:exact_columns] for row in fresh] == [row[:exact_columns] for row in stored]
    lines = ((folder / "joined.json").read_text().splitlines() for folder in folders)
    for fresh, stored in zip(*(map(json.loads, each) for each in lines), strict=True):
        assert (fresh["version"], fresh["video"]) == (stored["version"], stored["video"])
        assert keys_of(fresh) >= keys_of(stored)
