from unittest.mock import Mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.ops.checks import assert_refuses, assert_same, on_gpu, on_kernels
from tests.ops.test_gemm import SHIFTS, convolved, draw
from tsm.ops import _gemm, _gemm_3x3
from tsm.ops._capture import SideWork
from tsm.ops._gemm import gemm, gemm_with_totals
from tsm.ops._gemm_3x3 import SAME
from tsm.ops._gemm_launch import DTYPES, card_of
from tsm.ops._temporal_shift import STEPS, Groups, move_groups
from tsm.ops.resnet._convolution import cast_weights, convolve

SHIFT = Groups(3, (8, 16), STEPS["past_first"])


@pytest.fixture
def alone(backend, monkeypatch):
    """The general kernel may not stand in."""
    if not card_of(torch.device(backend.device)).has_wgmma:
        pytest.skip("needs wgmma")
    monkeypatch.setattr(_gemm_3x3, "_FEWEST_PIXELS", 1)
    monkeypatch.setattr(_gemm, "run", Mock(side_effect=AssertionError))


@on_kernels
@settings(max_examples=10)
@example(shift=SHIFT, size=(20, 17), has_skip=True, dtype=torch.float16)
@given(
    shift=SHIFTS,
    size=st.sampled_from([(1, 1), (6, 8), (27, 3), (28, 9)]),
    has_skip=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_convolves_the_shifted_input(backend, alone, shift, size, has_skip, dtype):
    kind = {"dtype": dtype, "device": backend.device}
    x, skip = (draw(2 * shift.num_segments, 64, *size, **kind) for _ in range(2))
    weight, bias = draw(64, 576, **kind), draw(64, **kind).float()
    added = {"bias": bias, "skip": skip if has_skip else None}
    out = gemm(x, weight, window=SAME, shift=shift, relu=True, **added)
    expected = convolved(move_groups(x, *shift), weight, 3, 1) + skip * has_skip
    assert_same(out, (expected + bias[:, None, None]).relu().to(dtype))


@on_kernels
def test_a_layer_in_training_has_cudnns_gradients(backend, alone):
    x, grad = (draw(2, 64, 5, 9, device=backend.device) for _ in range(2))
    conv = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False, device=x.device)
    conv.weight.data.random_(-3, 4)
    out, totals = convolve(
        conv, x.requires_grad_(), cast_weights([conv], x.dtype)[conv], SideWork()
    )
    found = torch.autograd.grad(out, [x, conv.weight], grad)

    leaves = [each.detach().cpu().double().requires_grad_() for each in (x, conv.weight)]
    expected = torch.conv2d(*leaves, padding=1)
    grads = torch.autograd.grad(expected, leaves, grad.cpu().double())
    assert_same([each.cpu().double() for each in (out, *found)], [expected, *grads])
    assert_same(totals.sums.sum(0)[:, 0].cpu(), expected.sum((0, 2, 3)))


@on_kernels
@pytest.mark.parametrize("size", [(1, 1), (13, 17), (28, 9)], ids=str)
def test_the_totals_are_exact_under_a_large_mean(backend, alone, size):
    x, weight = draw(6, 64, *size, device=backend.device), draw(64, 576, device=backend.device)
    weight = weight.sign() * (torch.rand_like(weight) < 0.05)
    x[:, -1], weight[:, 63::64], weight[:, 4 * 64 + 63] = 500, 0, 3
    out, totals = gemm_with_totals(x, weight, SHIFT, SAME)
    assert_same(out, convolved(move_groups(x, *SHIFT), weight, 3, 1).half())
    expected = torch.stack([out.double(), out.double() ** 2], -1).sum((0, 2, 3))
    assert_same(totals.sums.sum(0), expected)
    assert totals.values == out[:, 0].numel()


@on_kernels
def test_a_nan_stays_in_its_windows_and_its_frame(backend, alone):
    x, weight = draw(2, 64, 3, 3, device=backend.device), draw(64, 576, device=backend.device)
    x[0, 5, 2, 2] = torch.nan
    spoilt = gemm(x, weight, window=SAME, relu=True).isnan().sum(dim=1)
    assert spoilt.tolist() == [[[0, 0, 0], [0, 64, 64], [0, 64, 64]], [[0, 0, 0]] * 3]


@on_kernels
def test_a_view_takes_the_general_kernel(backend, monkeypatch):
    monkeypatch.setattr(_gemm_3x3, "_FEWEST_PIXELS", 1)
    x, weight = draw(2, 128, 4, 5, device=backend.device), draw(64, 576, device=backend.device)
    assert_same(gemm(x[:, 64:], weight, window=SAME), convolved(x[:, 64:], weight, 3, 1).half())


@on_kernels
def test_weights_that_do_not_fit_never_reach_the_kernel(backend, alone):
    x, weight = draw(1, 64, 2, 2, device=backend.device), draw(64, 288, device=backend.device)
    assert_refuses(ValueError, "do not fit", gemm, x, weight, window=SAME)


def test_a_card_without_wgmma_keeps_to_the_other_kernels(monkeypatch):
    x = torch.empty(32, 64, 56, 56, dtype=torch.float16, device="meta")
    assert _gemm_3x3.suits(x, 64, SAME)
    monkeypatch.setattr(_gemm_3x3, "card_of", lambda _: card_of(x.device)._replace(has_wgmma=False))
    assert not _gemm_3x3.suits(x, 64, SAME)


@on_gpu
def test_blocks_that_take_many_tiles(backend, alone):
    x, skip = (draw(96, 64, 56, 56, device="cuda") for _ in range(2))
    weight = draw(64, 576, device="cuda")
    filters = weight.double().view(64, 3, 3, 64).movedim(3, 1)
    expected = torch.conv2d(move_groups(x, *SHIFT).double(), filters, padding=1).round()
    assert_same(gemm(x, weight, window=SAME, shift=SHIFT, skip=skip), (expected + skip).half())
    out, totals = gemm_with_totals(x, weight, SHIFT, SAME)
    assert_same(out, expected.half())
    assert_same(totals.sums.sum(0)[:, 0], out.double().sum((0, 2, 3)))
