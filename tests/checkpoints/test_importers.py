import argparse
import collections
import os
import pickle
import re
import runpy

import numpy as np
import pytest
import torch

import tsm
from tests.checkpoints import peer_networks as peers
from tests.models.weights import randomised
from tsm.checkpoints.importers.convert import convert
from tsm.checkpoints.importers.pickles import read_checkpoint
from tsm.checkpoints.model_file import load_model
from tsm.cli import main

TOLERANCE = {"atol": 5e-4, "rtol": 0}
RECORDED = [
    "mit_mobilenetv2",
    "mit_online_mobilenetv2",
    "mit_resnet50",
    "mit_resnet50_flow",
    "mit_resnet50_nonlocal",
    "mmaction2_mobilenetv2",
    "mmaction2_resnet50",
    "paddlevideo_pptsm_resnet50",
    "paddlevideo_resnet50",
]
OLD_CONFIG = """/home/me/my configs/_base_/tsm.py
model = dict(backbone=dict(type='ResNetTSM', num_segments=16, shift_div=4, temporal_pool=True))
/home/me/my configs/tsm_dense.py
_base_ = ['_base_/tsm.py']
model = dict(backbone=dict(num_segments=4))
test_cfg = dict(average_clips='score')
img_norm_cfg = dict(mean=[51, 102, 127.5], std=[255, 255, 255], to_bgr=False)
work_dir = __import__('pathlib').Path('ran').touch()
val_pipeline = [
    dict(type='DenseSampleFrames', num_clips=4),
    dict(type='Resize', scale=(-1, 128)),
    dict(type='CenterCrop', crop_size=96),
    dict(type='Normalize', **img_norm_cfg),
]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield
    for file in tmp_path.rglob("*.*"):  # up to 170 MB each
        file.unlink()


@pytest.fixture(scope="module")
def small():
    return peers.resnet("resnet18", 4)


def saved(tmp_path, content, name="checkpoint.pth", **options):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    torch.save(content, tmp_path / name, **options)
    return tmp_path / name


@pytest.mark.parametrize("name", RECORDED)
def test_matches_the_logits_recorded_from_the_peer(name, external_data, tmp_path):
    maker = runpy.run_path(external_data / "checkpoints/make.py")
    case = maker["load_case"](external_data / f"checkpoints/{name}.json")
    path = tmp_path / case["file"]
    path.parent.mkdir(exist_ok=True)
    maker["write_checkpoint"](case, path)
    model, expected = convert(path).model, torch.tensor(case["logits"])
    clips = torch.from_numpy(maker["make_input"](case["input_shape"]))
    logits = model(clips)[0] if expected.ndim == 1 else model.classifier(model.backbone(clips[0]))
    torch.testing.assert_close(logits, expected, **TOLERANCE)


@pytest.mark.parametrize(
    ("backbone", "frames", "div", "options"),
    [
        ("resnet101", 3, 8, {"every": 2}),
        ("resnet34", 16, 4, {"pooled": True}),
        ("resnext50_32x4d", 2, 8, {}),
        ("resnet18", 3, 8, {"every": 0}),
    ],
)
def test_the_papers_networks(backbone, frames, div, options, tmp_path):
    clip, logits, weights = peers.resnet(backbone, frames, div, **options)
    content = {"state_dict": peers.as_paper(weights), "best_prec1": np.float64(74.1)}
    name = f"TSM_x_RGB_{backbone}_shift{div}_blockres_avg_segment{frames}_e50_dense/ckpt.pth.tar"
    result = convert(saved(tmp_path, content, name, _use_new_zipfile_serialization=False))
    torch.testing.assert_close(result.model(clip[None])[0], logits, **TOLERANCE)
    assert result.assumed.keys() == {"classes", "clip_seconds"}
    assert result.info.preprocessing.sampling == "dense"


@pytest.mark.parametrize("zipped", [True, False])
def test_mmaction2_brings_its_config_and_leaves_its_training_state(zipped, tmp_path):
    clip, logits, weights = peers.resnet("resnet18", 4, 4, pooled=True)
    content = {
        "state_dict": peers.as_mmaction2(weights) | {"data_preprocessor.mean": torch.zeros(3)},
        "meta": {"config": OLD_CONFIG},
        "message_hub": argparse.Namespace(history=np.arange(3.0), statistic=np.mean),
        "optimizer": collections.defaultdict(list, {0: [1]}),
    }
    result = convert(saved(tmp_path, content, _use_new_zipfile_serialization=zipped))
    torch.testing.assert_close(result.model(clip[None])[0], logits, **TOLERANCE)
    assert vars(result.info.preprocessing) == {
        **{"region": None, "fit": "crop"},
        **{"num_segments": 4, "size": 96, "crop_scale": 0.75, "sampling": "dense"},
        **{"mean": [0.2, 0.4, 0.5], "std": [1, 1, 1], "antialias": False, "average": "logits"},
        "three_crop_size": 128,
    }
    assert not (tmp_path / "ran").exists()


def resizing(scale, crop, size):
    return f"dict(type='Resize', scale={scale}), dict(type='{crop}', crop_size={size})"


def run_of(interval):
    return f"dict(type='SampleFrames', clip_len=4, frame_interval={interval}, num_clips=10)"


@pytest.mark.parametrize(
    ("pipeline", "line", "is_ignored"),
    [
        (resizing((455, 256), "CenterCrop", 160), "62.5% to 160 px", False),
        (resizing((-1, 128), "CenterCrop", (96, 96)), "75.0% to 96 px", False),
        (resizing((-1, 128), "ThreeCrop", 128), "100.0% to 128 px", False),
        (resizing((-1, 128), "CenterCrop", (96, 64)), "87.5% to 224 px", True),
        (resizing("(99, 99), keep_ratio=False", "CenterCrop", 96), "87.5% to 224 px", True),
        (run_of(16), "4, dense sampling", False),
        (run_of(2), "4, dense sampling", True),
    ],
)
def test_mmaction2s_pipeline_is_followed_or_named(pipeline, line, is_ignored, tmp_path, capsys):
    weights = peers.as_mmaction2(peers.resnet("resnet18", 2, every=0)[2])
    config = f"model = dict(backbone=dict(type='ResNet'))\ntest_pipeline = [{pipeline}]"
    path = saved(tmp_path, {"state_dict": weights, "meta": {"config": config}})
    assert main(["import", str(path), str(tmp_path / "model.safetensors")]) == 0
    out = capsys.readouterr().out
    assert line in out and ("Ignored" in out) == is_ignored


def test_mmaction2s_flow_without_a_shift_brings_its_frames_and_normalisation(tmp_path):
    weights = peers.resnet("resnet18", 2, every=0)[2] | {"conv1.weight": torch.ones(64, 10, 7, 7)}
    config = """model = dict(backbone=dict(type='ResNet', in_channels=10))
