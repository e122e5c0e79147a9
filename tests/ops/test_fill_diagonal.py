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
    laid_out,
    layouts,
    load_golden,
    on_gpu,
    whole_numbers,
)
from tsm import FillDiagonal
from tsm.ops import fill_diagonal


def stock(x, y, *diagonal):
    out = x.clone()
    out.diagonal(*diagonal)[...] = y
    return out


@golden("fill_diagonal_tensor")
def test_golden(backend, file):
    case = load_golden(file, backend.device)
    x = case["x"].requires_grad_("grad_x" in case)
    out = fill_diagonal(x, case["y"], case["offset"], case["dim1"], case["dim2"])
    assert_same(out, case["out"])
    if "grad_x" in case:
        assert_same(torch.autograd.grad(out, x, case["grad_out"])[0], case["grad_x"])
    backend.assert_ran("fill_diagonal")


@given(st.data(), floats, layouts)
def test_matches_stock_torch(backend, data, dtype, layout):
    shape = data.draw(st.lists(st.sampled_from([3, 4, 1, 2, 8, 0]), min_size=2, max_size=5))
    dim1, dim2, *_ = data.draw(st.permutations(range(len(shape))))
    diagonal = (data.draw(st.integers(-shape[dim1], shape[dim2])), dim1 - len(shape), dim2)
    x = whole_numbers(shape, dtype, backend.device, layout)
    y_shape = [data.draw(st.sampled_from([size, 1])) for size in x.diagonal(*diagonal).shape]
    y_shape = y_shape[data.draw(st.integers(0, len(y_shape) - 1)) :]
    y = whole_numbers(y_shape, dtype, backend.device, data.draw(layouts))
    layer = FillDiagonal(*diagonal)
    assert_matches(layer, lambda x, y: stock(x, y, *diagonal), [x, y], data.draw(layouts))
    assert_matches(lambda x: layer(x, -2.5), lambda x: stock(x, -2.5, *diagonal), [x])


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        (torch.bool, True),
        (torch.uint8, 255),
        (torch.int8, -128),
        (torch.int16, -3),
        (torch.int32, 2**31 - 1),
        (torch.int64, -(2**62) - 1),
        (torch.float16, -torch.inf),
        (torch.float64, 0.1),
        (torch.complex64, 1 - 2j),
        (torch.complex128, 0.1 - 0.2j),
    ],
    ids=str,
)
def test_every_kind_of_dtype(backend, dtype, number):
    x = torch.randint(3, (2, 4, 6), device=backend.device).to(dtype)
    y = torch.randint(3, (2, 4), device=backend.device).to(dtype)
    assert_same(fill_diagonal(x, y, 1, 1, 2), stock(x, y, 1, 1, 2))
    assert_same(fill_diagonal(x, number, 1, 1, 2), stock(x, number, 1, 1, 2))
    backend.assert_ran("fill_diagonal")


@pytest.mark.parametrize("offset", [0, 19, -3])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_rows_of_whole_packs_over_several_blocks(backend, dtype, offset):
    x = torch.randint(256, (21, 18, 32), device=backend.device).to(dtype)
    y = torch.randint_like(x.diagonal(offset, 1, 2), 256)
    layer = FillDiagonal(offset, 1, 2)
    assert_same(layer(x, y), stock(x, y, offset, 1, 2))
    if dtype.is_floating_point:
        assert_matches(layer, lambda x, y: stock(x, y, offset, 1, 2), [x, y])


def test_complex_gradients_and_lazy_conjugates(backend):
    inputs = [
        torch.randn(shape, dtype=torch.complex128, device=backend.device, requires_grad=True)
        for shape in [(3, 3), (3,)]
    ]
    conjugates = [x.conj() for x in inputs]
    assert_same(fill_diagonal(*conjugates), stock(*conjugates))
    assert torch.autograd.gradcheck(fill_diagonal, inputs)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "reversed"])
def test_keeps_the_strides(backend, layout):
    x = laid_out(torch.randn(2, 3, 4, 5, device=backend.device), layout)
    assert fill_diagonal(x, 0, 0, 1, 3).stride() == x.stride()


@pytest.mark.parametrize(
    ("kind", "message", "dtype", "y", "diagonal"),
    [
        (ValueError, "different dimensions, got 1 and -1", torch.float32, 0, (0, 1, -1)),
        (ValueError, "dim2.*got 2", torch.float32, 0, (0, 0, 2)),
        (ValueError, "offset must be from -3 to 4, got 5", torch.float32, 0, (5,)),
        (TypeError, "offset.*got 1.0", torch.float32, 0, (1.0,)),
        (ValueError, r"\(3,\), got shape \(2,\)", torch.float32, torch.ones(2), ()),
        (ValueError, r"got shape \(1, 3\)", torch.float32, torch.ones(1, 3), ()),
        (TypeError, "y must have x's dtype.*float32", torch.int32, torch.ones(3), ()),
        (TypeError, "y must have x's dtype.*int64", torch.float32, torch.ones(3).long(), ()),
        (TypeError, "y must be.*got 1.5", torch.int32, 1.5, ()),
        (TypeError, "y must be.*got 1j", torch.float32, 1j, ()),
        (TypeError, "y must be.*got None", torch.float32, None, ()),
        (ValueError, "range of torch.uint8, got -1", torch.uint8, -1, ()),
        (ValueError, "range of torch.bool, got 2", torch.bool, 2, ()),
        (ValueError, "range of torch.float16, got -1000000000", torch.float16, -1e9, ()),
    ],
)
def test_refuses(device, kind, message, dtype, y, diagonal):
    x = torch.zeros(3, 4, dtype=dtype, device=device)
    y = y.to(device) if isinstance(y, torch.Tensor) else y
    assert_refuses(kind, message, fill_diagonal, x, y, *diagonal)


@on_gpu
@pytest.mark.huge
def test_past_two_billion_elements(backend):
    x, y = huge(46_349, 46_349), huge(46_349)
    assert x.numel() > 2**31
    out = fill_diagonal(x, y)
    assert torch.equal(out, stock(x.detach(), y.detach()))
    grad_x, grad_y = torch.autograd.grad(out, [x, y], x.detach())
    assert torch.equal(grad_x[-9:, -9:], stock(x[-9:, -9:], 0))
    assert torch.equal(grad_y, x.diagonal())
    backend.assert_ran("fill_diagonal")
