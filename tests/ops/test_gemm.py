from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.checks import assert_refuses, assert_same, on_gpu, on_kernels
from tsm.ops import _gemm, _gemm_3x3, _gemm_launch, _runtime
from tsm.ops._gemm import empty_mask, gemm, gemm_backward, gemm_over_rows, gemm_with_totals, moments
from tsm.ops._gemm_3x3 import SAME
from tsm.ops._gemm_launch import DTYPES, Card, Window, layout_of
from tsm.ops._runtime import packed_nhwc
from tsm.ops._temporal_shift import STEPS, Groups, move_groups

ENDS = st.sampled_from([(0, 0), (8, 16), (16, 24)])
SHIFTS = st.builds(Groups, st.sampled_from([1, 3]), ENDS, st.sampled_from(list(STEPS.values())))


def draw(*shape, dtype=torch.float16, device="cpu"):
    """Whole numbers, so that the sums are exact."""
    x = torch.empty(shape, dtype=dtype, device=device).random_(-3, 4)
    return packed_nhwc(x) if x.dim() == 4 else x


def convolved(x, weight, taps=1, padding=0):
    filters = weight.double().unflatten(1, (taps, taps, -1)).movedim(3, 1)
    return torch.conv2d(x.double().cpu(), filters.cpu(), padding=padding).to(x.device)


@pytest.fixture(params=_gemm_launch.TILES, ids=str)
def tile(request, monkeypatch):
    monkeypatch.setattr(_gemm_launch, "_choose_tile", lambda *_: request.param)
    monkeypatch.setattr(_gemm, "plan_gemm", _gemm.plan_gemm.__wrapped__)


@pytest.fixture(params=_gemm_launch.TILES_OVER_ROWS, ids=str)
def tile_over_rows(request, monkeypatch):
    monkeypatch.setattr(_gemm_launch, "_choose_over_rows", lambda *_: (request.param, 6))
    monkeypatch.setattr(_gemm, "plan_over_rows", _gemm.plan_over_rows.__wrapped__)


