import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.checks import assert_refuses, assert_same, on_gpu, on_kernels
from tsm.ops._runtime import packed_nhwc
from tsm.ops._temporal_shift import STEPS, Groups, move_groups
from tsm.ops.resnet import _pointwise_conv
from tsm.ops.resnet._pointwise_conv import DTYPES, PointwiseConv


def draw(*shape, dtype=torch.float16, device="cpu"):
    """Whole numbers, so that the sums are exact."""
    x = torch.empty(shape, dtype=dtype, device=device).random_(-3, 4)
    return packed_nhwc(x) if x.dim() == 4 else x


def expected(inputs, weight, bias, skip=0):
    out = torch.einsum("nchw,oc->nohw", inputs.double(), weight.double()) + bias[:, None, None]
    return (out + skip).relu().to(inputs.dtype)


@pytest.fixture(params=list(_pointwise_conv._TILES), ids=str)
def tile(request, monkeypatch):
    monkeypatch.setattr(_pointwise_conv, "_TILES", {request.param: 0})
    monkeypatch.setattr(_pointwise_conv, "_plan", _pointwise_conv._plan.__wrapped__)


@on_kernels
@settings(max_examples=12)
@given(
    segments=st.sampled_from([1, 3]),
    size=st.sampled_from([(1, 1), (4, 7)]),
    channels=st.sampled_from([64, 128, 320]),
    outputs=st.sampled_from([128, 256]),
    ends=st.sampled_from([(0, 0), (8, 16), (32, 64)]),
    steps=st.sampled_from(list(STEPS.values())),
    has_skip=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_convolves_the_shifted_input(
    backend, tile, segments, size, channels, outputs, ends, steps, has_skip, dtype
):
    kind, groups = {"dtype": dtype, "device": backend.device}, Groups(segments, ends, steps)
    x, skip = (draw(2 * segments, count, *size, **kind) for count in (channels, outputs))
    weight, bias = draw(outputs, channels, **kind), draw(outputs, **kind)
    out = PointwiseConv(weight, bias)(x, groups, skip=skip if has_skip else None)
    assert_same(out, expected(move_groups(x, *groups), weight, bias, skip * has_skip))


@on_kernels
@pytest.mark.parametrize(("channels", "stride"), [(64, 1), (192, 2)])
def test_the_side_continues_the_channels(backend, tile, channels, stride):
    side = draw(5, 128, 7, 10, device=backend.device)
    taken = side[:, :, ::stride, ::stride]
    x = draw(5, channels, *taken.shape[2:], device=backend.device)
    weight, bias = draw(128, channels + 128, device=x.device), draw(128, device=x.device)
    out = PointwiseConv(weight, bias, stride)(x, side=side)
    assert_same(out, expected(torch.cat([x, taken], dim=1), weight, bias))


@on_kernels
def test_a_nan_survives_the_relu_and_stays_in_its_pixel(backend):
    x, weight, bias = (draw(*s, device=backend.device) for s in [(1, 64, 2, 2), (64, 64), (64,)])
    x[0, 5, 1, 1] = torch.nan
    assert PointwiseConv(weight, bias)(x).isnan().sum(dim=1).tolist() == [[[0, 0], [0, 64]]]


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
    conv = PointwiseConv(draw(64, 128), draw(64))
    assert_refuses(ValueError, "do not fit", conv, draw(1, channels, 2, 2), **others)


@on_gpu
@pytest.mark.huge
def test_past_two_billion_elements(backend):
    x = torch.empty(2056, 128, 128, 64, dtype=torch.float16, device="cuda").random_(-3, 4)
    x, groups = x.permute(0, 3, 1, 2), Groups(8, (8, 16), STEPS["past_first"])
    weight, bias = draw(64, 64, device="cuda"), draw(64, device="cuda")
    out = PointwiseConv(weight, bias)(x, groups)
    assert_same(out[-8:], expected(move_groups(x[-8:], *groups), weight, bias))
