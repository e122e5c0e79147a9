import pytest
import torch

from tests.ops.checks import on_kernels
from tsm.ops._gemm_launch import DTYPES
from tsm.ops._runtime import packed_nhwc
from tsm.ops.resnet._mean_pixels import mean_pixels


@on_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (3, 40, 7, 7), (2, 512, 9, 11)], ids=str)
def test_equals_the_mean(backend, dtype, shape):
    x = packed_nhwc(torch.randn(shape, device=backend.device).to(dtype))
    torch.testing.assert_close(mean_pixels(x), x.double().mean((2, 3)).float())