@on_kernels
@settings(max_examples=8)
@given(
    shift=SHIFTS,
    size=st.sampled_from([(1, 1), (4, 7)]),
    channels=st.sampled_from([24, 64]),
    taps=st.sampled_from([1, 3]),
    outputs=st.sampled_from([40, 136]),
    has_skip=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_convolves_the_shifted_input(
    backend, tile, shift, size, channels, taps, outputs, has_skip, dtype
):
    kind = {"dtype": dtype, "device": backend.device}
    x, skip = (draw(2 * shift.num_segments, count, *size, **kind) for count in (channels, outputs))
    weight, bias = draw(outputs, taps * taps * channels, **kind), draw(outputs, **kind).float()
    window = Window((taps, taps), padding=(taps // 2, taps // 2))
    added = {"bias": bias, "skip": skip if has_skip else None}
    out = gemm(x, weight, window=window, shift=shift, relu=True, **added)
    expected = convolved(move_groups(x, *shift), weight, taps, taps // 2) + skip * has_skip
    assert_same(out, (expected + bias[:, None, None]).relu().to(dtype))


@on_kernels
def test_the_side_continues_the_channels(backend, tile):
    side = draw(5, 72, 7, 19, device=backend.device)[:, :, ::2, ::2]
    x = draw(5, 128, *side.shape[2:], device=backend.device)
    weight = draw(64, 200, device=x.device)
    assert_same(gemm(x, weight, side=side), convolved(torch.cat([x, side], dim=1), weight).half())


@on_kernels
def test_fixed_weights_give_the_same(backend, tile):
    """Their first steps are copied apart from the rest, and here the last step is not whole."""
    for channels in (8, 136, 520):
        x = draw(3, channels, 5, 7, device=backend.device)
        weight = draw(72, channels, device=backend.device)
        assert_same(gemm(x, weight, has_fixed_weights=True), convolved(x, weight).half())


@on_kernels
@pytest.mark.parametrize("parts", [2, 3, 4])
def test_a_sum_in_parts_adds_the_bias_and_the_skip_once(backend, monkeypatch, parts):
    """The parts start in a tap, in the side and past the end."""
    if not _gemm_launch.card_of(torch.device(backend.device)).has_clusters:
        pytest.skip("needs a card with clusters")
    monkeypatch.setattr(_gemm_launch, "_choose_tile", lambda *_: _gemm_launch._SMALL)
    monkeypatch.setattr(_gemm_launch, "_choose_parts", lambda *_: parts)
    monkeypatch.setattr(_gemm, "plan_gemm", _gemm.plan_gemm.__wrapped__)
    make, shift = partial(draw, device=backend.device), Groups(3, (8, 16), STEPS["past_first"])
    x, side, skip = (make(3, channels, 5, 7) for channels in (64, 200, 72))
    added = {"bias": make(72).float(), "skip": skip, "has_fixed_weights": True}
    rest = skip + added["bias"][:, None, None]

    weight = make(72, 9 * 64)
    expected = convolved(move_groups(x, *shift), weight, 3, 1) + rest
    assert_same(gemm(x, weight, window=SAME, shift=shift, **added), expected.half())
    weight = make(72, 264)
    expected = convolved(torch.cat([x, side], dim=1), weight) + rest
    assert_same(gemm(x, weight, side=side, relu=True, **added), expected.relu().half())


H100, RTX_3090 = Card(9, 132, 227 * 1024, True, True), Card(8, 82, 99 * 1024, False)


def plan_3x3(card, frames, side, channels):
    layout = layout_of(torch.empty(frames, side, side, channels, device="meta").movedim(3, 1))
    layouts = layout, layout_of(None), layout_of(None), layout
    weight = channels, 9 * channels
    return _gemm_launch.plan_gemm(*layouts, weight, SAME, Groups(), Groups(), True, True, card)


@pytest.mark.parametrize(
    ("card", "frames", "parts"),
    [(H100, 1, 4), (H100, 4, 3), (H100, 8, 2), (H100, 16, 1), (RTX_3090, 1, 1)],
)
def test_a_sum_is_cut_into_parts_while_processors_are_idle(card, frames, parts):
    launch = plan_3x3(card, frames, 7, 512)
    assert (launch.parts, launch.steps) == (parts, 72 // parts)


@pytest.mark.parametrize("card", [H100, RTX_3090])
def test_every_plan_fits_the_cards_shared_memory(card):
    for sizes in product([1, 2, 4, 8, 16, 256], [7, 14, 28, 56], [64, 128, 256, 512]):
        assert plan_3x3(card, *sizes).shared_bytes <= min(card.shared_bytes, _gemm.GEMM.max_shared)


@on_kernels
def test_the_totals_are_exact_under_a_large_mean(backend, tile):
    x, weight = draw(6, 64, 5, 7, device=backend.device), draw(136, 64, device=backend.device)
    x[:, -1], weight[:, -1], shift = 10_000, 3, Groups(3, (8, 16), STEPS["past_first"])
    out, totals = gemm_with_totals(x, weight, shift)
    assert_same(out, convolved(move_groups(x, *shift), weight).half())
    expected = torch.stack([out.double(), out.double() ** 2], -1).sum((0, 2, 3))
    assert_same(totals.sums.sum(0), expected)
    assert totals.values == 6 * 5 * 7


@on_kernels
@pytest.mark.parametrize(("direction", "stride"), [("past_first", 1), ("causal", 2)])
def test_a_gradient_is_moved_back_joined_and_masked(backend, tile, direction, stride):
    shift, device = Groups(3, (8, 16), STEPS[direction]), backend.device
    x, weight = draw(6, 64, 5, 7, device=device), draw(136, 64, device=device)
    mask = empty_mask(before := gemm(x, weight))
    gemm(x, weight, mask=mask)
    grad, skip = torch.randint_like(x, -3, 4), torch.randint_like(before, -3, 4)
    found = gemm_backward(grad, weight, shift, skip[..., ::stride, ::stride], mask)

    leaf = before.double().requires_grad_()
    uses = move_groups(leaf.relu(), *shift), leaf.relu()[..., ::stride, ::stride]
    grads = convolved(grad, weight), skip.double()[..., ::stride, ::stride]
    assert_same(found, torch.autograd.grad(uses, leaf, grads)[0].half())


@on_kernels
@settings(max_examples=6)
@given(
    shift=SHIFTS,
    size=st.sampled_from([(1, 1), (9, 11)]),
    taps=st.sampled_from([1, 3]),
    outputs=st.sampled_from([40, 136]),
    dtype=st.sampled_from(DTYPES),
)
def test_the_weights_gradient(backend, tile_over_rows, shift, size, taps, outputs, dtype):
    kind = {"dtype": dtype, "device": backend.device}
    x, grad = (draw(2 * shift.num_segments, count, *size, **kind) for count in (24, outputs))
    weight = x.new_zeros(outputs, taps * taps * 24).double().requires_grad_()
    convolved(move_groups(x, *shift), weight, taps, taps // 2).backward(grad.double())
    window = Window((taps, taps), padding=(taps // 2, taps // 2))
    assert_same(gemm_over_rows(grad, x, window, shift), weight.grad.float())


@on_kernels
@pytest.mark.parametrize("centred", [False, True])
def test_moments_of_a_strided_view(backend, tile_over_rows, centred):
    x = draw(5, 136, 15, 17, device=backend.device).add_(1000 * centred)[..., ::2, ::2]
    rows = x.movedim(1, 3).flatten(0, 2).double()
    rows = rows - rows[0] * centred
    assert_same(moments(x, x, centred), ((rows.T @ rows).float(), rows.sum(0).float()))


@on_kernels
def test_a_nan_survives_the_relu_and_stays_in_its_pixel(backend):
    x, weight = (draw(*shape, device=backend.device) for shape in [(1, 64, 2, 2), (64, 64)])
    x[0, 5, 1, 1] = torch.nan
    assert gemm(x, weight, relu=True).isnan().sum(dim=1).tolist() == [[[0, 0], [0, 64]]]


@pytest.mark.parametrize(
    ("channels", "others"),
    [
        (64, {}),
        (128, {"skip": draw(1, 64, 4, 4)}),
        (64, {"side": draw(1, 64, 4, 4)}),
        (64, {"side": draw(2, 64, 2, 2)}),
        (96, {"side": draw(1, 32, 2, 2)}),
    ],
)
def test_shapes_that_do_not_fit_never_reach_the_kernel(channels, others):
    x = draw(1, channels, 2, 2)
    assert_refuses(ValueError, "do not fit", gemm, x, draw(64, 128), **others)


@on_gpu
def test_the_instructions_of_other_cards_give_the_same(backend, monkeypatch):
    x, grad = draw(8, 192, 30, 31, device="cuda"), draw(8, 256, 30, 31, device="cuda")
    weight = draw(256, 192, device="cuda")
    monkeypatch.setattr(_gemm_3x3, "_FEWEST_PIXELS", 1)
    narrow = partial(gemm, packed_nhwc(x[:, :64]), draw(64, 576, device="cuda"), window=SAME)
    expected = gemm(x, weight), moments(grad, x), narrow()
    monkeypatch.setattr(_runtime, "_wgmma_options", lambda kernel: ())
    for kernel in _gemm.GEMM, _gemm.OVER_ROWS, _gemm_3x3._KERNEL:
        monkeypatch.setattr(kernel, "_loaded", {})
    assert_same((gemm(x, weight), moments(grad, x), narrow()), expected)
    assert_same(expected[0], convolved(x, weight).half())


@on_gpu
@pytest.mark.huge
def test_past_two_billion_elements(backend):
    x = torch.empty(2056, 128, 128, 64, dtype=torch.float16, device="cuda").random_(-3, 4)
    x, shift = x.permute(0, 3, 1, 2), Groups(8, (8, 16), STEPS["past_first"])
    weight = draw(64, 64, device="cuda")
    out = gemm(x, weight, shift=shift)
    assert_same(out[-8:], convolved(move_groups(x[-8:], *shift), weight).half())
    taps = draw(64, 576, device="cuda")
    last = gemm(x, taps, window=SAME, shift=shift)[-8:]
    assert_same(last, convolved(move_groups(x[-8:], *shift), taps, 3, 1).half())
    out[:-1] = 0
    assert_same(gemm_over_rows(out.sign_(), x), gemm_over_rows(out[-1:], x[-1:]))
