import json
import logging
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tsm
from tests.inference.model_files import write_model
from tests.toys import ColourModel
from tsm import onnx_extra
from tsm.cli import main
from tsm.exporting import trace

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVERYTHING = {
    "heads": ["context", "adaptive", "attention"],
    "stem": "im2col",
    "non_local": ["layer2"],
    "temporal_pool": True,
    "shift_blocks": ["layer3"],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_layer_becomes_standard_ops_with_a_free_batch(tmp_path):
    path = write_model(tmp_path / "model.safetensors", classes=["é", "b"], **EVERYTHING)
    assert main(["export", str(path), "model.onnx"]) == 0
    proto = onnx.load("model.onnx")
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    assert b"heads.py" not in proto.SerializeToString()

    session = onnxruntime.InferenceSession("model.onnx")
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["tsm"])
    stored = json.loads((FIXTURES / "onnx_metadata_v1.json").read_text())
    assert metadata["classes"] == ["é", "b"] and metadata.keys() >= stored.keys()
    assert metadata["preprocessing"].items() >= stored["preprocessing"].items()
    assert metadata["version"] == stored["version"]
    clips = torch.randn(1, 4, 3, 32, 32)
    (logits,) = session.run(["logits"], {"clips": clips.numpy()})
    expected = tsm.load(path, "cpu").model(clips).detach()
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_the_streaming_step_takes_and_returns_its_caches(tmp_path):
    blocks = ["layer1", "layer4"]
    path = write_model(tmp_path / "model.safetensors", shift="causal", shift_blocks=blocks)
    assert main(["export", str(path), "step.onnx", "--streaming"]) == 0
    session = onnxruntime.InferenceSession("step.onnx")
    shapes = {entry.name: entry.shape for entry in session.get_inputs()[1:]}
    assert shapes == {"cache_0": ["batch", 8, 8, 8], "cache_1": ["batch", 32, 2, 2]}

    caches = {name: np.zeros([1, *shape[1:]], np.float32) for name, shape in shapes.items()}
    clip, logits = torch.randn(4, 3, 32, 32), []
    for frame in clip:
        outputs = ["logits", "next_cache_0", "next_cache_1"]
        frame_logits, *values = session.run(outputs, {"frame": frame[None].numpy(), **caches})
        caches = dict(zip(caches, values, strict=True))
        logits.append(frame_logits)
    expected = tsm.load(path, "cpu").model(clip[None]).detach()
    np.testing.assert_allclose(np.mean(logits, axis=0), expected, atol=1e-4)


def test_a_wrong_result_leaves_no_file(tmp_path, monkeypatch, capsys):
    class Zeros(torch.nn.Module):
        def forward(self, clips):
            return 0 * clips[:, 0, :, 0, 0]

    real = trace.trace
    monkeypatch.setattr(trace, "trace", lambda model, *rest: real(Zeros().eval(), *rest))
    assert main(["export", str(write_model(tmp_path / "m.safetensors")), "m.onnx"]) == 1
    assert "failed its check" in capsys.readouterr().err
    assert not (tmp_path / "m.onnx").exists()


def test_mistakes_are_named(tmp_path, monkeypatch, capsys):
    def error(*arguments):
        assert main(["export", "m.safetensors", *arguments]) == 1
        return capsys.readouterr().err

    write_model(tmp_path / "m.safetensors", shift="causal", heads=["context"])
    assert "without --streaming" in error("m.onnx", "--streaming")
    assert "must end in .onnx" in error("m.safetensors")
    assert "no folder absent" in error("absent/m.onnx")
    assert "for the DATA of --int8" in error("m.onnx", "--data.root", "videos")
    write_model(tmp_path / "m.safetensors", "test_resnet", in_channels=10)
    assert "takes optical flow" in error("m.onnx", "--preprocessing")
    monkeypatch.setattr(onnx_extra, "find_spec", lambda name: None)
    assert "pip install onnx" in error("m.onnx")


def test_a_module_of_ones_own_is_exported_and_left_in_training():
    model = ColourModel()
    assert tsm.export(model, "m.onnx", classes=list("abc"), size=8, num_segments=2) < 1e-5
    clips = torch.randn(1, 2, 3, 8, 8)
    (logits,) = onnxruntime.InferenceSession("m.onnx").run(None, {"clips": clips.numpy()})
    assert model.training
    np.testing.assert_allclose(logits, model.eval()(clips).detach(), atol=1e-5)
    with pytest.raises(tsm.TSMError, match="needs classes"):
        tsm.export(model, "other.onnx")


def test_a_module_that_cannot_be_traced_is_told_why(tmp_path):
    class Looping(ColourModel):
        def forward(self, clips):
            return torch.cat([ColourModel.forward(self, clip[None]) for clip in clips])

    with pytest.raises(tsm.TSMError, match=r"cannot trace this module.*batch"):
        tsm.export(Looping(), "m.onnx", classes=list("abc"), size=8, num_segments=2)
    assert not list(tmp_path.iterdir())


def test_logging_is_left_as_the_program_had_it(request):
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    logging.disable(logging.INFO)
    with trace.quiet():
        assert not logging.root.isEnabledFor(logging.WARNING)
    assert logging.root.manager.disable == logging.INFO
