import errno
import json
import os
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import save_file

from tests.toys import ColourModel
from tsm import TSM, TSMError
from tsm.checkpoints.model_file import ModelInfo, Preprocessing, load_model, save_model

STEPS = Preprocessing(num_segments=2, size=32, crop_scale=0.875, mean=[0.5] * 3, std=[0.25] * 3)
INFO = ModelInfo(architecture=None, classes=["a", "é", "c"], preprocessing=STEPS, clip_seconds=2.0)
SMALL = {"num_classes": 3, "backbone": "mobilenetv3_small_050", "num_segments": 2}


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
        ({"version": 2, "novelty": 1}, "format version 2.*Upgrade"),
        ({"version": None}, "damaged"),
        ({"classes": "abc"}, "damaged.*classes"),
        ({"preprocessing": asdict(STEPS) | {"size": 0}}, "damaged.*size"),
        ({"architecture": SMALL | {"num_classes": 4}}, "classes do not match"),
        ({"architecture": SMALL | {"pretrained": "other.pth"}}, "cannot build.*pretrained"),
        ({"architecture": SMALL | {"backbone": "resnet19"}}, "cannot build.*resnet19"),
        ({"architecture": SMALL}, "do not fit"),
    ],
)
def test_wrong_metadata_is_named(path, change, message):
    metadata = {"tsm": json.dumps({"version": 1, **asdict(INFO), **change})}
    save_file(ColourModel().state_dict(), path, metadata)
    with pytest.raises(TSMError, match=message):
        load_model(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "there is no model file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: torch.save(ColourModel(), path), "not a safetensors file"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "not written by tsm"),
    ],
)
def test_other_files_are_refused(path, spoil, message):
    save_model(path, ColourModel(), INFO)
    spoil(path)
    with pytest.raises(TSMError, match=message) as caught:
        load_model(path, ColourModel())
    assert str(path) in str(caught.value)
