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
    on_kernels,
    whole_numbers,
)
from tsm import TemporalShift
from tsm.ops import temporal_shift

SOURCES = {"past_first": (-1, 1), "future_first": (1, -1), "causal": (-1, 0)}


def naive(x, num_segments, ratio, direction):
    ends = [0, int(x.shape[1] * ratio), int(2 * x.shape[1] * ratio), x.shape[1]]
    out = torch.zeros_like(x)
    for frame in range(len(x)):
        for begin, end, step in zip(ends, ends[1:], (*SOURCES[direction], 0), strict=False):
            if 0 <= frame % num_segments + step < num_segments:
                out[frame, begin:end] = x[frame + step, begin:end]
    return out


@golden("temporal_shift")
def test_golden(backend, file):
    case = load_golden(file, backend.device)
    order = (0, 3, 1, 2) if case["data_format"] == "NHWC" else (0, 1, 2, 3)
    x, out, grad, grad_x = (case[key].permute(order) for key in ("x", "out", "grad_out", "grad_x"))
    result = temporal_shift(x.requires_grad_(), case["seg_num"], case["shift_ratio"])
    assert_same(result, out)
    assert_same(torch.autograd.grad(result, x, grad)[0], grad_x)
    backend.assert_ran("temporal_shift")


@given(
    clips=st.integers(0, 3),
    segments=st.integers(1, 5),
    frame=st.tuples(
        st.sampled_from([0, 1, 7, 8, 12, 24, 64]), st.integers(1, 5), st.integers(1, 4)
    ),
    ratio=st.sampled_from([0.0625, 0.125, 0.25, 0.375]),
    direction=st.sampled_from(list(SOURCES)),
    dtype=floats,
    layout=layouts,
)
def test_matches_a_naive_loop(backend, clips, segments, frame, ratio, direction, dtype, layout):
    x = whole_numbers((clips * segments, *frame), dtype, backend.device, layout)
    settings = (segments, ratio, direction)
    assert_matches(TemporalShift(*settings), lambda x: naive(x, *settings), [x], layout)


@pytest.mark.parametrize("direction", SOURCES)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "cropped"])
def test_keeps_the_memory_format(backend, direction, memory_format, part):
    x = torch.randn(8, 24, 5, 3, device=backend.device).to(memory_format=memory_format)[:, :, part]
    out = temporal_shift(x, 4, direction=direction)
    assert out.is_contiguous(memory_format=memory_format)
    assert_same(out, naive(x, 4, 0.125, direction))
    backend.assert_ran("temporal_shift")


@given(
    clips=st.integers(0, 2),
    frame=st.lists(st.sampled_from([0, 1, 3, 8]), min_size=1, max_size=4),
    data=st.data(),
    direction=st.sampled_from(list(SOURCES)),
    dtype=floats,
    layout=layouts,
)
def test_any_dimension_may_hold_the_channels(backend, clips, frame, data, direction, dtype, layout):
    x = whole_numbers((clips * 3, *frame), dtype, backend.device, layout)
    dim = data.draw(st.integers(-len(frame), len(frame)).filter(bool))

    def expected(x):
        return naive(x.movedim(dim, 1), 3, 0.375, direction).movedim(1, dim)

    assert_matches(TemporalShift(3, 0.375, direction, channel_dim=dim), expected, [x], layout)


@on_kernels
@pytest.mark.parametrize("shape", [(4, 16), (4, 1, 16), (4, 5, 16), (4, 3, 5, 16)], ids=str)
def test_channels_in_the_last_dimension_take_no_copy(backend, shape):
    x, grad = torch.randn(2, *shape, device=backend.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = temporal_shift(x.requires_grad_(), 2, channel_dim=-1)
        (grad_x,) = torch.autograd.grad(out, x, grad)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert out.is_contiguous() and grad_x.is_contiguous()
    assert backend.launched == ["temporal_shift"] * 2


@pytest.mark.parametrize(
    ("kind", "dim"), [(ValueError, 0), (ValueError, 3), (ValueError, -3), (TypeError, 1.0)]
)
def test_refuses_a_channel_dim(device, kind, dim):
    x = torch.zeros(4, 2, 8, device=device)
    assert_refuses(kind, f"channel_dim.*got {dim}", temporal_shift, x, 2, channel_dim=dim)


def test_edges_are_zero_whatever_the_clip_holds(backend):
    out = temporal_shift(torch.full((2, 8, 1, 1), torch.nan, device=backend.device), 2)
    assert (out[0, 0].item(), out[1, 1].item(), out.isnan().sum().item()) == (0, 0, 14)


@pytest.mark.parametrize(
    ("kind", "message", "shape", "settings"),
    [
        (ValueError, r"x must have 4 .*\(4, 8, 2\)", (4, 8, 2), (2,)),
        (ValueError, "5 frames.*num_segments=3", (5, 8, 2, 2), (3,)),
        (ValueError, "num_segments.*got 0", (4, 8, 2, 2), (0,)),
        (TypeError, "num_segments.*got 2.0", (4, 8, 2, 2), (2.0,)),
        (TypeError, "num_segments.*got True", (4, 8, 2, 2), (True,)),
        (ValueError, "shift_ratio.*got 0.5", (4, 8, 2, 2), (2, 0.5)),
        (ValueError, "shift_ratio.*got 0", (4, 8, 2, 2), (2, 0)),
        (ValueError, "shift_ratio.*got nan", (4, 8, 2, 2), (2, torch.nan)),
        (TypeError, "shift_ratio.*got '0.1'", (4, 8, 2, 2), (2, "0.1")),
        (ValueError, "direction.*got 'up'", (4, 8, 2, 2), (2, 0.25, "up")),
    ],
)
def test_refuses(device, kind, message, shape, settings):
    assert_refuses(kind, message, temporal_shift, torch.zeros(shape, device=device), *settings)


def test_the_module_refuses_bad_settings_when_built():
    assert_refuses(ValueError, "direction", TemporalShift, 8, direction="none")


@on_gpu
@pytest.mark.huge
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_past_two_billion_elements(backend, memory_format):
    x = huge(4 * 521, 65, 127, 127).to(memory_format=memory_format)
    assert x.numel() > 2**31
    out = temporal_shift(x, 4)
    for clip in (slice(4), slice(-4, None)):
        assert_same(out[clip], naive(x[clip], 4, 0.125, "past_first"))
    (grad,) = torch.autograd.grad(out, x, x.detach())
    assert_same(grad[-4:], naive(x[-4:], 4, 0.125, "future_first"))
    backend.assert_ran("temporal_shift")
