from copy import deepcopy

import pytest
import torch
from torch import nn

from tests.models.weights import randomised
from tests.ops.checks import assert_refuses, assert_same, laid_out, on_gpu, on_kernels
from tsm.ops import _runtime
from tsm.ops._temporal_shift import STEPS, Groups
from tsm.ops.resnet import _trained_stem
from tsm.ops.resnet._batch_norm import reference
from tsm.ops.resnet._batch_norm_launch import Fork, Scratch
from tsm.ops.resnet._trained_stem import trained_stem

FORK = Fork(Groups(2, (8, 16), STEPS["past_first"]), 64)


def stem(device, dtype):
    """Its weights lose nothing in `dtype`, so the pool picks as it does in float64."""
    conv, norm = nn.Conv2d(3, 64, 7, 2, 3, bias=False), randomised(nn.BatchNorm2d(64))
    conv.to(dtype).float()
    norm.weight.data[::3] *= -1
    return nn.Sequential(conv, norm).to(device)


def ours(net, frames, fork=FORK):
    return trained_stem(frames, net[0].weight, net[1], Scratch(frames.device), fork)[:2]


def stock(net, frames):
    return reference(net[0](frames), net[1], None, True, FORK)


def results(forward, net, frames, passed=None):
    """Only where our ReLU `passed`, as rounding tips a few values over zero."""
    outs = forward(net, frames)
    passed = passed or [out > 0.05 for out in outs]
    torch.manual_seed(1)
    given = [torch.randint(-3, 5, x.shape).to(x) * own for x, own in zip(outs, passed, strict=True)]
    grads = torch.autograd.grad(outs, [*net.parameters()], given)
    return [each.detach().double() for each in (*outs, *grads, *net.buffers())], passed


@on_kernels
@pytest.mark.parametrize(
    ("size", "dtype", "layout", "training"),
    [
        ((3, 2), torch.float16, "contiguous", True),
        ((42, 22), torch.float16, "channels_last", True),
        ((21, 30), torch.bfloat16, "contiguous", False),
        ((7, 256), torch.bfloat16, "sliced", True),
        ((5, 509), torch.float16, "channels_last", True),
    ],
    ids=str,
)
def test_equals_the_four_layers_in_float64(backend, size, dtype, layout, training):
    net = stem(backend.device, dtype).train(training)
    frames = laid_out((torch.randn(2, 3, *size) + 0.5).to(backend.device, dtype), layout)
    wide = deepcopy(net).double()
    found, passed = results(ours, net, frames)
    for actual, true in zip(found, results(stock, wide, frames.double(), passed)[0], strict=True):
        assert (actual - true).norm() <= 2 * torch.finfo(dtype).eps * true.norm()


@on_kernels
def test_the_variance_holds_under_a_mean_1000_times_the_spread(backend):
    net = stem(backend.device, torch.float16)
    net[0].weight.data.zero_()[..., 3, 3] = 1  # any other tap would meet the padding
    net[1].momentum = 1
    frames = (700 + torch.randn(2, 3, 24, 24, device=backend.device)).half()
    variance, mean = torch.var_mean(frames[..., ::2, ::2].double().sum(1))
    assert mean > 1000 * variance.sqrt()
    ours(net, frames)
    torch.testing.assert_close(net[1].running_var, variance.float().expand(64), rtol=1e-5, atol=0)
    torch.testing.assert_close(net[1].running_mean, mean.float().expand(64), rtol=1e-6, atol=0)


@on_kernels
def test_nan_and_infinity_reach_the_loss_and_the_gradients(backend):
    net = stem(backend.device, torch.float16).eval()
    frames = torch.randn(2, 3, 16, 16, device=backend.device).half()
    out, _ = ours(net, frames, None)
    out.backward(torch.full_like(out, torch.inf))
    assert not net[0].weight.grad[out.amax((0, 2, 3)) > 0].isfinite().all((1, 2, 3)).any()
    frames[1, 0, 12, 12] = torch.nan
    out, _ = ours(net, frames, None)
    assert out[0].isfinite().all() and out[1, :, 3, 3].isnan().all()


def test_one_value_a_channel_is_refused():
    net, frames = stem("cpu", torch.float16), torch.zeros(1, 3, 2, 2, dtype=torch.float16)
    arguments = frames, net[0].weight, net[1], None, None
    assert_refuses(ValueError, "more than one value", trained_stem, *arguments)


@on_gpu
def test_the_instructions_of_other_cards_give_the_same(backend, monkeypatch):
    monkeypatch.setattr(_runtime, "_wgmma_options", lambda kernel: ())
    for kernel in _trained_stem._BEFORE_NORM, _trained_stem._WEIGHT_GRAD:
        monkeypatch.setattr(kernel, "_loaded", {})
    test_equals_the_four_layers_in_float64(backend, (21, 300), torch.bfloat16, "contiguous", True)


@on_gpu
@pytest.mark.huge
def test_past_2_to_the_31_elements(backend):
    """A batch of many copies of one clip has that clip's statistics."""
    net, clip = stem("cuda", torch.float16), torch.randn(2, 3, 128, 128, device="cuda").half()

    def last_clip(copies):
        out, _ = ours(net, clip.repeat(copies, 1, 1, 1), None)
        (grad,) = torch.autograd.grad(out, net[0].weight, out.detach().sign())
        return out[-2:].double(), grad.double() / copies

    for actual, true in zip(last_clip(2**14 + 1), last_clip(1), strict=True):
        assert (actual - true).norm() <= 5e-3 * true.norm()


@on_gpu
def test_many_blocks_give_the_same_bits_every_time(backend):
    net, frames = stem("cuda", torch.float16), torch.randn(64, 3, 224, 224, device="cuda").half()
    (first, passed), *others = (results(ours, deepcopy(net), frames) for _ in range(4))
    for other, _ in others:
        assert_same(other, first)
    expected, _ = results(stock, net.double(), frames.double(), passed)
    for actual, true in zip(first, expected, strict=True):
        assert (actual - true).norm() <= 5e-3 * true.norm()  # near ties tip a few of the picks
