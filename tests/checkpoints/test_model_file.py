import errno
import json
import os
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import save_file

from tests.toys import ColourModel
from tsm import TSM, TSMError
from tsm.checkpoints.model_file import VERSION, ModelInfo, load_model, save_model
from tsm.data.preprocessing import Preprocessing

STEPS = Preprocessing(num_segments=2, size=32, crop_scale=0.875, mean=[0.5] * 3, std=[0.25] * 3)
INFO = ModelInfo(architecture=None, classes=["a", "é", "c"], preprocessing=STEPS, clip_seconds=2.0)
SMALL = {"num_classes": 3, "backbone": "mobilenetv3_small_050", "num_segments": 2}


def steps(**changes):
    return {"preprocessing": asdict(STEPS) | changes}


def write(path, change):
    metadata = {"tsm": json.dumps({"version": VERSION, **asdict(INFO), **change})}
    save_file(ColourModel().state_dict(), path, metadata)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_the_file_alone_rebuilds_the_network(path):
    model = TSM(**SMALL, shift="causal", shift_ratio=0.25).to(memory_format=torch.channels_last)
    info = ModelInfo(**vars(INFO) | {"architecture": model.architecture})
    save_model(path, model, info)
    loaded, loaded_info = load_model(path.parent)
    assert loaded_info == info
    assert loaded.architecture == model.architecture
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_module_of_ones_own_must_be_supplied_and_fit(path):
    save_model(path, ColourModel(), INFO)
    with pytest.raises(TSMError, match=r"tsm.load\(path, model=...\)"):
        load_model(path)
    with pytest.raises(TSMError, match=r"do not fit.*linear.weight"):
        load_model(path, ColourModel(5))


def test_a_full_disk_leaves_the_last_file_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_model(path, ColourModel(), INFO)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TSMError, match="No space left"):
        save_model(path, ColourModel(), INFO)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": VERSION + 1, "novelty": 1}, f"format version {VERSION + 1}.*Upgrade"),
        ({"version": None}, "damaged"),
        ({"classes": "abc"}, "damaged.*classes"),
        ({"preprocessing": asdict(STEPS) | {"size": 0}}, "damaged.*size"),
        ({"architecture": SMALL | {"num_classes": 4}}, "classes do not match"),
        ({"architecture": SMALL | {"num_classes": 10**9}}, "num_classes is 1000000000, not 3"),
        ({"architecture": SMALL | {"num_segments": 10**9}}, "num_segments is 1000000000, not 2"),
        ({"architecture": SMALL | {"in_channels": 10**9}}, "in_channels is 1000000000, not 3"),
        ({"architecture": [1]}, "damaged"),
        ({"classes": ["a"] * 100_001}, "classes must be at most 100000"),
        ({"clip_seconds": "2"}, "clip_seconds must be positive"),
        (steps(num_segments=10**9), "num_segments must be at most 1024"),
        (steps(size=100_000), "size must be at most 4096"),
        (steps(size=32.0), "size must be an integer"),
        (steps(three_crop_size=100_000), "three_crop_size must be at most 4096"),
        (steps(size=4096, num_segments=1024), "a clip's .* must be at most"),
        (steps(mean="abc"), "mean must be a list of numbers"),
        (steps(mean=["a", "b", "c"]), "mean must be a list of numbers"),
        (steps(std=[1, 1, float("nan")]), "std must be a list of numbers"),
        (steps(crop_scale="1"), "crop_scale must be in"),
        (steps(sampling="typo"), "sampling must be one of"),
        ({"architecture": SMALL | {"pretrained": "other.pth"}}, "cannot build.*pretrained"),
        ({"architecture": SMALL | {"backbone": "resnet19"}}, "cannot build.*resnet19"),
        ({"architecture": SMALL}, "do not fit"),
    ],
)
def test_wrong_metadata_is_named(path, change, message):
    with pytest.raises(TSMError, match=message):
        load_model(write(path, change))


@pytest.mark.parametrize(
    ("changes", "side"),
    [({"size": 32}, None), ({"size": 224}, 256), ({"size": 112, "antialias": False}, 128)],
)
def test_version_1_keeps_the_peers_three_crops_where_it_may_be_imported(path, changes, side):
    old = steps(**changes)
    del old["preprocessing"]["three_crop_size"]
    for version, expected in (1, side), (2, None):
        _, info = load_model(write(path, old | {"version": version}), ColourModel())
        assert info.preprocessing.three_crop_size == expected


def test_names_that_are_not_text_open_escaped(path):
    write(path, {"version": 1, "classes": ["caf\udce9", "bell\a", "é"]})
    assert load_model(path, ColourModel())[1].classes == [r"caf\udce9", r"bell\x07", "é"]


@pytest.mark.parametrize(
    ("name", "message"), [("m.onnx", "is for ONNX Runtime"), ("clip.mp4", "is a video")]
)
def test_another_kind_of_file_is_not_called_damaged(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"some other format")
    with pytest.raises(TSMError, match=f"{name} {message}"):
        load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "there is no model file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: torch.save(ColourModel(), path), "not a safetensors file"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "not written by tsm"),
        (lambda path: save_file({}, path, {"tsm_checkpoint": "{}"}), "for resuming a run"),
        (lambda path: save_file({}, path, {"tsm": "[" * 100_000}), "damaged"),
    ],
)
def test_other_files_are_refused(path, spoil, message):
    save_model(path, ColourModel(), INFO)
    spoil(path)
    with pytest.raises(TSMError, match=message) as caught:
        load_model(path, ColourModel())
    assert str(path) in str(caught.value)
