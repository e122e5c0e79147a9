"""The optimiser and its learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from timm.models import group_parameters
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from tsm.config import TrainConfig
from tsm.errors import ArgumentError
from tsm.models.network import TSM
from tsm.models.shift import GatedShift

MOMENTUM = 0.9
NEW_LAYER_BOOST = 5
GATE_BOOST = 30  # at a rate that suits pretrained weights, a gate would hardly leave zero
DROP = 0.1


def parameter_groups(
    model: nn.Module, *, weight_decay: float = TrainConfig.weight_decay
) -> list[dict[str, Any]]:
    """The trainable parameters for a torch optimiser; biases and normalisation do not decay."""
    backbone = model.backbone if isinstance(model, TSM) else None
    # Such as a transformer's position embeddings and class token.
    spared = [f"backbone.{name}" for name in getattr(backbone, "no_weight_decay", set)()]
    return param_groups_weight_decay(model, weight_decay, no_weight_decay_list=spared)


def paper_groups(model: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """A bias has twice the rate; the classifier, and a stem for flow, have five times."""
    modules = list(model.modules())
    linears: list[nn.Module] = [m for m in modules if isinstance(m, nn.Linear)]
    boosted = linears[-1:]
    if isinstance(model, TSM) and model.in_channels != 3:
        boosted.append(next(m for m in modules if isinstance(m, nn.Conv2d)))
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_bias = name.endswith("bias") and owner.state_dict().get("weight", parameter).dim() > 1
        boost = (NEW_LAYER_BOOST if owner in boosted else 1) * (2 if is_bias else 1)
        if parameter.requires_grad:
            groups[boost, parameter.dim() > 1].append(parameter)
    return [
        {"params": parameters, "lr": lr * boost, "weight_decay": weight_decay * decays}
        for (boost, decays), parameters in groups.items()
    ]


def rate_factors(model: nn.Module, layer_decay: float) -> dict[Tensor, float]:
    """The parameters that learn faster or slower than the rest, and by what factor."""
    factors: dict[Tensor, float] = {}
    if layer_decay < 1:
        backbone: Any = model.backbone if isinstance(model, TSM) else None
        if not hasattr(backbone, "group_matcher"):
            raise ArgumentError(
                "train.layer_decay needs a tsm.TSM with a backbone whose layers timm can list"
            )
        depths: Any = group_parameters(backbone, backbone.group_matcher(coarse=False), reverse=True)
        top = max(depths.values()) + 1  # the classifier
        for name, parameter in backbone.named_parameters():
            factors[parameter] = layer_decay ** (top - depths.get(name, top))
    gates = [module.gate for module in model.modules() if isinstance(module, GatedShift)]
    return factors | dict.fromkeys(gates, GATE_BOOST)


def _split_by_rate(
    groups: list[dict[str, Any]], lr: float, factors: dict[Tensor, float]
) -> list[dict[str, Any]]:
    split = []
    for group in groups:
        # An empty group stays, because a checkpoint lists it.
        parts: dict[float, list[Tensor]] = {} if group["params"] else {1: []}
        for parameter in group["params"]:
            parts.setdefault(factors.get(parameter, 1), []).append(parameter)
        for factor, parameters in parts.items():
            split.append(group | {"params": parameters, "lr": group.get("lr", lr) * factor})
    return split


def make_optimizer(
    model: nn.Module, config: TrainConfig, device: torch.device
) -> torch.optim.Optimizer:
    factors = rate_factors(model, config.layer_decay)
    if config.optimizer == "sgd":
        groups = paper_groups(model, config.lr, config.weight_decay)
        return torch.optim.SGD(_split_by_rate(groups, config.lr, factors), config.lr, MOMENTUM)
    groups = parameter_groups(model, weight_decay=config.weight_decay)
    groups = _split_by_rate(groups, config.lr, factors)
    return torch.optim.AdamW(groups, config.lr, fused=device.type == "cuda")


def make_schedule(
    optimizer: torch.optim.Optimizer, steps: int, warmup: float, drops: Sequence[int] = ()
) -> LambdaLR:
    """Rises over the share `warmup` of the steps, then falls at `drops` or else on a cosine."""
    rising = int(warmup * steps)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / (rising + 1)
        if drops:
            return DROP ** sum(step >= drop for drop in drops)
        return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2

    return LambdaLR(optimizer, factor)
