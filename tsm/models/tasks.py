"""What a model's logits `[..., classes]` mean: their loss, their probabilities and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid

from tsm.config import Average


@dataclass(frozen=True)
class Task:
    """One class holds in each clip."""

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return cross_entropy(logits, targets, label_smoothing=smoothing)

    def distillation_loss(self, logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """Against a teacher's logits. The square keeps the gradient's size at any temperature."""
        targets = self.probabilities(teacher / temperature)
        return temperature**2 * self.loss(logits / temperature, targets, 0)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def mix(self, logits: Tensor, weights: Sequence[float]) -> Tensor:
        """Logits for the weighted mean of the probabilities, over the first dimension."""
        terms = logits.log_softmax(-1).movedim(0, -1) + torch.tensor(weights).log()
        return terms.logsumexp(-1)

    def average(self, logits: Tensor, average: Average) -> Tensor:
        """A video's logits from those of its views, which are the first dimension."""
        return logits.mean(0) if average == "logits" else self.mix(logits, [1.0] * len(logits))

    def scores(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        """Ties and NaNs count as wrong. The mean is over the classes that occur in `labels`."""
        ranks = logits.shape[1] - 1 - (logits < logits.gather(1, labels[:, None])).sum(1)
        correct, counts = (ranks == 0).double(), labels.bincount()
        return {
            "top1": correct.mean().item(),
            "top5": (ranks < 5).double().mean().item(),
            "mean_class_accuracy": (labels.bincount(correct) / counts)[counts > 0].mean().item(),
        }


@dataclass(frozen=True)
class MultiLabel(Task):
    """Each class holds or not on its own. A target is NaN where that is in doubt."""

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        smoothed = targets.nan_to_num() * (1 - smoothing) + smoothing / 2
        known = (~targets.isnan()).to(logits.dtype)
        return binary_cross_entropy_with_logits(logits, smoothed, known, reduction="sum") / len(
            logits
        )

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def mix(self, logits: Tensor, weights: Sequence[float]) -> Tensor:
        terms = logsigmoid(torch.stack([logits, -logits])).movedim(1, -1)
        holds, fails = (terms + torch.tensor(weights).log()).logsumexp(-1)
        return holds - fails

    def scores(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        """F1 counts a probability over a half."""
        said, holds = (logits > 0) & ~labels.isnan(), labels == 1
        return {
            "mean_average_precision": mean_average_precision(logits, labels),
            "f1": (2 * (said & holds).sum() / (said.sum() + holds.sum()).clamp(1)).item(),
        }


def mean_average_precision(ranks: Tensor, labels: Tensor) -> float:
    """Over the classes that hold somewhere. A NaN ranks last."""
    from sklearn.metrics import average_precision_score  # slow to import

    ranks = ranks.float().nan_to_num(torch.finfo(torch.float32).min).double()
    columns = zip(labels.T, ranks.T, ~labels.isnan().T, strict=True)
    precisions = [
        average_precision_score(truth[known], rank[known])
        for truth, rank, known in columns
        if truth.nansum()
    ]
    return fmean(precisions or [0])


ONE_CLASS, MULTI_LABEL = Task(), MultiLabel()
