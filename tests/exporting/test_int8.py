import json
import re
import shutil
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import tsm
from tests.inference.model_files import noise, write_model
from tests.toys import COLOURS, ColourModel, colour_frames, write_colours
from tsm.cli import main
from tsm.data.loader import Decoding
from tsm.exporting.trial import Trial, agreement

ABOUT = {"classes": list(COLOURS), "size": 16, "num_segments": 2, "config": {"data.workers": 0}}


class ShiftingColours(nn.Module):
    """It answers with a clip's strongest colour, by way of three convolutions and a shift."""

    def __init__(self):
        super().__init__()
        stem, first, second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 8, 1), nn.Conv2d(8, 3, 1)
        nn.init.dirac_(stem.weight)
        with torch.no_grad():
            first.weight[5:, :, 0, 0] += 3 * torch.eye(3)
            second.weight[:, 5:, 0, 0] += 3 * torch.eye(3).flip(0)
        self.layers = nn.Sequential(stem, first, nn.ReLU(), tsm.TemporalShift(2), second)

    def forward(self, clips):
        return self.layers(clips.flatten(0, 1)).unflatten(0, (-1, 2)).mean((1, 3, 4)) / 5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for split, count in ("train", 2), ("val", 1), ("test", 1):
        write_colours(folder / split, count)
    return folder


@pytest.fixture
def opened(monkeypatch):
    """The split of each video that is opened, in order."""
    splits, open_source = [], Decoding.open_source

    def noting(self, path):
        splits.append(path.parts[-3])
        return open_source(self, path)

    monkeypatch.setattr(Decoding, "open_source", noting)
    return splits


def ops_as_run(file):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(optimised := file.with_name("optimised.onnx"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(optimised).graph.node)


def test_it_calibrates_on_training_clips_and_reports_on_others(data, tmp_path, opened, capsys):
    tsm.export(model := ShiftingColours(), file := tmp_path / "m.onnx", True, int8=data, **ABOUT)
    assert opened == ["train"] * 6 + ["val"] * 6
    heading, *rows = capsys.readouterr().err.splitlines()[-3:]
    assert heading == "On 3 validation clips, int8 gives PyTorch's answer for 100.0%:"
    for row, name in zip(rows, ["PyTorch", "int8"], strict=True):
        assert re.fullmatch(rf" +{name} +top-1 100.0%, [\d.]+ ms a clip", row)

    onnx.checker.check_model(proto := onnx.load(file))
    assert json.loads(proto.metadata_props[0].value)["int8"]
    ops = ops_as_run(file)
    assert (ops["Conv"], ops["QLinearConv"]) == (1, 2) and ops["QLinearConcat"]  # of the shift
    saved = tsm.save(model, tmp_path / "m.safetensors", list(COLOURS), 16, num_segments=2)
    for name in COLOURS:
        expected = dict(tsm.load(saved, "cpu", model=model).predict(colour_frames(name)))
        assert dict(tsm.load(file).predict(colour_frames(name))) == pytest.approx(
            expected, abs=0.02
        )


def test_a_video_that_calibration_leaves_out_is_named(data, tmp_path, caplog):
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "data/train/red/broken.mp4").write_text("not a video")
    tsm.export(ShiftingColours(), tmp_path / "m.onnx", int8=tmp_path / "data", **ABOUT)
    assert "broken.mp4: not a video" in caplog.text


def test_the_command_reads_data_as_evaluate_does(data, tmp_path, monkeypatch):
    def stop(trial):
        raise SystemExit([row.name for row in trial._training.catalog.splits["train"]])

    monkeypatch.setattr(Trial, "calibration_clips", stop)
    model = write_model(tmp_path / "m.safetensors", "test_resnet", COLOURS)
    (table := tmp_path / "list.csv").write_text("a,b,split\nred/s1.mp4,red,train\n")
    flags = "--data.root", data / "train", "--data.columns", "{path: a, label: b}"
    flags += "--data.fold", 1, "--data.workers", 0
    with pytest.raises(SystemExit) as stopped:
        main(["export", *map(str, [model, tmp_path / "m.onnx", "--int8", table, *flags])])
    assert stopped.value.code == ["red/s1.mp4"]


def test_with_several_labels_an_answer_is_all_the_classes_that_hold():
    before = torch.tensor([[3.0, 1], [-2, -3], [-2, -3], [1, 2]])
    after = torch.tensor([[3.0, -1], [-3, -2], [-3, -2], [2, 1]])
    assert agreement(before, after, multi_label=True) == 0.75
    assert agreement(before, after, multi_label=False) == 0.25


def test_data_without_training_clips_is_refused_before_the_work(data, tmp_path, opened):
    shutil.copytree(data / "test", tmp_path / "data/test")
    with pytest.raises(tsm.TSMError, match="train"):
        tsm.export(ShiftingColours(), tmp_path / "m.onnx", int8=tmp_path / "data", **ABOUT)
    assert not opened and not (tmp_path / "m.onnx").exists()


@pytest.mark.exhaustive
def test_a_model_without_convolutions_is_refused(data, tmp_path):
    with pytest.raises(tsm.TSMError, match="several convolutions"):
        tsm.export(ColourModel(), tmp_path / "m.onnx", int8=data, **ABOUT)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {"heads": ["context", "attention"], "non_local": ["layer2"], "stem": "im2col"}),
        ("--streaming --preprocessing", {"shift": "causal"}),
        ("--preprocessing", {"backbone": "mobilenetv2_035"}),
    ],
)
def test_each_form_stays_near_its_model(data, tmp_path, capsys, flags, options):
    for split in "train", "test":
        shutil.copytree(data / split, tmp_path / "data" / split)
    (tmp_path / "data/train/red/broken.mp4").write_text("not a video")
    options = {"backbone": "test_resnet", "classes": COLOURS} | options
    model, file = write_model(tmp_path / "m.safetensors", **options), tmp_path / "m.onnx"
    arguments = [model, file, "--int8", tmp_path / "data", *flags.split()]
    assert main(["export", *map(str, arguments)]) == 0
    assert "On 6 training clips" in capsys.readouterr().out
    assert ops_as_run(file)["QLinearConv"] >= 10
    ours, theirs = (tsm.load(path, "cpu").stream() for path in (model, file))
    for frame in noise(6):
        assert dict(theirs.push(frame)) == pytest.approx(dict(ours.push(frame)), abs=0.1)
