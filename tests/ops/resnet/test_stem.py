import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.ops.checks import assert_same, layouts, on_kernels, whole_numbers
from tsm.ops._runtime import WHOLE_PACKS, packed_nhwc
from tsm.ops.resnet import _stem

sides = st.integers(1, 13)
dtypes = st.sampled_from(list(WHOLE_PACKS))


@given(height=sides, width=sides)
def test_cells_and_their_weights_give_the_7x7_convolution(height, width):
    frames, weight = torch.randn(2, 3, height, width).double(), torch.randn(8, 3, 7, 7).double()
    pixels = _stem.pixels_a_cell(frames)
    cells = _stem.cells_reference(frames, torch.float64)
    out = _stem.from_cells(F.conv2d(cells, _stem.cell_weights(weight, pixels)), pixels)
    torch.testing.assert_close(out, F.conv2d(frames, weight, stride=2, padding=3))


@on_kernels
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16], ids=str)
@given(height=sides, width=sides, dtype=dtypes, layout=layouts)
def test_cells_match_the_reference(backend, source, height, width, dtype, layout):
    frames = whole_numbers((2, 3, height, width), source, backend.device, layout)
    assert_same(_stem.cells(frames, dtype), _stem.cells_reference(frames, dtype))
    backend.assert_ran("stem_cells")


@on_kernels
@given(height=sides, width=sides, dtype=dtypes)
def test_max_pool_matches_torch(backend, height, width, dtype):
    x = packed_nhwc(whole_numbers((2, 24, height, width), dtype, backend.device))
    assert_same(_stem.max_pool(x), F.max_pool2d(x, 3, 2, 1))
    backend.assert_ran("stem_max_pool")
