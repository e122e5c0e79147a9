import torch
from torch import nn


@torch.no_grad()
def randomised(model):
    """Fresh models have layers that start at zero, and would hide whatever feeds them."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.2)
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(0, 0.05)
    return model
