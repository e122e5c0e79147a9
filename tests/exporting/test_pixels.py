"""The preprocessing in the graph agrees with ours."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import tsm
from tests.inference.model_files import noise
from tests.toys import ColourModel
from tsm.data import open_video
from tsm.data.batch import MAX_SURPLUS
from tsm.data.preprocessing import Preprocessing
from tsm.data.sampling import sample_segments
from tsm.exporting import pixels
from tsm.inference.onnx_session import Session
from tsm.inference.videos import run_on_video

EXAMPLE = Path(__file__).parents[2] / "examples/onnx_with_opencv.py"
VIDEO = Path(__file__).parents[1] / "fixtures/videos/bt601.mp4"
STEPS = Preprocessing(
    num_segments=2, size=8, crop_scale=0.875, mean=[0.4, 0.5, 0.6], std=[0.2, 0.25, 0.3]
)

# Twentieths of a side often end in a half, where float32 or another rounding would slip.
shares = st.integers(1, 20).map(lambda n: n / 20) | st.floats(0.001, 1)
spans = st.lists(st.just(0) | shares, min_size=2, max_size=2, unique=True).map(sorted)
geometries = st.fixed_dictionaries(
    {
        "size": st.integers(1, 40),
        "crop_scale": shares,
        "fit": st.sampled_from(["crop", "pad", "stretch"]),
        "antialias": st.booleans(),
        "region": st.none() | st.tuples(spans, spans).map(lambda s: np.ravel(s, "F").tolist()),
    }
)
sides = st.integers(1, 40) | st.integers(1, 300)


def preprocessing_alone(steps):
    shape = ["batch", steps.num_segments, 3, steps.size, steps.size]
    clips, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name in ("clips", "hidden", "shown")
    )
    nodes = [helper.make_node("Identity", ["clips"], [output.name]) for output in outputs]
    graph = helper.make_graph(nodes, "identity", [clips], outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    return Session(pixels.with_preprocessing(model, steps).SerializeToString())


@settings(max_examples=120)
@given(geometries, st.lists(st.tuples(sides, sides), min_size=1, max_size=4))
@example({"fit": "pad"}, [(5, 8), (8, 5), (1, 1), (1, 300)])
@example({"fit": "stretch"}, [(8, 8), (8, 90), (90, 8), (3, 200), (12, 16), (13, 15)])
@example({"crop_scale": 0.5, "size": 32}, [(5, 9), (7, 9), (1080, 1920)])
@example({"region": [0.35, 0.55, 0.95, 1], "size": 80}, [(110, 90), (50, 170)])
def test_any_frame_becomes_what_predict_makes_of_it(geometry, sizes):
    steps = replace(STEPS, **geometry)
    graph = preprocessing_alone(steps)
    for size in sizes:
        frames = torch.randint(256, (2, *size, 3), dtype=torch.uint8)
        expected = run_on_video(frames, steps, lambda clips: clips, torch.device("cpu"))
        difference = (graph(frames[None])[0] - expected).abs()
        levels = difference * 255 * torch.tensor(steps.std).view(3, 1, 1)
        seen = steps.seen(*size)
        if steps.antialias and seen.height * seen.width <= MAX_SURPLUS * steps.size**2:
            assert levels.max() < 0.02
        else:  # both round to uint8 after each axis, and may part at a half
            assert levels.max() < (1.001 if steps.antialias else 2.001)
            assert steps.size < 8 or levels.mean() < 0.25


def test_the_file_takes_pixels_and_gives_probabilities(clip_files):
    model, file = clip_files
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    (given,), (returned,) = session.get_inputs(), session.get_outputs()
    assert (given.name, given.type) == ("pixels", "tensor(uint8)")
    assert given.shape == ["batch", 4, "height", "width", 3]
    assert (returned.name, returned.shape) == ("probabilities", ["batch", 3])
    about = json.loads(session.get_modelmeta().custom_metadata_map["tsm"])
    assert (about["version"], about["takes_pixels"], about["int8"]) == (3, True, False)

    clips, recognizer = noise(12).reshape(3, 4, 30, 40, 3), tsm.load(model, "cpu")
    expected = [[p for _, p in sorted(recognizer.predict(clip))] for clip in clips]
    np.testing.assert_allclose(session.run(None, {"pixels": clips})[0], expected, atol=1e-5)
    assert np.ptp(expected, axis=0).max() > 0.01


def test_the_step_gives_a_streams_probabilities(step_files):
    model, file = step_files
    session, stream = onnxruntime.InferenceSession(file), tsm.load(model, "cpu").stream()
    memory = {x.name: np.zeros([1, *x.shape[1:]], np.float32) for x in session.get_inputs()[1:]}
    assert list(memory) == ["cache_0", "history"]
    for frame in [*noise(5), *noise(3, 41, 23)]:
        probabilities, *values = session.run(None, {"pixels": frame[None], **memory})
        memory = dict(zip(memory, values, strict=True))
        expected = [p for _, p in sorted(stream.push(frame))]
        np.testing.assert_allclose(probabilities[0], expected, atol=1e-5)
    assert sum(expected) != pytest.approx(1, abs=0.01)  # each class has its own sigmoid


@pytest.mark.parametrize("name", ["R6llTwEh07w.mp4", "v_SoccerJuggling_g23_c01.avi"])
def test_a_real_clip_gets_the_probabilities_of_predict(clip_files, external_data, name):
    (model, file), path = clip_files, external_data / "videos/real" / name
    with open_video(path) as video:
        clip = video.read(sample_segments(len(video), 4)).numpy()
    (probabilities,) = onnxruntime.InferenceSession(file).run(None, {"pixels": clip[None]})[0]
    for source, tolerance in (model, 1e-3), (file, 1e-6):
        expected = [p for _, p in sorted(tsm.load(source, "cpu").predict(path))]
        np.testing.assert_allclose(probabilities, expected, atol=tolerance)


def test_the_example_agrees_with_predict_and_needs_no_torch(clip_files):
    model, file = clip_files
    command = [sys.executable, "-X", "importtime", EXAMPLE, file, VIDEO]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    printed = {label: float(p) for p, label in map(str.split, result.stdout.splitlines())}
    assert printed == pytest.approx(dict(tsm.load(model, "cpu").predict(VIDEO)), abs=2e-3)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "cv2" in imported and not imported & {"torch", "tsm"}


def test_the_example_refuses_a_model_whose_frames_it_would_choose_wrongly(clip_files, tmp_path):
    (entry,) = (model := onnx.load(clip_files[1])).metadata_props
    entry.value = entry.value.replace('"uniform"', '"dense"')
    onnx.save(model, file := tmp_path / "dense.onnx")
    result = subprocess.run([sys.executable, EXAMPLE, file, VIDEO], capture_output=True, text=True)
    assert result.returncode == 1 and "dense clips" in result.stderr


def test_a_wrong_resize_leaves_no_file(tmp_path, monkeypatch):
    resize = pixels._resize
    monkeypatch.setattr(pixels, "_resize", lambda *given: resize(*given[:-1], antialias=False))
    with pytest.raises(tsm.TSMError, match="failed its check: a pixel"):
        tsm.export(ColourModel(), tmp_path / "m.onnx", True, classes=list("abc"), size=8)
    assert not list(tmp_path.iterdir())
