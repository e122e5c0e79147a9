"""Probabilities as an answer."""

from numbers import Integral, Real

from torch import Tensor

from tsm.config import require

Ranking = list[tuple[str, float]]


def ranking(probabilities: Tensor, classes: list[str], top_k: int) -> Ranking:
    best, labels = probabilities.topk(min(top_k, len(classes)))
    return [(classes[label], p) for label, p in zip(labels.tolist(), best.tolist(), strict=True)]


def check_threshold(threshold: float) -> None:
    is_probability = isinstance(threshold, Real) and 0 <= threshold <= 1
    require(is_probability, "threshold", threshold, "from 0 to 1")


def check_top_k(top_k: int) -> None:
    require(isinstance(top_k, Integral) and top_k >= 1, "top_k", top_k, "a positive integer")
