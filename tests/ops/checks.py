"""What the tests of all the ops share."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import tsm

GOLDEN = Path(__file__).parents[1] / "fixtures" / "golden"
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = ["contiguous", "channels_last", "reversed", "offset", "sliced", "expanded"]

floats = st.sampled_from(FLOATS)
layouts = st.sampled_from(LAYOUTS)
on_kernels = pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
on_gpu = pytest.mark.parametrize(
    "backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def golden(op):
    files = sorted(GOLDEN.glob(f"{op}_*.npz"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: file.stem)


def load_golden(file, device):
    with np.load(file, allow_pickle=False) as arrays:
        return {
            key: array.item() if array.ndim == 0 else torch.from_numpy(array).to(device)
            for key, array in arrays.items()
        }


def whole_numbers(shape, dtype, device, layout="contiguous"):
    """Random values whose sums of products are exact in float32, so results compare exactly."""
    return laid_out(torch.randint(-60, 61, shape, device=device).to(dtype), layout)


def laid_out(x, layout):
    if layout == "channels_last" and x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    if layout == "reversed":
        dims = list(reversed(range(x.dim())))
        return x.permute(dims).contiguous().permute(dims)
    if layout == "offset":
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    if layout == "sliced":
        return torch.stack([x, torch.zeros_like(x)], dim=-1)[..., 0]
    if layout == "expanded":
        return x[:1].expand(x.shape)
    return x


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_matches(op, oracle, inputs, layout="contiguous"):
    """The result and the gradients equal the oracle's in float64, rounded once."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    out, expected = op(*inputs), oracle(*wide)
    assert_same(out.cpu(), expected.to(inputs[0].dtype))

    grad = whole_numbers(out.shape, out.dtype, out.device, layout)
    expected = expected + 0 * sum(x.sum() for x in wide)  # an input may play no part
    expected_grads = torch.autograd.grad(expected, wide, grad.cpu().double())
    for actual, wanted in zip(torch.autograd.grad(out, inputs, grad), expected_grads, strict=True):
        assert_same(actual.cpu(), wanted.to(actual.dtype))


def assert_refuses(kind, message, function, *args, **options):
    with pytest.raises(kind, match=message) as caught:
        function(*args, **options)
    assert isinstance(caught.value, tsm.TSMError)


def huge(*shape):
    """Past 2^31 elements, with sums that are exact."""
    x = torch.empty(shape, dtype=torch.float16, device="cuda").random_(-4, 5)
    return x.requires_grad_()
