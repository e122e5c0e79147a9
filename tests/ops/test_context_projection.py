from itertools import accumulate, pairwise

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
from tsm import ContextProjection
from tsm.ops import context_projection


def naive(x, offsets, length, start, padding=None):
    features, before = x.shape[1], max(0, -start)
    out = x.new_zeros(len(x), length, features)
    for begin, end in pairwise(offsets):
        for step in range(end - begin):
            for slot in range(length):
                shown = step + start + slot
                if 0 <= shown < end - begin:
                    out[begin + step, slot] = x[begin + shown]
                elif padding is not None:
                    beyond = shown if shown < 0 else shown - (end - begin)
                    out[begin + step, slot] = padding[before + beyond]
    return out.flatten(1)


@golden("context_projection")
def test_golden(backend, file):
    case = load_golden(file, backend.device)
    inputs = {key: case[key].requires_grad_() for key in ("x", "weight") if key in case}
    window = (case["context_length"], case["context_start"])
    out = context_projection(case["x"], case["offsets"], *window, case.get("weight"))
    assert_same(out, case["out"])
    backend.assert_ran("context_projection")
    if "grad_out" in case:
        grads = torch.autograd.grad(out, list(inputs.values()), case["grad_out"])
        expected = [case[f"grad_{key}"] for key in inputs]
        torch.testing.assert_close(list(grads), expected, rtol=1e-5, atol=1e-5)
        backend.assert_ran("context_projection_grad")


@given(
    lengths=st.lists(st.integers(0, 6), max_size=6),
    features=st.sampled_from([0, 1, 3, 4, 8, 10]),
    length=st.integers(1, 6),
    start=st.integers(-8, 8),
    trainable=st.booleans(),
    dtype=floats,
    layout=layouts,
)
def test_matches_a_naive_loop(backend, lengths, features, length, start, trainable, dtype, layout):
    offsets = [0, *accumulate(lengths)]
    rows = [offsets[-1], max(0, -start) + max(0, start + length - 1)][: 1 + trainable]
    assert_matches(
        lambda x, *padding: context_projection(x, offsets, length, start, *padding),
        lambda x, *padding: naive(x, offsets, length, start, *padding),
        [whole_numbers((count, features), dtype, backend.device, layout) for count in rows],
        layout,
    )


@pytest.mark.parametrize("start", [2**28, -(2**28), 2**32, -(2**32)])
def test_a_window_far_from_its_sequence_is_zeros(backend, start):
    x = whole_numbers((5, 64), torch.float32, backend.device)
    assert_matches(
        lambda x: context_projection(x, [0, 5], 9, start), lambda x: 0 * x.repeat(1, 9), [x]
    )


@pytest.mark.parametrize(("lanes", "each"), [(2, 2), (4, 1), (4, 3)])
def test_more_sequences_than_padding_lanes(backend, monkeypatch, lanes, each):
    monkeypatch.setattr("tsm.ops._context_projection._PADDING_LANES", lanes)
    monkeypatch.setattr("tsm.ops._context_projection._SEQUENCES_A_LANE", each)
    offsets = list(range(0, 34, 3))
    assert_matches(
        lambda x, padding: context_projection(x, offsets, 3, None, padding),
        lambda x, padding: naive(x, offsets, 3, -1, padding),
        [whole_numbers((rows, 4), torch.float32, backend.device) for rows in (33, 2)],
    )


@pytest.mark.parametrize(("length", "start"), [(1, 0), (2, -1), (3, -1), (4, -2)])
def test_a_batch_is_sequences_of_one_length_and_windows_are_centred(backend, length, start):
    x = torch.randn(2, 3, 4, device=backend.device)
    expected = naive(x.flatten(0, 1), [0, 3, 6], length, start)
    assert_same(ContextProjection(4, length)(x), expected.unflatten(0, (2, 3)))


