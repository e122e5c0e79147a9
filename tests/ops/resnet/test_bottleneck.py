from copy import deepcopy

import pytest
import torch
from torch import nn

from tests.ops.checks import assert_refuses, on_kernels
from tsm.ops._capture import SideWork
from tsm.ops._gemm_launch import DTYPES
from tsm.ops._runtime import packed_nhwc
from tsm.ops._temporal_shift import STEPS, Groups, move_groups
from tsm.ops.resnet._bottleneck import enter, leave

SHIFT = Groups(3, (8, 16), STEPS["past_first"])


def layer(inputs, outputs):
    norm = nn.BatchNorm2d(outputs, momentum=0.3)
    norm.weight.data.uniform_(-1, 1), norm.bias.data.normal_()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), norm)


def layers():
    """Two blocks without their middles. The second halves the size."""
    first, second = (nn.Conv2d(128, 64, 1, bias=False) for _ in range(2))
    return nn.ModuleList([first, layer(64, 128), second, layer(64, 192), layer(128, 192)])


def ours(net, x):
    a, skip, _ = enter(x, net[0].weight, None, SHIFT, 1, SideWork())
    x, mask = leave(a, skip, [net[1]], True)
    a, skip, _ = enter(x, net[2].weight, mask, SHIFT, 2, SideWork())
    return x, leave(a[..., ::2, ::2], skip, [net[3], net[4]], False)[0]


def stock(net, x, passed):
    """With our ReLUs' decisions, of which rounding tips a few."""
    x = (net[1](net[0](move_groups(x, *SHIFT))) + x) * passed[0]
    a = net[2](move_groups(x, *SHIFT))
    return x, (net[3](a[..., ::2, ::2]) + net[4](x[..., ::2, ::2])) * passed[1]


def results(net, x, outs, grad):
    grads = torch.autograd.grad(outs[1], [x, *net.parameters()], grad.to(outs[1]))
    return [each.detach().double() for each in (*outs, *grads, *net.buffers())]


@on_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_is_as_close_to_float64_as_stock_modules(backend, dtype):
    net = layers().to(backend.device)
    plain, wide = deepcopy(net), deepcopy(net).double()
    x = packed_nhwc(torch.randn(6, 128, 5, 7, device=backend.device).to(dtype)).requires_grad_()
    outs = ours(net, x)
    grad, passed = torch.randn_like(outs[1]), [out > 0 for out in outs]
    found = results(net, x, outs, grad)
    with torch.autocast(backend.device, dtype):
        outs = stock(plain, x, passed)
    usual = results(plain, x, outs, grad)
    x = x.detach().double().requires_grad_()
    for a, b, true in zip(
        found, usual, results(wide, x, stock(wide, x, passed), grad), strict=True
    ):
        assert (a - true).norm() <= 2 * (b - true).norm() + 1e-6 * true.norm()


def test_branches_of_different_widths_never_reach_the_kernels():
    a = torch.zeros(1, 64, 2, 2, dtype=torch.float16)
    assert_refuses(ValueError, "do not fit", leave, a, a, [layer(64, 128), layer(64, 64)], False)


@on_kernels
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_the_variance_holds_under_a_mean_1000_times_the_spread(backend, request, precision):
    torch.set_float32_matmul_precision(precision)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    conv, norm = layer(64, 64).to(backend.device)
    conv.weight.data.uniform_(0.5, 1)
    norm.momentum = 1
    a = packed_nhwc((300 + torch.randn(4, 64, 12, 12, device=backend.device)).half())
    y = torch.conv2d(a.double(), conv.weight.double())
    variance, mean = torch.var_mean(y, (0, 2, 3))
    assert (mean > 1000 * variance.sqrt()).all()
    out, _ = leave(a, torch.zeros_like(a), [(conv, norm)], False)
    torch.testing.assert_close(norm.running_var, variance.float(), rtol=1e-4, atol=0)
    torch.testing.assert_close(norm.running_mean, mean.float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(out.double(), norm.double()(y).relu(), rtol=0, atol=5e-3)
