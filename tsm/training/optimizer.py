"""The optimiser and its learning-rate schedule."""

import math
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from tsm.config import TrainConfig


def parameter_groups(
    model: nn.Module, *, weight_decay: float = TrainConfig.weight_decay
) -> list[dict[str, Any]]:
    """The trainable parameters for a torch optimiser; biases and normalisation do not decay."""
    return param_groups_weight_decay(model, weight_decay)


def make_optimizer(
    model: nn.Module, config: TrainConfig, device: torch.device
) -> torch.optim.AdamW:
    groups = parameter_groups(model, weight_decay=config.weight_decay)
    return torch.optim.AdamW(groups, config.lr, fused=device.type == "cuda")


def warmup_cosine(optimizer: torch.optim.Optimizer, steps: int, warmup: float) -> LambdaLR:
    """Rises linearly over the share `warmup` of the steps, then falls to zero on a cosine."""
    rising = int(warmup * steps)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / (rising + 1)
        return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2

    return LambdaLR(optimizer, factor)
