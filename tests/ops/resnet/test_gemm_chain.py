import pytest
import torch

from tests.ops.checks import assert_refuses, assert_same, on_kernels
from tests.ops.test_gemm import convolved, draw
from tsm.ops._temporal_shift import STEPS, Groups, move_groups
from tsm.ops.resnet._gemm_chain import GemmChain


@on_kernels
@pytest.mark.parametrize(
    ("channels", "side", "outputs", "shift", "halved"),
    [
        (64, 0, 64, Groups(3, (24, 80), STEPS["past_first"]), False),
        (64, 64, 128, Groups(8, (8, 16), STEPS["causal"]), True),
        (256, 0, 256, Groups(), True),
    ],
)
def test_equals_the_two_convolutions(backend, channels, side, outputs, shift, halved):
    device, frames = (
        backend.device,
        max(shift.num_segments, 6) * (2 if backend.name == "cuda" else 1),
    )
    x = draw(frames, channels, 5, 5, device=device)
    skip = draw(frames, side or 192, 9, 10, device=device)[..., ::2, ::2]
    first = draw(192, channels + side, device=device), draw(192, device=device).float()
    second = draw(outputs, 192, device=device), draw(outputs, device=device).float()
    out, wide = GemmChain(first, second)(x, skip, shift, halved)

    expected = (
        convolved(torch.cat([x, skip], 1), first[0]) if side else convolved(x, first[0]) + skip
    )
    expected = (expected + first[1][:, None, None]).relu()
    assert_same(wide, expected[..., :: 1 + halved, :: 1 + halved].half())
    expected = convolved(move_groups(expected, *shift), second[0]) + second[1][:, None, None]
    assert_same(out, expected.relu().half())


def test_a_skip_that_does_not_fit_never_reaches_the_kernel():
    x, layer = draw(1, 64, 2, 2), (draw(64, 64), draw(64).float())
    assert_refuses(
        ValueError, "do not fit", GemmChain(layer, layer), x, x[..., :1], Groups(), False
    )
