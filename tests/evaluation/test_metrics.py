import pytest
import torch

from tsm.evaluation.metrics import summarize, true_class_ranks


def test_mean_class_accuracy_weighs_the_classes_present_equally():
    scores = summarize(ranks=torch.tensor([0, 0, 4, 5]), labels=torch.tensor([0, 0, 0, 3]))
    expected = {"top1": 0.5, "top5": 0.75, "mean_class_accuracy": 1 / 3, "videos": 4}
    assert scores == pytest.approx({**expected, "skipped": 0})


def test_ties_and_nans_are_not_hits():
    logits = torch.tensor([[3, 1, 2], [2, 1, 3], [1, 1, 0], [torch.nan] * 3])
    assert true_class_ranks(logits, torch.zeros(4, dtype=torch.int64)).tolist() == [0, 1, 1, 2]
