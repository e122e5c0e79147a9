import pytest
import torch

import tsm
from tests.models.weights import randomised
from tsm.models.heads import create_heads

HEADS = ["context", "adaptive", "attention"]


def test_heads_and_stem_can_be_added_to_a_trained_model(device):
    trained = randomised(tsm.TSM(5, "resnet10t", 4)).to(device, torch.float64).eval()
    extended = tsm.TSM(5, "resnet10t", 4, heads=HEADS, stem="im2col").to(device, torch.float64)
    missing, unexpected = extended.load_state_dict(trained.state_dict(), strict=False)
    assert {key.split(".")[1] for key in missing} == set(HEADS) and not unexpected
    clips = torch.randn(2, 4, 3, 32, 32, dtype=torch.float64, device=device)
    torch.testing.assert_close(extended.eval()(clips), trained(clips))


@pytest.mark.parametrize("name", HEADS)
def test_every_weight_learns(name):
    head = create_heads([name], 8, 4)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        head(torch.randn(3, 4, 8)).sin().sum().backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in head.parameters())


def test_the_adaptive_head_does_not_wrap_round():
    head = create_heads(["adaptive"], 1, 4)
    head.adaptive.taps[2].bias.data = torch.tensor([20.0, 0, 20])  # adds both neighbours
    assert head(torch.tensor([[[1.0], [2], [4], [8]]])).flatten().tolist() == [3, 7, 14, 12]


def test_a_frame_does_not_attend_to_itself():
    head, x = randomised(create_heads(["attention"], 8, 2)), torch.randn(1, 2, 8)
    changed = torch.stack([torch.randn(1, 8), x[:, 1]], dim=1)
    torch.testing.assert_close((head(changed) - changed)[:, 0], (head(x) - x)[:, 0])
