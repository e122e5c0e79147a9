import pytest
import torch

from tsm.models.tasks import MULTI_LABEL, ONE_CLASS


def test_mean_class_accuracy_weighs_the_classes_present_equally():
    logits = -torch.arange(6.0).expand(4, -1).clone()
    logits[2, 0], logits[3, 3] = -4.5, -9  # fifth and sixth
    scores = ONE_CLASS.scores(logits, torch.tensor([0, 0, 0, 3]))
    assert scores == pytest.approx({"top1": 0.5, "top5": 0.75, "mean_class_accuracy": 1 / 3})


def test_ties_and_nans_are_not_hits():
    logits = torch.tensor([[3, 1, 2], [2, 1, 3], [1, 1, 0], [torch.nan] * 3])
    hits = [ONE_CLASS.scores(row[None], torch.tensor([0]))["top1"] for row in logits]
    assert hits == [1, 0, 0, 0]


def test_several_labels_leave_doubt_out_of_the_loss_and_the_scores():
    logits = torch.tensor([[2.0, -1, 0.5], [-1, 3, 1], [1, -2, -1]], requires_grad=True)
    targets = torch.tensor([[1, 0, 0], [1, torch.nan, 0], [0, 1, 0]])
    MULTI_LABEL.loss(logits, targets, smoothing=0).backward()
    torch.testing.assert_close(logits.grad, (logits.sigmoid() - targets).nan_to_num() / 3)
    scores = MULTI_LABEL.scores(logits.detach(), targets)
    mean = ((1 + 2 / 3) / 2 + 1 / 2) / 2
    assert scores == pytest.approx({"mean_average_precision": mean, "f1": 2 / (4 + 3)})


def test_several_labels_mix_as_probabilities():
    logits = torch.randn(2, 4, 3)
    expected = (logits[0].sigmoid() + 3 * logits[1].sigmoid()) / 4
    torch.testing.assert_close(MULTI_LABEL.mix(logits, [1, 3]).sigmoid(), expected)
