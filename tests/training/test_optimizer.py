import pytest
import torch

import tsm
from tests.toys import ColourModel
from tsm.config import TrainConfig
from tsm.training.optimizer import make_optimizer, make_schedule, paper_groups


def test_only_weights_decay_and_frozen_parameters_are_left_out():
    model = ColourModel()
    model.norm.bias.requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = tsm.parameter_groups(model, weight_decay=0.1)
    decays = {names[p]: group["weight_decay"] for group in groups for p in group["params"]}
    assert decays == {"linear.weight": 0.1, "linear.bias": 0, "norm.weight": 0}


@pytest.mark.parametrize(
    ("steps", "warmup", "expected"),
    [(5, 0.4, [1 / 3, 2 / 3, 1, 0.75, 0.25]), (2, 0, [1, 0.5]), (1, 0.9, [1])],
)
def test_the_rate_rises_then_falls_and_no_step_is_wasted(steps, warmup, expected):
    optimizer = torch.optim.SGD(ColourModel().parameters(), lr=1)
    schedule = make_schedule(optimizer, steps, warmup)
    rates = []
    for _ in range(steps):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize(("optimizer", "classifier"), [("adamw", 1), ("sgd", 5)])
def test_the_rate_decays_down_the_blocks_but_for_their_gates(optimizer, classifier):
    model = tsm.TSM(3, "test_vit", size=16, shift_gate=True)
    config = TrainConfig(optimizer=optimizer, lr=1, layer_decay=0.5)
    groups = make_optimizer(model, config, torch.device("cpu")).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    blocks = model.backbone.blocks
    assert [rates[block.mlp.fc1.weight] for block in blocks] == [2**-n for n in range(6, 0, -1)]
    assert (rates[model.backbone.pos_embed], rates[model.classifier.weight]) == (2**-7, classifier)
    assert {rates[block.norm1.shift.gate] for block in blocks} == {30}


def test_a_module_of_ones_own_has_no_layers_to_decay():
    with pytest.raises(tsm.TSMError, match=r"train\.layer_decay needs a tsm\.TSM"):
        make_optimizer(ColourModel(), TrainConfig(layer_decay=0.5), torch.device("cpu"))


def test_position_embeddings_do_not_decay():
    model = tsm.TSM(3, "test_vit", size=16)
    (spared,) = (group for group in tsm.parameter_groups(model) if not group["weight_decay"])
    assert model.backbone.pos_embed in set(spared["params"])


def test_the_papers_multipliers():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 1, 1), torch.nn.BatchNorm2d(1), torch.nn.Linear(1, 1)
    )
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = paper_groups(model, lr=1, weight_decay=1)
    assert {names[p]: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]} == {
        **{"0.weight": (1, 1), "0.bias": (2, 0), "1.weight": (1, 0), "1.bias": (1, 0)},
        **{"2.weight": (5, 1), "2.bias": (10, 0)},
    }
