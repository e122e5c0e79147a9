"""Runs a model for inference alone."""

import torch
from torch import Tensor, nn

from tsm.config import Precision
from tsm.device import choose_inference_dtype


class Engine:
    """Turns clips `[B, T, 3, H, W]` into float32 logits, as `model` does in evaluation mode.

    It may work on a copy of the weights: make a new one after they have changed.
    """

    def __init__(self, model: nn.Module, precision: Precision = "auto") -> None:
        self._model, self._precision = model, precision
        self.device = next(model.parameters()).device
        self.dtype = choose_inference_dtype(precision, self.device)

    def current(self, model: nn.Module) -> "Engine":
        """This engine if it still computes what `model` does, or else a new one."""
        return Engine(model, self._precision)

    def __call__(self, clips: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return infer(self._model, clips)


@torch.no_grad()
def infer(model: nn.Module, clips: Tensor) -> Tensor:
    """The logits in evaluation mode. Each submodule gets its mode back, for further training."""
    training = [module for module in model.modules() if module.training]
    try:
        return model.eval()(clips).float()
    finally:
        for module in training:
            module.training = True
