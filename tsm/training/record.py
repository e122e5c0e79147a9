"""How far a run has come, and the files that keep it."""

import math
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn

from tsm.checkpoints.model_file import MODEL_FILE, ModelInfo, encode_model
from tsm.distributed import everyone, first_only, rank
from tsm.errors import TSMError
from tsm.files import write_file
from tsm.stopwatch import phase
from tsm.training.checkpoint import read_checkpoint, write_checkpoint
from tsm.training.curves import Curves
from tsm.training.run_folder import CHECKPOINT_FILE, write_metrics
from tsm.training.step import TrainingStep


class Record:
    """Every process keeps one and calls the same methods; the first alone writes."""

    def __init__(
        self,
        out: Path,
        info: ModelInfo,
        origin: dict[str, Any],
        videos: bytes,
        device: torch.device,
    ) -> None:
        self.out, self.info, self._origin, self._device = out, info, origin, device
        self._videos = _as_tensor(videos)
        self._normalisation = [info.preprocessing.mean, info.preprocessing.std]
        self.metrics: dict[str, Any] = {"epochs": []}
        self.steps = self.clips = 0
        self.loss_sum = torch.zeros((), device=device)
        """Like the steps and the clips, of this process in the current epoch."""
        self._best_accuracy, self._best_file = 0.0, b""
        self._unsaved: nn.Module | None = None
        """The best model, while it waits for a checkpoint."""
        self._saved_at = monotonic()
        self._curves = Curves(out)

    @property
    def epoch(self) -> int:
        return len(self.metrics["epochs"]) + 1

    @property
    def checkpoint_age(self) -> float:
        return monotonic() - self._saved_at

    def mean_loss(self, step: TrainingStep) -> float:
        """Of the epoch so far. It raises unless the weights are fit to be saved."""
        shares = everyone(lambda: (self.loss_sum.item(), self.clips, step.weights_are_finite()))
        sums, clips, finite = zip(*shares, strict=True)
        loss = sum(sums) / max(sum(clips), 1)
        if not (math.isfinite(loss) and all(finite)):
            fault = "weights stopped being finite" if math.isfinite(loss) else f"loss became {loss}"
            raise TSMError(
                f"the {fault} in epoch {self.epoch}; "
                "start a new run with a lower --train.lr, or with --train.clip_norm"
            )
        return loss

    @phase("saving")
    def end_epoch(
        self, step: TrainingStep, results: dict[str, Any], accuracy: float, checkpoint: bool
    ) -> None:
        """The checkpoint goes first, and holds all that the other files are written from.

        An epoch on features is as quick as saving the backbone. So a best one waits for the next
        checkpoint, and so do the metrics, which name the epoch in the model file.
        """
        if is_best := accuracy >= self._best_accuracy:
            self._best_accuracy, self.metrics["saved_epoch"] = accuracy, self.epoch
            self._unsaved = None if checkpoint else step.light_copy()
            if self._unsaved is None:
                self._encode(step.result)
        first_only(lambda: self._draw_curves(results))
        self.metrics["epochs"].append({"epoch": self.epoch, **results})
        self.steps = self.clips = 0
        self.loss_sum.zero_()
        if checkpoint:
            self.save_checkpoint(step)
        if self._unsaved is None:
            first_only(lambda: self._publish(is_best))

    @phase("saving")
    def save_checkpoint(self, step: TrainingStep) -> None:
        self.mean_loss(step)
        unsaved, self._unsaved = self._unsaved, None
        if unsaved is not None:
            self._encode(unsaved)
        state = {
            "origin": self._origin,
            "videos": self._videos,
            "normalisation": self._normalisation,
            "metrics": self.metrics,
            "steps": self.steps,
            "best_accuracy": self._best_accuracy,
            "best_file": _as_tensor(self._best_file),
            "training": step.state_dict(),
            "processes": everyone(self._own_state),
        }
        first_only(lambda: write_checkpoint(self.out / CHECKPOINT_FILE, state))
        if unsaved is not None:
            first_only(lambda: self._publish(model=True))
        self._saved_at = monotonic()

    def resume(self, step: TrainingStep) -> None:
        state = read_checkpoint(path := self.out / CHECKPOINT_FILE)
        try:
            if state.get("normalisation", self._normalisation) != self._normalisation:
                raise ValueError("it was trained with another mean and std")
            step.load_state_dict(state["training"])
            self.metrics, self.steps = state["metrics"], state["steps"]
            self._best_accuracy = state["best_accuracy"]
            self._best_file = state["best_file"].numpy().tobytes()
            own = state["processes"][rank()]
            self.clips = own["clips"]
            self.loss_sum.fill_(own["loss_sum"])
            torch.set_rng_state(own["cpu_generator"])
        except (KeyError, RuntimeError, ValueError) as error:
            reason = " ".join(str(error).split())[:400]
            raise TSMError(f"{path} does not fit this model: {reason}") from None
        if self._device.type == "cuda" and own["cuda_generator"] is not None:
            torch.cuda.set_rng_state(own["cuda_generator"], self._device)
        if self.metrics["epochs"]:
            first_only(lambda: self._publish(model=True))

    def _own_state(self) -> dict[str, Any]:
        on_cuda = self._device.type == "cuda"
        return {
            "clips": self.clips,
            "loss_sum": self.loss_sum.item(),
            "cpu_generator": torch.get_rng_state(),
            "cuda_generator": torch.cuda.get_rng_state(self._device) if on_cuda else None,
        }

    def _encode(self, model: nn.Module) -> None:
        self._best_file = encode_model(model, self.info) if rank() == 0 else b""

    def _publish(self, model: bool) -> None:
        if model:
            write_file(self.out / MODEL_FILE, self._best_file, replace=True)
        write_metrics(self.out, self.metrics)

    def _draw_curves(self, results: dict[str, Any]) -> None:
        scalars = {f"train/{name}": value for name, value in results.items() if name != "val"}
        val = results["val"] or {}
        scalars |= {f"val/{name}": score for name, score in val.items() if type(score) is float}
        self._curves.add(self.epoch, scalars)


def _as_tensor(content: bytes) -> Tensor:
    if not content:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
