"""The optimiser and its learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from tsm.config import TrainConfig
from tsm.models.network import TSM

MOMENTUM = 0.9
NEW_LAYER_BOOST = 5
DROP = 0.1


def parameter_groups(
    model: nn.Module, *, weight_decay: float = TrainConfig.weight_decay
) -> list[dict[str, Any]]:
    """The trainable parameters for a torch optimiser; biases and normalisation do not decay."""
    return param_groups_weight_decay(model, weight_decay)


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


def make_optimizer(
    model: nn.Module, config: TrainConfig, device: torch.device
) -> torch.optim.Optimizer:
    if config.optimizer == "sgd":
        groups = paper_groups(model, config.lr, config.weight_decay)
        return torch.optim.SGD(groups, config.lr, MOMENTUM)
    groups = parameter_groups(model, weight_decay=config.weight_decay)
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
