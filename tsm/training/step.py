"""One step of training."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torchvision.transforms import v2
from torchvision.tv_tensors import Video

from tsm.config import TrainConfig
from tsm.device import choose_dtype
from tsm.distributed import parallel
from tsm.models.tasks import ONE_CLASS, Task
from tsm.training.optimizer import make_optimizer, make_schedule


class _AfterBackbone(nn.Module):
    """A module, since DDP shares only the gradients of what goes through a `forward`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> Tensor:
        return self.model.classify(features.flatten(0, 1))


class TrainingStep:
    """Trains `model` on a batch and returns the loss. The schedule lasts `steps` updates."""

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        device: torch.device,
        steps: int,
        num_classes: int | None = None,
        task: Task = ONE_CLASS,
        teacher: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._model, self._config, self._task = model, config, task
        self._teacher = teacher
        self._network = _AfterBackbone(model) if config.on_features else model
        self._parallel: Any = parallel(self._network)
        self._dtype = choose_dtype(config.precision, device)
        kinds = (v2.MixUp, config.mixup), (v2.CutMix, config.cutmix)
        mixers = [kind(alpha=alpha, num_classes=num_classes) for kind, alpha in kinds if alpha]
        self._mix = v2.RandomChoice(mixers) if mixers else None
        self._ema = ModelEmaV3(model, config.ema, use_warmup=True) if config.ema else None
        self.result: nn.Module = self._ema.module if self._ema else model
        """The model to score and to save."""
        self.optimizer = make_optimizer(model, config, device)
        drops = [epoch * steps // config.epochs for epoch in config.lr_drops]
        self.schedule = make_schedule(self.optimizer, steps, config.warmup, drops)
        self.scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def __call__(self, clips: Tensor, labels: Tensor, part: int = 1, parts: int = 1) -> Tensor:
        """The last of a step's `parts` updates the weights."""
        if self._mix:
            clips, labels = self._mix(Video(clips), labels)
            clips = clips.as_subclass(Tensor)
        taught = self._teacher(clips) if self._teacher else None  # first, which saves memory
        may_sync = part == parts or self._parallel is self._network
        with nullcontext() if may_sync else self._parallel.no_sync():
            with torch.autocast(clips.device.type, self._dtype, self._dtype != torch.float32):
                logits = self._parallel(clips).float()
            loss = self._task.loss(logits, labels, self._config.label_smoothing)
            if taught is not None:
                soft = self._task.distillation_loss(logits, taught, self._config.temperature)
                loss = loss.lerp(soft, self._config.teacher_weight)
            self.scaler.scale(loss / parts if parts > 1 else loss).backward()
        if part == parts:
            self._update()
        return loss.detach()

    def _update(self) -> None:
        if self._config.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), self._config.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.schedule.step()
        if self._ema:
            self._ema.update(self._model, self.schedule.last_epoch)

    @property
    def lr(self) -> float:
        """Of the last update, without any group's multiplier."""
        return self._config.lr * self.schedule.lr_lambdas[0](self.schedule.last_epoch - 1)

    def light_copy(self) -> nn.Module | None:
        """Of `result`, sharing its backbone, if training is on features and leaves that alone."""
        if not self._config.on_features:
            return None
        return deepcopy(self.result, {id(self.result.backbone): self.result.backbone})

    def weights_are_finite(self) -> bool:
        tensors = (*self._model.parameters(), *self._model.buffers())
        floats = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        return bool(nn.utils.get_total_norm(floats, 1).isfinite())

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._stateful().items()}
        moments = state["optimizer"]["state"]
        state["optimizer"]["state"] = list(moments.items())  # JSON has no integer keys
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state["optimizer"]["state"] = dict(state["optimizer"]["state"])
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        # A fused optimiser needs each moment in the memory layout of its parameter.
        for parameter, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                if moment.dim():
                    moments[name] = torch.empty_like(parameter).copy_(moment)

    def _stateful(self) -> dict[str, Any]:
        return {
            "model": self._model,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
            "scaler": self.scaler,
            **({"ema": self.result} if self._ema else {}),
        }
