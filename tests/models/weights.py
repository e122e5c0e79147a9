import functools
from copy import deepcopy

import torch
from torch import nn


def made_once(make):
    """A call that starts from the same seed gets a copy, and leaves the seed as the first did.

    To draw a network's weights takes several times as long as to copy them.
    """
    made = {}

    @functools.wraps(make)
    def copy(*args, **options):
        key = repr((args, options)), torch.get_rng_state().numpy().tobytes()
        made[key] = made.pop(key, None) or (make(*args, **options), torch.get_rng_state())
        if len(made) > 8:
            del made[next(iter(made))]
        result, state = made[key]
        torch.set_rng_state(state)
        return deepcopy(result)

    return copy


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
