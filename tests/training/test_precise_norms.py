from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tsm
from tests.ops.checks import on_kernels
from tests.toys import toy_config, write_colours
from tests.training.runs import FrozenColourModel, train
from tsm.training.network import start_training
from tsm.training.precise_norms import measure_norms


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"))


def test_the_statistics_are_those_of_all_batches_together_without_dropout():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(3), nn.BatchNorm2d(3).eval())
    batches = [torch.randn(size, 3, 4, 4) + size for size in (2, 3, 7)]
    measure_norms(model, batches, torch.float32)
    variance, mean = torch.var_mean(torch.cat(batches), (0, 2, 3), correction=0)
    torch.testing.assert_close((model[1].running_mean, model[1].running_var), (mean, variance))
    assert not model[2].running_mean.any()
    assert [layer.training for layer in model] == [True, True, False]
    assert not model[1]._forward_pre_hooks


@on_kernels
@pytest.mark.parametrize("freeze", ["none", "batch_norm"])
def test_a_fused_model_gets_the_statistics_of_a_plain_one(backend, freeze):
    fused = tsm.TSM(3, "resnet10t", 2).to(backend.device)
    start_training(fused, freeze)
    before, (plain := deepcopy(fused)).fused = deepcopy(fused), False
    batches = torch.randn(2, 2, 2, 3, 40, 40, device=backend.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(5 * (backend.name == "cuda")):  # until it replays
            fused(batches[0]).sum().backward()
        for model in fused, plain:
            measure_norms(model, batches, torch.float32)
    for norm, other, old in zip(fused.modules(), plain.modules(), before.modules(), strict=True):
        if isinstance(norm, nn.BatchNorm2d):
            torch.testing.assert_close(norm.running_var, other.running_var, atol=1e-5, rtol=1e-4)
            assert torch.equal(norm.running_var, old.running_var) != norm.training


def test_only_the_saved_statistics_change_and_resuming_repeats_them(data, tmp_path):
    settings = {"train__epochs": 2, "train__batch_size": 4, "train__ema": 0.9}
    usual = load_file(train(data, tmp_path / "usual", **settings) / "model.safetensors")
    file = train(data, tmp_path / "run", train__precise_bn=9, **settings) / "model.safetensors"
    content, precise = file.read_bytes(), deepcopy(load_file(file))
    changed = {name for name in usual if not torch.equal(usual[name], precise[name])}
    assert changed == {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}
    # A third of the clips have 220 in a channel, and the rest 30.
    expected = (190 / 255 / torch.tensor(tsm.data.batch.IMAGENET_STD)) ** 2 * 2 / 9
    torch.testing.assert_close(precise["norm.running_var"], expected, rtol=0.2, atol=0)
    train(data, tmp_path / "run", resume=True, **settings)
    assert file.read_bytes() == content


def test_a_model_without_a_learning_norm_is_told_so(data, tmp_path, capsys):
    train(data, tmp_path, FrozenColourModel, train__precise_bn=5, train__epochs=1)
    assert "train.precise_bn has no effect" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_replayed_run_with_a_teacher_ends_with_precise_statistics(data, tmp_path):
    config = toy_config(data__size=64, train__lr=1e-3, train__batch_size=4, device="cuda")
    config["train.precise_bn"] = 10
    teacher = tsm.train(data, tmp_path / "teacher", config=config)
    student = tsm.train(data, tmp_path / "student", config=config | {"train.teacher": teacher})
    assert tsm.evaluate(student, data, "val")["top1"] == 1
