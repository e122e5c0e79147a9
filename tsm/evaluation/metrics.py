"""Accuracy, from where the true class ranks among a model's outputs."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from tsm.progress import some


class Scores(TypedDict):
    top1: float
    top5: float
    mean_class_accuracy: float
    videos: int
    skipped: int


def true_class_ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """0 where the true class leads. Ties and NaNs count against it."""
    beaten = logits < logits.gather(1, labels[:, None])
    return logits.shape[1] - 1 - beaten.sum(1)


def summarize(ranks: Tensor, labels: Tensor, skipped: int = 0) -> Scores:
    """The mean class accuracy is over the classes that occur in `labels`."""
    correct = (ranks == 0).double()
    counts = torch.bincount(labels)
    per_class = (torch.bincount(labels, correct) / counts)[counts > 0]
    return Scores(
        top1=correct.mean().item(),
        top5=(ranks < 5).double().mean().item(),
        mean_class_accuracy=per_class.mean().item(),
        videos=len(labels),
        skipped=skipped,
    )


def describe_scores(scores: Scores, absent_classes: Sequence[str] = ()) -> str:
    skipped = f", without {scores['skipped']} that could not be read" if scores["skipped"] else ""
    absent = f"; classes with no video here: {some(absent_classes)}" if absent_classes else ""
    return (
        "top-1 {top1:.1%}, top-5 {top5:.1%}, mean class accuracy {mean_class_accuracy:.1%} "
        "on {videos} videos"
    ).format_map(scores) + f"{skipped}{absent}"
