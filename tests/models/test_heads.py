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


def test_the_timing_head_tells_when_a_change_comes_and_centres_on_the_training_clips():
    head, x = randomised(create_heads(["timing"], 8, 8)), torch.randn(6, 8, 8)
    head.timing.centre.zero_()
    for batch in x.split(2):
        head(batch)
    out = head.eval()(x)
    torch.testing.assert_close(
        out.mean(0), 20 * head.timing.out.bias.expand(8, 8), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(head(x[:1]), out[:1])
    swapped = x[:, [0, 1, 5, 3, 4, 2, 6, 7]]  # with the same mean and the same ends
    assert (head(swapped) - out).abs().mean() > 0.01 * out.abs().mean()
