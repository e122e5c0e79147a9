import json
from collections import Counter

import pytest
import torch
from torch import nn

import tsm
from tests.toys import ColourModel, toy_config, write_colours
from tests.training.runs import FrozenColourModel, train
from tsm.config import TrainConfig, load_config, recipes
from tsm.data import VideoDataset
from tsm.training.batches import _order
from tsm.training.loop import fitted_settings
from tsm.training.network import build_network, resolve_config, start_training
from tsm.training.step import TrainingStep

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Its names suit the recipes that swap directions and that group by subject."""
    folder = write_colours(tmp_path_factory.mktemp("data"), per_class=3, classes=["blue", "red"])
    for video in list(folder.glob("*/*.mp4")):
        video.rename(video.with_stem(f"a_{video.stem}_t"))
    (folder / "blue").rename(folder / "go left")
    (folder / "red").rename(folder / "go right")
    return folder


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    network = {"backbone": "resnet10t", "shift": "causal", "shift_blocks": ["layer2"]}
    network |= {"non_local": ["layer2.0"], "temporal_pool": True, "leaky_relu": True}
    config = toy_config(train__epochs=1, train__lr=1e-3, data__size=32) | {"model": network}
    return tsm.train(data, tmp_path_factory.mktemp("run"), config=config)


@pytest.mark.parametrize("name", sorted(recipes().keys() - {"demo", "demo_events", "all_ops"}))
def test_each_recipe_takes_a_few_steps(data, tmp_path, name):
    small = {"model.pretrained": False, "data.size": 16, "data.workers": 0, "device": "cpu"}
    config = load_config(name, small | {"train.epochs": 1, "train.batch_size": 2, "eval.size": 18})
    metrics = json.loads((tsm.train(data, tmp_path, config=config) / "metrics.json").read_text())
    assert metrics["val"]["videos"] == 2 and 0 < metrics["epochs"][0]["loss"] < float("inf")
    for file in tmp_path.glob("*.safetensors"):  # hundreds of megabytes
        file.unlink()


def test_model_settings_reach_the_network(trained):
    expected = {"shift_blocks": ["layer2.0"], "non_local": ["layer2.0"], "temporal_pool": True}
    assert tsm.load(trained, "cpu").model.architecture.items() >= expected.items()


def test_fine_tuning_a_frozen_backbone_changes_only_the_classifier(trained, tmp_path, capsys):
    config = toy_config(model__start_from=trained, model__freeze="backbone", train__epochs=1)
    colours = write_colours(tmp_path / "data", per_class=1)
    run = tsm.train(colours, tmp_path / "run", config=config | {"data.size": 32})
    before, after = (tsm.load(folder, "cpu").model for folder in (trained, run))
    assert "replacing its classifier" in capsys.readouterr().err
    assert after.architecture == before.architecture | {"num_classes": 3}
    torch.testing.assert_close(
        after.backbone.state_dict(), before.backbone.state_dict(), rtol=0, atol=0
    )
    recorded = load_config(run / "config.yaml").model
    assert (recorded.backbone, recorded.shift, recorded.leaky_relu) == ("resnet10t", "causal", True)


def test_a_setting_given_at_its_default_changes_a_fine_tuned_network(trained, capsys):
    given = {"start_from": trained, "shift": "past_first", "temporal_pool": False}
    model = build_network(resolve_config({"model": given}).model, ["a", "b"])
    expected = {"shift": "past_first", "temporal_pool": False, "num_segments": 2}
    assert model.architecture.items() >= expected.items()
    assert "shift changes from causal to past_first" in capsys.readouterr().err
    with pytest.raises(tsm.TSMError, match="holds a resnet10t"):
        resolve_config({"model": {"start_from": trained, "backbone": "resnet18"}})


def test_partial_batch_norm_lets_a_new_non_local_block_learn():
    model = tsm.TSM(2, "resnet10t", 2, non_local=["layer2"])
    start_training(model, "batch_norm")
    model(torch.randn(1, 2, 3, 32, 32)).sum().backward()
    assert model.backbone.layer2.non_local0.norm.weight.grad.any()


def test_partial_batch_norm_trains_only_the_first_layer():
    model = nn.Sequential(*(nn.BatchNorm2d(1) for _ in range(3)))
    start_training(model, "batch_norm")
    assert [(m.training, m.bias.requires_grad) for m in model] == [(1, 1), (0, 0), (0, 0)]


def test_the_rate_follows_the_real_size_of_a_step():
    settings = TrainConfig(lr=0.02, reference_batch=128, batch_size=16, accumulate=2)
    assert fitted_settings(settings, 1000, 8).lr == pytest.approx(0.04)
    assert fitted_settings(settings, 16, 2).lr == pytest.approx(0.0025)
    assert fitted_settings(TrainConfig(), 1000, 8) == TrainConfig()


def test_the_rate_drops_after_the_given_epochs(data, tmp_path, capsys):
    settings = {"train__lr_drops": [1, 3, 4], "train__warmup": 0, "train__batch_size": 2}
    run = train(data, tmp_path, lambda: ColourModel(2), train__epochs=4, **settings)
    rates = [epoch["lr"] for epoch in json.loads((run / "metrics.json").read_text())["epochs"]]
    assert rates == pytest.approx([0.2, 0.02, 0.02, 0.002])
    assert "ends before the rate drops after epochs [4]" in capsys.readouterr().err


def test_clipping_bounds_a_step_and_the_average_lags_behind():
    model = FrozenColourModel().eval()
    config = TrainConfig(optimizer="sgd", lr=1, warmup=0, weight_decay=0, clip_norm=1e-3, ema=0.5)
    step, weights = TrainingStep(model, config, CPU, 100), [model.linear.weight.clone()]
    for _ in range(2):
        step(torch.randn(4, 2, 3, 4, 4), torch.tensor([0, 1, 2, 0]))
        weights.append(model.linear.weight.clone())
    assert 0 < (weights[1] - weights[0]).norm() <= 5e-3
    share = (step.result.linear.weight - weights[1]).norm() / (weights[2] - weights[1]).norm()
    assert share.item() == pytest.approx(2 ** (-2 / 3), abs=0.01)


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixing_is_the_same_in_all_frames(kind):
    model, seen = ColourModel(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    step = TrainingStep(model, TrainConfig(**{kind: 50.0}), CPU, 1, num_classes=3)
    step(torch.arange(2.0).view(2, 1, 1, 1, 1).expand(2, 4, 3, 32, 32), torch.tensor([0, 1]))
    (clips,) = seen
    assert 0.05 < clips[0].mean() < 0.95 and torch.equal(clips[:, 0], clips[:, 3])


def test_balancing_draws_a_rare_class_as_often_as_a_common_one(tmp_path):
    for name in ["rare/0.mp4", *(f"common/{n}.mp4" for n in range(99))]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    dataset = VideoDataset(tmp_path)
    drawn = Counter(
        dataset.labels[i]
        for epoch in range(10)
        for i in _order(dataset, TrainConfig(balance=True), epoch)
    )
    assert 450 < drawn[0] < 550 and drawn.total() == 1000
