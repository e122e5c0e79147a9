"""Probabilities as an answer."""

from torch import Tensor

Ranking = list[tuple[str, float]]


def ranking(probabilities: Tensor, classes: list[str], top_k: int) -> Ranking:
    best, labels = probabilities.topk(min(top_k, len(classes)))
    return [(classes[label], p) for label, p in zip(labels.tolist(), best.tolist(), strict=True)]
