"""What a model's logits `[..., classes]` mean: their loss, their probabilities and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tsm.config import Average


@dataclass(frozen=True)
class Task:
    """One class holds in each clip."""

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return cross_entropy(logits, targets, label_smoothing=smoothing)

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


ONE_CLASS = Task()