val_pipeline = [
    dict(type='DenseSampleFrames', clip_len=5, num_clips=5),
    dict(type='Normalize', mean=[128, 128], std=[128, 128]),
]"""
    content = {"state_dict": peers.as_mmaction2(weights), "meta": {"config": config}}
    steps = convert(saved(tmp_path, content)).info.preprocessing
    assert (steps.num_segments, steps.mean, steps.std) == (5, [128 / 255] * 10, [128 / 255] * 10)


@pytest.mark.parametrize("affinity", ["gaussian", "dot_product"])
def test_mmaction2s_non_local_blocks(affinity, tmp_path):
    options = {"shift": "none", "non_local": ["layer2.0"], "non_local_affinity": affinity}
    model = randomised(tsm.TSM(3, "resnet18", 2, **options)).eval()
    names = {"query": "theta.conv", "key": "phi.0.conv", "value": "g.0.conv"}
    names |= {"out": "conv_out.conv", "norm": "conv_out.bn"}
    weights = {f"fc.{key}": tensor for key, tensor in model.classifier.state_dict().items()}
    for key, tensor in model.backbone.state_dict().items():
        if match := re.fullmatch(r"layer2\.non_local0\.(\w+)\.(\w+)", key):
            key = f"layer2.0.non_local_block.{names[match[1]]}.{match[2]}"
            weights[key] = tensor[..., None] if tensor.ndim == 4 else tensor
        else:
            weights[key.replace("layer2.0.", "layer2.0.block.")] = tensor
    content = {"state_dict": peers.as_mmaction2(weights)}
    with pytest.raises(tsm.TSMError, match="no config"):
        convert(saved(tmp_path, content))
    config = f"model = dict(backbone=dict(num_segments=2, non_local_cfg=dict(mode='{affinity}')))"
    imported = convert(saved(tmp_path, content | {"meta": {"cfg": config}})).model
    clips = torch.randn(1, 2, 3, 32, 32)
    assert torch.equal(imported(clips), model(clips))


def test_paddlevideo_shifts_by_the_number_of_frames(tmp_path):
    clip, logits, weights = peers.resnet("resnet101", 6, 6, future_first=False)
    peers.save_as_paddlevideo(weights, tmp_path / "TSM.pdparams", protocol=2)
    model = convert(tmp_path / "TSM.pdparams", num_segments=6).model
    torch.testing.assert_close(model(clip[None])[0], logits, **TOLERANCE)


def test_only_its_name_tells_that_paddlevideo_does_not_shift(tmp_path):
    clip, logits, weights = peers.resnet("resnet18", 8, every=0)
    peers.save_as_paddlevideo(weights, tmp_path / "TSN_k400.pdparams", protocol=2)
    result = convert(tmp_path / "TSN_k400.pdparams")
    torch.testing.assert_close(result.model(clip[None])[0], logits, **TOLERANCE)
    assert not result.guess
    unnamed = convert((tmp_path / "TSN_k400.pdparams").rename(tmp_path / "best.pdparams"))
    assert unnamed.model.architecture["shift"] == "past_first" and "TSN" in unnamed.guess


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("type='Recognizer3D', backbone=dict(type='C2D')", "its backbone is C2D"),
        ("backbone=dict(type='timm.resnetblur18')", "its backbone is timm.resnetblur18"),
        ("backbone=dict(type='ResNet', strides=(1, 2, 2, 1))", "its strides"),
        ("backbone=dict(type='ResNet', dilations=(1, 1, 1, 2))", "its dilations"),
        ("backbone=dict(act_cfg=dict(type='GELU'))", "its activation is GELU"),
        ("backbone=dict(conv_cfg=dict(type='ConvWS'))", "its convolution is ConvWS"),
        ("backbone=dict(norm_cfg=dict(type='BN', eps=1e-3))", "its norm's eps is 0.001"),
        ("backbone=dict(), cls_head=dict(type='TPNHead')", "its head is TPNHead"),
    ],
)
def test_mmaction2s_other_networks_are_refused_by_name(model, message, tmp_path):
    content = {"state_dict": {"cls_head.fc_cls.bias": torch.ones(5)}}
    with pytest.raises(tsm.TSMError, match=message):
        convert(saved(tmp_path, content | {"meta": {"cfg": f"model = dict({model})"}}))


def test_without_a_config_only_its_name_gives_c2d_away(tmp_path, capsys):
    path = saved(tmp_path, peers.as_mmaction2(peers.resnet("resnet18", 2, every=0)[2]))
    assert main(["import", str(path), "m.safetensors"]) == 0
    assert "Assumed    TSN (it has no config, and C2D" in capsys.readouterr().out
    with pytest.raises(tsm.TSMError, match="by its name it is C2D"):
        convert(path.rename(tmp_path / "c2d_imagenet-pretrained-r50.pth"))


def test_imagenets_mobilenet_is_not_taken_for_the_online_demo(tmp_path):
    weights = {"features.18.1.weight": torch.ones(1280), "classifier.bias": torch.ones(1000)}
    with pytest.raises(tsm.TSMError, match="ImageNet's MobileNetV2"):
        convert(saved(tmp_path, weights))


def test_the_command_says_what_it_assumed_and_overwrites_nothing(small, tmp_path, capsys):
    clip, logits, weights = small
    saved(tmp_path, peers.as_paper(weights))
    (tmp_path / "names.txt").write_text("e\nd\nc\nb\na\n")
    line = "import checkpoint.pth m.safetensors --num_segments 4 --classes names.txt"
    assert main(line.split()) == 0
    out = capsys.readouterr().out
    assert "5, from 'e' to 'a'" in out and "Assumed    --shift_div 8, --sampling uniform" in out
    model, info = load_model(tmp_path / "m.safetensors")
    torch.testing.assert_close(model.eval()(clip[None])[0], logits, **TOLERANCE)
    assert info.classes == list("edcba")
    assert (info.preprocessing.size, info.preprocessing.three_crop_size) == (224, 256)
    assert main(line.split()) == 1
    assert "m.safetensors exists" in capsys.readouterr().err


BLOCK = "module.base_model.layer4.1"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({f"{BLOCK}.bn2.bias": None}, {}, "missing: backbone.layer4.1.bn2.bias"),
        ({"module.new_fc.weight": None}, {}, "classifier.weight is missing"),
        ({f"{BLOCK}.se.weight": torch.ones(1)}, {}, "left over: base_model.layer4.1.se.weight"),
        ({"module.base_model.fc.bias": torch.ones(5)}, {}, "left over: new_fc.bias"),
        ({f"{BLOCK}.bn2.bias": torch.ones(1)}, {}, r"bn2.bias has the shape \[1\], not \[512\]"),
        ({f"{BLOCK}.net.conv1.weight": torch.ones(1)}, {}, "shifts whole blocks"),
        ({"module.base_model.conv1.weight": torch.ones(64, 15, 7, 7)}, {}, "neither RGB nor"),
        ({"epoch": 3}, {}, "no state dict"),
        ({}, {"classes": ["a"]}, "5 classes, but the list of names has 1"),
        ({}, {"shift_div": 6}, "other channels out of 64"),
        ({}, {"num_segments": 0}, "num_segments"),
        ({}, {"clip_seconds": 0}, "clip_seconds"),
    ],
)
def test_refuses_what_does_not_fit(small, changes, options, message, tmp_path):
    weights = {k: v for k, v in (peers.as_paper(small[2]) | changes).items() if v is not None}
    with pytest.raises(tsm.TSMError, match=f"checkpoint.pth.*{message}"):
        convert(saved(tmp_path, weights), **options)


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("call", [Call(os.mkdir, ("ran",)), Call(exec, ("open('ran', 'w')",))])
@pytest.mark.parametrize("form", ["zip", "legacy", "paddle"])
def test_nothing_in_a_checkpoint_runs(form, call, tmp_path):
    content = {"state_dict": {"base_model.conv1.weight": call}}
    if form == "paddle":
        path = tmp_path / "model.pdparams"
        path.write_bytes(pickle.dumps(content))
    else:
        path = saved(tmp_path, content, _use_new_zipfile_serialization=form == "zip")
    with pytest.raises(tsm.TSMError, match=r"plain data|no state dict"):
        convert(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["x.pth", "x.pdparams"])
@pytest.mark.parametrize(
    "content", [b"", b"<html>", pickle.dumps([1], 2), pickle.dumps({"w": np.array([None])}, 2)]
)
def test_other_files_are_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tsm.TSMError, match=f"{name} is damaged"):
        convert(tmp_path / name)


def test_the_old_format_is_read_exactly_or_refused(tmp_path):
    grid = torch.arange(24.0).view(4, 6)
    weights = {"whole": grid, "view": grid[1:, ::2].T, "empty": torch.empty(0, 2)}
    weights |= {"parameter": torch.nn.Parameter(grid.half()), "count": torch.tensor(7)}
    path = saved(tmp_path, {"state_dict": weights}, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_checkpoint(path)["state_dict"], weights, atol=0, rtol=0)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(tsm.TSMError, match="damaged"):
            read_checkpoint(path)


def test_an_ordered_dict_as_python_2_pickled_it(tmp_path):
    class Old:
        def __reduce__(self):
            return collections.OrderedDict, ([["fc.bias", torch.ones(2)]],)

    path = saved(tmp_path, {"state_dict": Old()}, _use_new_zipfile_serialization=False)
    assert read_checkpoint(path)["state_dict"]["fc.bias"].tolist() == [1, 1]
