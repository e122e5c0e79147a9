import pytest
import torch
from torch.nn.functional import max_pool2d

from tests.ops.checks import assert_same, laid_out, on_kernels
from tsm.ops.resnet._pooled_stem import PooledStem


@on_kernels
@pytest.mark.parametrize(
    ("size", "source", "dtype", "layout"),
    [
        ((1, 1), torch.float32, torch.float16, "contiguous"),
        ((34, 22), torch.float32, torch.bfloat16, "channels_last"),
        ((7, 256), torch.float32, torch.float16, "sliced"),
        ((5, 509), torch.float16, torch.float16, "channels_last"),
    ],
    ids=str,
)
def test_equals_the_three_layers(backend, size, source, dtype, layout):
    frames, weight, bias = (
        torch.randint(-3, 4, s).float() for s in [(2, 3, *size), (64, 3, 7, 7), (64,)]
    )
    expected = max_pool2d(
        torch.conv2d(frames.double(), weight.double(), bias.double(), 2, 3).relu(), 3, 2, 1
    )
    stem = PooledStem(weight.to(backend.device), bias.to(backend.device), dtype)
    assert_same(stem(laid_out(frames.to(backend.device, source), layout)).cpu(), expected.to(dtype))


@on_kernels
def test_a_nan_survives_and_stays_in_its_frame(backend):
    frames = torch.zeros(2, 3, 8, 8, device=backend.device)
    frames[1, 0, 4, 4] = torch.nan
    weight = torch.ones(64, 3, 7, 7, device=backend.device)
    out = PooledStem(weight, weight[:, 0, 0, 0], torch.float16)(frames)
    assert (out[0] == 1).all() and out[1].isnan().all()
