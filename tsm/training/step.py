"""One step of training."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tsm.config import TrainConfig
from tsm.device import choose_dtype
from tsm.training.optimizer import make_optimizer, warmup_cosine


class TrainingStep:
    """Updates `model` on a batch and returns the loss. The schedule lasts `steps` calls."""

    def __init__(
        self, model: nn.Module, config: TrainConfig, device: torch.device, steps: int
    ) -> None:
        self._model, self._smoothing = model, config.label_smoothing
        self._dtype = choose_dtype(config.precision, device)
        self.optimizer = make_optimizer(model, config, device)
        self.schedule = warmup_cosine(self.optimizer, steps, config.warmup)
        self.scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def __call__(self, clips: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(clips.device.type, self._dtype, enabled=self._dtype != torch.float32):
            logits = self._model(clips).float()
        loss = cross_entropy(logits, labels, label_smoothing=self._smoothing)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss.detach()
