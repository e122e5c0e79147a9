from itertools import product

import pytest
import torch
from hypothesis import given, settings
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
from tsm.ops import col2im, im2col


def naive(x, kernel, stride, padding, dilation):
    """One strided slice of the padded images for each tap."""
    top, left, bottom, right = padding
    x = torch.nn.functional.pad(x, (left, right, top, bottom))
    height, width = (x.shape[2 + i] - (kernel[i] - 1) * dilation[i] for i in (0, 1))
    taps = [
        x[:, :, i * dilation[0] :, j * dilation[1] :][
            :, :, : height : stride[0], : width : stride[1]
        ]
        for i, j in product(*map(range, kernel))
    ]
    return torch.stack(taps, dim=-1).unflatten(-1, kernel).permute(0, 2, 3, 1, 4, 5)


def assert_windows_match(x, *windows, layout="contiguous"):
    assert_matches(lambda x: im2col(x, *windows), lambda x: naive(x, *windows), [x], layout)


@golden("im2col")
def test_golden(backend, file):
    case = load_golden(file, backend.device)
    kernel, stride, padding = (case[key].tolist() for key in ("kernel_size", "stride", "padding"))
    x = case["x"].requires_grad_()
    out = im2col(x, kernel, stride, padding)
    assert_same(out, case["out"])
    (grad,) = torch.autograd.grad(out, x, case["grad_out"])
    images = col2im(case["grad_out"], x.shape[2:], stride, padding)
    torch.testing.assert_close([grad, images], [case["grad_x"]] * 2, rtol=1e-5, atol=1e-5)
    assert len(backend.launched) == (0 if backend.name == "reference" else 3)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=100)
@given(
    leading=st.tuples(st.sampled_from([2, 1, 0]), st.sampled_from([3, 1, 8, 12, 40, 0])),
    spare=pairs(0, 12),
    kernel=pairs(1, 5),
    stride=pairs(1, 4),
    padding=st.tuples(*[st.integers(0, 4)] * 4),
    dilation=st.just((1, 1)) | pairs(1, 3),
    dtype=floats,
    layout=layouts,
)
def test_matches_slices(backend, leading, spare, kernel, stride, padding, dilation, dtype, layout):
    size = [
        max(0, (kernel[i] - 1) * dilation[i] + 1 + spare[i] - padding[i] - padding[2 + i])
        for i in (0, 1)
    ]
    x = whole_numbers((*leading, *size), dtype, backend.device, layout)
    assert_windows_match(x, kernel, stride, padding, dilation, layout=layout)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [
        ((1, 72, 28, 56), (3, 3), (1, 1), (1, 1, 1, 1)),  # tiles split the channels
        ((2, 3, 70, 448), (7, 7), (2, 2), (3, 3, 3, 3)),  # and the rows and columns
        ((2, 3, 32, 48), (16, 16), (16, 16), (0, 0, 0, 0)),  # patches move as whole packs
        ((1, 2, 9, 40), (2, 16), (1, 8), (1, 8, 0, 3)),  # so do these, overlapping
        ((1, 3, 9, 40), (2, 16), (1, 8), (1, 8, 0, 3)),  # and in NHWC, if they are RGB
        ((1, 16, 30, 21), (3, 3), (2, 2), (4, 0, 5, 1)),  # more windows that col2im unrolls
        ((1, 8, 40, 20), (7, 7), (1, 1), (0, 3, 2, 3)),
        ((1, 3, 85, 41), (16, 16), (16, 16), (3, 1, 0, 0)),  # with pixels past the last
        ((1, 1, 40, 9), (17, 2), (3, 1), (0, 0, 0, 0)),  # too tall for col2im's tiles
        ((1, 1500, 3, 9), (3, 3), (1, 1), (0, 1, 0, 1)),  # too deep for im2col's
        ((1, 2, 90, 700), (2, 2), (40, 300), (0, 0, 0, 0)),  # tiles with no window
        ((1, 3, 5, 6), (2, 2), (2**28, 2**28), (1, 1, 1, 1)),  # one window, whatever the stride
        ((1, 3, 5, 6), (2, 2), (2**32 + 1, 2**32), (1, 1, 1, 1)),
    ],
)
def test_every_way_of_tiling(backend, shape, kernel, stride, padding, dtype, layout):
    x = whole_numbers(shape, dtype, backend.device, layout)
    assert_windows_match(x, kernel, stride, padding, (1, 1))
    assert len(backend.launched) == (0 if backend.name == "reference" else 2)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_thread_of_col2im_takes_two_columns_of_small_windows(backend, stride, layout):
    x = whole_numbers((1, 88, 9, 67), torch.bfloat16, backend.device, layout)
    assert_windows_match(x, (3, 3), (stride, stride), (1, 1, 1, 1), (1, 1))