def test_the_module_learns_its_padding(backend):
    layer = ContextProjection(2, 3, trainable_padding=True).to(backend.device)
    offsets = torch.tensor([0, 2, 2, 5], dtype=torch.int32)
    layer(torch.randn(5, 2, device=backend.device), offsets).sum().backward()
    assert layer.padding_weight.grad.tolist() == [[2, 2], [2, 2]]
    assert list(ContextProjection(2, 3).state_dict()) == []


@given(offsets=st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 8), min_size=2))
def test_unchecked_offsets_read_only_the_inputs(backend, monkeypatch, offsets):
    monkeypatch.setattr("tsm.ops._offsets._upload_op", lambda offsets, *_: offsets)
    fenced = torch.full((3, 24, 4), torch.nan, device=backend.device)
    x, padding, grad = fenced[0, 9:15], fenced[1, 9:11], fenced[2, 3:21].view(6, 12)
    inputs = [x.fill_(1).detach().requires_grad_(), padding.fill_(1).detach().requires_grad_()]
    offsets = torch.tensor(offsets, device=backend.device)
    out = context_projection(inputs[0], offsets, 3, None, inputs[1])
    assert (out == 1).all()
    assert all(each.isfinite().all() for each in torch.autograd.grad(out, inputs, grad.fill_(1)))


@pytest.mark.parametrize(
    ("kind", "message", "args"),
    [
        (ValueError, r"offsets must start at 0.*\[1 4\]", ([1, 4], 3)),
        (ValueError, r"never decrease.*\[0 3 2 4\]", (torch.tensor([0, 3, 2, 4]), 3)),
        (ValueError, r"end at x's 4 rows.*\[0 5\]", ([0, 5], 3)),
        (ValueError, "offsets must hold", ([], 3)),
        (ValueError, "offsets must hold", (torch.zeros(2, 2, dtype=torch.int64), 3)),
        (TypeError, "offsets.*got 1.5", ([0, 1.5, 4], 3)),
        (TypeError, "offsets.*float32", (torch.tensor([0.0, 4.0]), 3)),
        (ValueError, "x must have 3", (None, 3)),
        (ValueError, "context_length.*got 0", ([0, 4], 0)),
        (TypeError, "context_start.*got 0.5", ([0, 4], 3, 0.5)),
    ],
)
def test_refuses(device, kind, message, args):
    assert_refuses(kind, message, context_projection, torch.zeros(4, 2, device=device), *args)


def test_refuses_sizes_that_disagree(device):
    x = torch.zeros(4, 2, device=device)
    assert_refuses(ValueError, r"\(2, 2\), got \(4, 2\)", context_projection, x, [0, 4], 3, -1, x)
    assert_refuses(ValueError, "3 features", ContextProjection(3, 3), x, [0, 4])
    assert_refuses(ValueError, "context_start", context_projection, x, [0, 4], 3, 10**20)
    assert_refuses(ValueError, "trainable_padding", ContextProjection, 2, 1, trainable_padding=True)


def test_host_offsets_are_checked_under_compile(backend):
    torch.compiler.reset()
    compiled = torch.compile(context_projection, fullgraph=True, backend="aot_eager")
    x = torch.randn(4, 2, device=backend.device)
    assert_same(compiled(x, torch.tensor([0, 1, 4]), 3), naive(x, [0, 1, 4], 3, -1))
    assert_refuses(ValueError, "offsets must start", compiled, x, torch.tensor([0, 1, 5]), 3)


@on_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_capture_host_offsets(backend):
    x = torch.zeros(4, 2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert_refuses(ValueError, "must be on the GPU", context_projection, x, [0, 4], 3)


@on_gpu
@pytest.mark.huge
def test_past_two_billion_elements(backend):
    x = huge(2**21 + 5, 513)
    out = context_projection(x, [0, 7, len(x) - 4, len(x)], 3)
    assert out.numel() > 2**31
    tail = x[-4:].detach().requires_grad_()
    expected = naive(tail, [0, 4], 3, -1)
    assert_same(out[-4:], expected)
    (grad,) = torch.autograd.grad(out, x, out.detach())
    assert_same(grad[-4:], torch.autograd.grad(expected, tail, expected.detach())[0])
    backend.assert_ran("context_projection", "context_projection_grad")
