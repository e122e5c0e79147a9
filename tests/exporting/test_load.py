"""An exported file goes wherever a model file does."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import tsm
from tests.inference.model_files import noise, write_timed_video
from tests.toys import colour_frames
from tsm import onnx_extra
from tsm.cli import main
from tsm.inference import onnx_session

STORED = Path(__file__).parents[1] / "fixtures/preprocessing_v3.onnx"


def same(ranking):
    return pytest.approx(dict(ranking), abs=1e-4)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clips of several sizes in class folders, and a recording with its events."""
    folder = tmp_path_factory.mktemp("data")
    for number in range(9):
        (path := folder / f"clips/{'abc'[number % 3]}/{number}.mkv").parent.mkdir(
            parents=True, exist_ok=True
        )
        write_timed_video(path, noise(4 + number, 30, 24 + 2 * number)[number:], range(4))
    write_timed_video(folder / "day.mkv", noise(24), np.arange(24) / 2)
    (folder / "events.csv").write_text(
        "path,label,start,end\nday.mkv,a,0,4\nday.mkv,b,4,8\nday.mkv,c,8,11.6\n"
    )
    return folder


def test_it_predicts_and_scores_recordings_as_its_model_does(files, data):
    model, exported = (tsm.load(path, "cpu") for path in files)
    assert (exported.classes, exported.clip_seconds) == (model.classes, model.clip_seconds)
    assert dict(exported.predict(noise(7))) == same(model.predict(noise(7)))
    assert dict(pickle.loads(pickle.dumps(exported)).predict(noise(7))) == same(
        model.predict(noise(7))
    )
    results = list(exported.predict_many(data / "clips", workers=1))
    assert len(results) == 9
    for video, ranking in results:
        assert dict(ranking) == same(model.predict(video))
    for ours, theirs in zip(*(r.scores(data / "day.mkv") for r in (model, exported)), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-4)
    ours, theirs = ([s[:3] for s in r.timeline(data / "day.mkv")] for r in (model, exported))
    assert ours and theirs == ours


def test_it_streams_as_its_model_does(files):
    ours, theirs = (tsm.load(path, "cpu").stream() for path in files)
    assert theirs.mode == ours.mode
    for frame in [*noise(5), *noise(2, 41, 23)]:
        assert dict(theirs.push(frame)) == same(ours.push(frame))


@pytest.mark.parametrize("region", [None, [0, 0, 0.5, 0.6], [0.1, 0.2, 0.9, 1]])
def test_it_is_watched_as_its_model_is_whatever_a_cameras_region(files, data, region):
    def events(path):
        camera = {"source": data / "day.mkv"} | ({"region": region} if region else {})
        lines = tsm.load(path, "cpu").watch(cameras={"cameras": {"door": camera}}, threshold=0.3)
        return {(x["label"], x["type"], x["time"]): x["confidence"] for x in lines if "label" in x}

    ours, theirs = map(events, files)
    assert ours and theirs == pytest.approx(ours, abs=1e-4)


def test_a_steps_memory_has_a_row_a_stream_and_starts_as_zeros(step_files):
    engine, frames = tsm.load(step_files[1])._engine(), torch.randn(3, 1, 3, 32, 32)
    _, (row,) = engine.step(frames[0], [], 4)
    apart = [engine.step(frames[1], [row], 4), engine.step(frames[2], [], 4)]
    logits, (rows,) = engine.step(frames[1:, 0], [torch.cat([row, 0 * row])], 4)
    torch.testing.assert_close(logits, torch.cat([each for each, _ in apart]))
    torch.testing.assert_close(rows, torch.cat([each for _, (each,) in apart]))


@pytest.mark.parametrize("live", [False, True])
def test_it_is_evaluated_as_its_model_is(files, data, live):
    options = {"events": True, "live": live, "config": {"device": "cpu", "data.workers": 0}}
    ours, theirs = (tsm.evaluate(path, data / "events.csv", **options) for path in files)
    assert theirs == ours and ours["events"]["events"] == 3


def changed(path, change):
    model = onnx.load(STORED)
    change(model)
    path.write_bytes(model.SerializeToString())
    return path


def node_of(model, op):
    return [node for node in model.graph.node if node.op_type == op][-1]


def test_version_3_opens():
    assert tsm.load(STORED).predict(colour_frames("red"))[0] == (
        "red",
        pytest.approx(0.91344, abs=1e-4),
    )


@pytest.mark.parametrize("op", ["Slice", "Div"])
def test_the_files_own_preprocessing_is_what_runs(tmp_path, op):
    def spoil(model):
        if op == "Div":
            node_of(model, "Div").op_type = "Mul"
        else:
            node = next(node for node in model.graph.node if node.op_type == "Slice")
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))

    frames, file = noise(2, 20, 60), changed(tmp_path / "m.onnx", spoil)
    frames[:, :, :15, 0] = 255
    whole = onnx_session.Session(file.read_bytes())
    (expected,) = whole(torch.from_numpy(frames)[None])[0].tolist()
    recognizer = tsm.load(file)
    assert dict(recognizer.predict(frames)) == same(zip(recognizer.classes, expected, strict=True))
    assert dict(recognizer.predict(frames)) != same(tsm.load(STORED).predict(frames))