def test_short_forms_agree_with_unfold(backend):
    x = torch.randn(2, 3, 9, 8, device=backend.device)
    unfolded = torch.nn.functional.unfold(x, 3, dilation=2, padding=(1, 2), stride=2)
    assert_same(im2col(x, 3, 2, (1, 2), 2).flatten(3).flatten(1, 2), unfolded.mT)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_col2im_gives_the_format_asked_for(backend, memory_format):
    x = torch.randn(2, 3, 4, 6, device=backend.device)
    images = col2im(im2col(x, 2, 2), (4, 6), 2, memory_format=memory_format)
    assert images.is_contiguous(memory_format=memory_format)
    assert_same(images, x)


@pytest.mark.parametrize(
    ("kind", "message", "args"),
    [
        (ValueError, "kernel_size=3.*2x2", (3,)),
        (ValueError, "kernel_size=3.*2x2", (3, 2)),
        (ValueError, "dilation=2.*2x2", (2, 1, 0, 2)),
        (ValueError, "kernel_size.*got 0", (0,)),
        (ValueError, r"kernel_size.*got \(1, 1, 1\)", ((1, 1, 1),)),
        (ValueError, "stride.*got 0", (1, (1, 0))),
        (ValueError, "padding.*got -1", (1, 1, (0, 0, 0, -1))),
        (ValueError, r"padding.*got \(1, 2, 3\)", (1, 1, (1, 2, 3))),
        (TypeError, "padding.*got 'same'", (1, 1, "same")),
        (ValueError, "dilation.*got 0", (1, 1, 0, 0)),
    ],
)
def test_im2col_refuses(device, kind, message, args):
    assert_refuses(kind, message, im2col, torch.zeros(1, 1, 2, 2, device=device), *args)


def test_col2im_refuses(device):
    cols = torch.zeros(1, 2, 2, 1, 3, 3, device=device)
    assert_refuses(ValueError, r"output_size=\(5, 4\) has 3x2 windows", col2im, cols, (5, 4))
    assert_refuses(ValueError, "cols must have 6", col2im, cols[0], (4, 4))
    assert_refuses(ValueError, "memory_format", col2im, cols, 4, memory_format="NHWC")


@on_gpu
@pytest.mark.huge
@pytest.mark.parametrize(("dilation", "kernel"), [(1, "col2im_tiled"), (40, "col2im_direct")])
def test_past_two_billion_elements(backend, dilation, kernel):
    x = huge(260, 15, 256, 256)
    cols = im2col(x, 3, padding=dilation, dilation=dilation)
    assert cols.numel() > 2**31
    tail = x[-1:].detach().requires_grad_()
    expected = naive(tail, (3, 3), (1, 1), (dilation,) * 4, (dilation,) * 2)
    assert_same(cols[-1:], expected)
    (grad,) = torch.autograd.grad(cols, x, cols.detach())
    assert_same(grad[-1:], torch.autograd.grad(expected, tail, expected.detach())[0])
    backend.assert_ran(kernel, kernel.replace("col2im", "im2col"))
