import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.checks import (
    assert_matches,
    assert_refuses,
    assert_same,
    floats,
    golden,
    huge,
    layouts,
    load_golden,
    on_gpu,
    whole_numbers,
)
from tsm import ConvShift
from tsm.ops import conv_shift


def naive(x, y):
    taps = y.shape[-1]
    return sum(x.roll(taps // 2 - tap, dims=-1) * y[..., tap, None] for tap in range(taps))


@golden("conv_shift")
def test_golden(backend, file):
    case = load_golden(file, backend.device)
    inputs = [case["x"].requires_grad_(), case["y"].requires_grad_()]
    out = conv_shift(*inputs)
    results = [out, *torch.autograd.grad(out, inputs, case["grad_out"])]
    expected = [case["out"], case["grad_x"], case["grad_y"]]
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=2e-4)
    backend.assert_ran("conv_shift")


@given(
    leading=st.lists(st.integers(0, 3), max_size=2),
    width=st.one_of(st.integers(1, 40), st.sampled_from([136, 256, 257, 520, 1030])),
    reach=st.integers(0, 20),
    dtype=floats,
    layout=layouts,
)
def test_matches_rolled_sums(backend, leading, width, reach, dtype, layout):
    taps = 2 * min(reach, (width - 1) // 2) + 1
    inputs = [whole_numbers((*leading, n), dtype, backend.device, layout) for n in (width, taps)]
    assert_matches(ConvShift(), naive, inputs, layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "taps"),
    [
        *[(2, 255, 255), (1, 512, 511), (3, 4000, 63), (1, 70_000, 3), (3, 4000, 7), (9, 8, 5)],
        *[(5, 128, 7), (5, 256, 5)],  # the smallest teams whose threads have several packs
    ],
)
def test_long_rows_and_many_taps(backend, rows, width, taps, dtype):
    inputs = [whole_numbers((rows, n), dtype, backend.device) for n in (width, taps)]
    assert_matches(conv_shift, naive, inputs)
    backend.assert_ran("conv_shift_sum" if width > 512 else "conv_shift")


def test_an_infinity_reaches_only_the_outputs_that_use_it(backend):
    x = torch.ones(1, 32, device=backend.device)
    x[0, 0] = torch.inf
    out = conv_shift(x, torch.ones(1, 3, device=backend.device))
    assert out[0].tolist() == [torch.inf] * 2 + [3] * 29 + [torch.inf]


@pytest.mark.parametrize(
    ("message", "x_shape", "y_shape"),
    [
        ("odd number of taps.*got 4", (2, 8), (2, 4)),
        ("width 8, got 9", (2, 8), (2, 9)),
        (r"leading dimensions.*\(2, 8\) and \(3, 3\)", (2, 8), (3, 3)),
        ("leading dimensions", (2, 8), (3,)),
        ("leading dimensions", (), (1,)),
    ],
)
def test_refuses(device, message, x_shape, y_shape):
    x, y = torch.zeros(x_shape, device=device), torch.zeros(y_shape, device=device)
    assert_refuses(ValueError, message, conv_shift, x, y)


@on_gpu
@pytest.mark.huge
def test_past_two_billion_elements(backend):
    x, y = huge(2**22 + 3, 513), huge(2**22 + 3, 3)
    out = conv_shift(x, y)
    grads = torch.autograd.grad(out, [x, y], x.detach())
    tails = [each[-2:].detach().double().requires_grad_() for each in (x, y)]
    expected = naive(*tails)
    expected = [expected, *torch.autograd.grad(expected, tails, tails[0].detach())]
    assert_same([each[-2:] for each in (out, *grads)], [each.half() for each in expected])
    backend.assert_ran("conv_shift")