def test_what_cannot_work_says_why(clip_files, data, tmp_path, monkeypatch, capsys):
    def error(command, *arguments):
        assert main([command, str(clip_files[1]), *map(str, arguments)]) == 1
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    video, source = data / "day.mkv", "model file that"
    assert source in error("features", video, "--out", "f.npz")
    assert source in error("timeline", video, "--out", "t.mp4")
    assert source in error("calibrate", data / "events.csv", "--out", "m.safetensors")
    assert source in error("export", "again.onnx")
    assert "--eval.crops 1" in error("evaluate", data / "clips", "--eval.crops", "3")
    assert "--eval.size 32" in error("evaluate", data / "clips", "--eval.size", "64")
    assert "auto for an ONNX file" in error("predict", video, "--precision", "fp16")
    with pytest.raises(tsm.TSMError, match=source):
        _ = tsm.load(STORED).model
    monkeypatch.setattr(onnx_session.onnxruntime, "get_available_providers", list)
    assert "onnxruntime-gpu" in error("predict", video, "--device", "cuda")
    monkeypatch.setattr(onnx_extra, "find_spec", lambda name: None)
    assert "pip install onnx onnxruntime" in error("predict", video)
    assert not list(tmp_path.iterdir())


def test_a_gpu_in_the_machine_does_not_stop_a_cpu_runtime(clip_files, data, monkeypatch):
    monkeypatch.setattr("tsm.evaluation.evaluate.join", lambda name: torch.device("cuda"))
    assert tsm.evaluate(clip_files[1], data / "clips", config={"data.workers": 0})["videos"] == 9


def with_metadata(**fields):
    def change(model):
        (entry,) = model.metadata_props
        entry.value = json.dumps(json.loads(entry.value) | fields)

    return change


def outside(name):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[3, 1, 1])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    return tensor


def outside_in_a_branch(model):
    branch = helper.make_graph([], "branch", [], [], [outside("w")])
    model.graph.node.append(helper.make_node("If", ["x"], ["y"], then_branch=branch))


def unlike_weights(model):
    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(np.zeros(7, np.int8), weight.name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.ClearField("metadata_props"), "lacks tsm's metadata"),
        (lambda m: setattr(m.metadata_props[0], "value", "[" * 100_000), "its metadata"),
        (with_metadata(version=4), "Upgrade tsm"),
        (with_metadata(classes=["one"]), "does not match its metadata"),
        (with_metadata(classes=3), "damaged"),
        (with_metadata(streaming=True), "damaged"),
        (with_metadata(streaming=None, takes_pixels=0), "damaged"),
        (lambda m: m.ClearField("graph"), "damaged"),
        (unlike_weights, "damaged"),
        (lambda m: setattr(node_of(m, "Div"), "op_type", "Divide"), "damaged"),
        (lambda m: setattr(node_of(m, "Div"), "domain", "com.example"), "no standard op"),
        (lambda m: m.graph.initializer.append(outside("w")), "other files"),
        (lambda m: node_of(m, "Constant").attribute[0].t.CopyFrom(outside("")), "other files"),
        (outside_in_a_branch, "other files"),
    ],
)
def test_a_foreign_or_changed_file_gets_one_message(tmp_path, monkeypatch, capfd, change, message):
    monkeypatch.chdir(tmp_path)
    np.ones(3, np.float32).tofile("weights.bin")
    with pytest.raises(tsm.TSMError, match=message) as caught:
        tsm.load(changed(tmp_path / "m.onnx", change))
    assert "m.onnx" in str(caught.value) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("length", [0, 1, 100, -9])
def test_a_file_that_is_cut_short_gets_one_message(tmp_path, length):
    (file := tmp_path / "m.ONNX").write_bytes(STORED.read_bytes()[:length])
    with pytest.raises(tsm.TSMError, match=r"m\.ONNX is damaged or was not written by"):
        tsm.load(file)


def test_an_absent_or_huge_file_is_refused_unread(tmp_path):
    with pytest.raises(tsm.TSMError, match="there is no model file"):
        tsm.load(file := tmp_path / "m.onnx")
    file.touch()
    os.truncate(file, 2**31)
    with pytest.raises(tsm.TSMError, match="over 2 GB"):
        tsm.load(file)


@pytest.mark.exhaustive
def test_it_runs_without_timm(clip_files, data):
    program = """
import sys
from tsm.cli import main
for command, given in ("predict", "day.mkv"), ("evaluate", "clips"):
    assert main([command, sys.argv[1], f"{sys.argv[2]}/{given}", "--data.workers", "0"]) == 0
assert not {"timm", "torchvision"} & sys.modules.keys()
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program, clip_files[1], data], cwd=root, check=True)
