import pytest
import torch

from tsm.models.tasks import ONE_CLASS


def test_mean_class_accuracy_weighs_the_classes_present_equally():
    logits = -torch.arange(6.0).expand(4, -1).clone()
    logits[2, 0], logits[3, 3] = -4.5, -9  # fifth and sixth
    scores = ONE_CLASS.scores(logits, torch.tensor([0, 0, 0, 3]))
    assert scores == pytest.approx({"top1": 0.5, "top5": 0.75, "mean_class_accuracy": 1 / 3})


def test_ties_and_nans_are_not_hits():
    logits = torch.tensor([[3, 1, 2], [2, 1, 3], [1, 1, 0], [torch.nan] * 3])
    hits = [ONE_CLASS.scores(row[None], torch.tensor([0]))["top1"] for row in logits]
    assert hits == [1, 0, 0, 0]
