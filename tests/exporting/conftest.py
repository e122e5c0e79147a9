"""Exports are slow, so the tests share a few."""

from dataclasses import replace

import pytest

import tsm
from tests.inference.model_files import write_model
from tsm.checkpoints.model_file import load_model, save_model


def exported(folder, *, streaming=False, about=None, steps=None, **options):
    """A tiny model's file, and its export with preprocessing."""
    path = write_model(folder / "m.safetensors", "test_resnet", shift_blocks=["layer2"], **options)
    model, info = load_model(path)
    preprocessing = replace(info.preprocessing, **steps or {})
    save_model(path, model, replace(info, preprocessing=preprocessing, **about or {}))
    tsm.export(path, folder / "m.onnx", preprocessing=True, streaming=streaming)
    return path, folder / "m.onnx"


@pytest.fixture(scope="session")
def clip_files(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def step_files(tmp_path_factory):
    return exported(
        tmp_path_factory.mktemp("step"),
        streaming=True,
        about={"multi_label": True},
        steps={"region": [0.1, 0.2, 0.9, 1], "fit": "pad"},
        shift="causal",
    )


@pytest.fixture(params=["clip_files", "step_files"])
def files(request):
    return request.getfixturevalue(request.param)
