"""The ONNX files that a release exported run today, and answer as their models do."""

import tarfile
from pathlib import Path

import pytest

import tsm

RELEASE = Path(__file__).parent / "v0_1_0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name in "stored.tar.xz", "exported.tar.xz":
        with tarfile.open(RELEASE / name) as files:
            files.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize(
    ("name", "source", "mode"),
    [("clip.onnx", "runs/clip", "window"), ("step.onnx", "causal.safetensors", "causal")],
)
def test_an_export_of_version_1_answers_as_its_model(folder, name, source, mode):
    exported, model = (tsm.load(folder / path, "cpu") for path in (name, source))
    video = folder / "long.mov"
    assert dict(exported.predict(video)) == pytest.approx(dict(model.predict(video)), abs=1e-4)
    assert exported.stream().mode == mode
    steps = zip(exported.stream().follow(video), model.stream().follow(video), strict=True)
    for (*_, theirs), (*_, ours) in steps:
        assert dict(theirs) == pytest.approx(dict(ours), abs=1e-4)

    config = {"device": "cpu", "data.workers": 0, "eval.crops": 3}
    theirs, ours = (tsm.evaluate(m, folder / "videos", config=config) for m in (exported, model))
    assert theirs == ours
    with pytest.raises(tsm.TSMError, match="takes frames of 32 pixels, not 48"):
        tsm.evaluate(exported, folder / "videos", config=config | {"eval.size": 48})
