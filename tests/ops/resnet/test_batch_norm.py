from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tsm
from tests.models.weights import randomised
from tests.ops.checks import assert_refuses, assert_same, laid_out, layouts, on_gpu, on_kernels
from tsm.ops._temporal_shift import STEPS, Groups
from tsm.ops.resnet._batch_norm import Skip, batch_norm_relu, reference
from tsm.ops.resnet._batch_norm_launch import Fork, Scratch

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def norm(channels, device, **options):
    module = randomised(nn.BatchNorm2d(channels, **options))
    module.weight.data[::3] *= -1
    module.weight.data[1] = 0
    return module.to(device)


def run(x, module, *args, **options):
    return batch_norm_relu(x, module, Scratch(x.device), *args, **options)


def assert_near(actual, expected, dtype, roundings=1):
    tolerance = roundings * max(torch.finfo(dtype).eps, 1e-5)
    scale = max(expected.abs().max().item(), 1)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * scale)


@st.composite
def forks(draw, channels, segments):
    steps = draw(st.sampled_from([(0, 0), *STEPS.values()]))
    groups = Groups(segments, (8, 16), steps) if any(steps) and channels > 16 else Groups()
    copied, stride = draw(
        st.sampled_from([(groups.moving_channels, 1), (channels, 1), (channels, 2)])
    )
    return draw(st.sampled_from([Fork(groups, copied, stride)] * 3 + [None]))


@on_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    data=st.data(),
    kind=st.sampled_from(["plain", "pool", "identity", "normalised"]),
    layout=layouts,
)
def test_matches_the_reference_in_float64(backend, dtype, data, kind, layout):
    draw, device = data.draw, backend.device
    channels, segments = draw(st.sampled_from([8, 24, 64, 88, 128])), draw(st.integers(1, 3))
    shape = (
        3 * segments,
        channels,
        draw(st.sampled_from([2, 3, 12])),
        draw(st.sampled_from([1, 4, 11])),
    )
    fork = draw(forks(channels, segments))
    modules = nn.ModuleList(
        norm(channels, device, eps=eps).train(draw(st.booleans())) for eps in (1e-5, 0.1)
    )
    tensors = [(torch.randn(shape, device=device) + 0.5).to(dtype) for _ in modules]

    def results(op, modules, tensors):
        x, added = (tensor.detach().requires_grad_() for tensor in tensors)
        skip = {"identity": Skip(added), "normalised": Skip(added, module=modules[1])}.get(kind)
        branch, skip, whole_skip = op(x, modules[0], skip, kind == "pool")
        torch.manual_seed(1)
        grads = [laid_out(torch.randint(-4, 5, y.shape).to(y), layout) for y in (branch, skip)]
        inputs = [x, added, *modules.parameters()]
        grads = torch.autograd.grad([branch, skip], inputs, grads, materialize_grads=True)
        return branch, whole_skip, *grads, *modules.buffers()

    def ours(*args):
        branch, skip, front, *_ = run(*args, fork=fork)
        if front is None:
            return branch, skip, skip
        front = front.transpose(0, 1).reshape(len(skip), *skip.shape[2:], -1).movedim(3, 1)
        return branch, skip, torch.cat([front, skip[:, front.shape[1] :]], dim=1)

    def theirs(*args):
        branch, skip = reference(*args, fork or Fork())
        return branch, skip, skip

    expected = results(theirs, deepcopy(modules).double(), [x.double() for x in tensors])
    for actual, wanted in zip(results(ours, modules, tensors), expected, strict=True):
        assert_near(actual, wanted.double(), actual.dtype if actual.is_floating_point() else dtype)
    backend.assert_ran("batch_norm_apply", "batch_norm_parameter_grads")


@on_kernels
def test_a_skip_is_read_from_the_front_and_the_shifted_branch(backend):
    x, y = torch.randn(2, 4, 32, 3, 3, device=backend.device)
    module = norm(32, backend.device).eval()
    state = run(x, module, fork=Fork(Groups(2, (8, 16), (-1, 1)), 16))
    assert state.skip.data_ptr() == state.branch.data_ptr()
    whole = run(x, module).branch
    assert_same(
        run(y, module, Skip(state.skip, state.front)).branch, run(y, module, Skip(whole)).branch
    )


@on_kernels
@pytest.mark.parametrize("outlier", [False, True])
def test_variance_survives_a_mean_of_1000_spreads(backend, outlier):
    x = torch.randn(8, 8, 40, 40, device=backend.device) + 1000
    if outlier:
        x[0, :, 0, 0] = x[-1, :, -1, -1] = 900
    module = nn.BatchNorm2d(8, momentum=1.0).to(backend.device)
    run(x, module)
    variance, mean = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(module.running_var.double(), variance, rtol=1e-5, atol=0)
    torch.testing.assert_close(module.running_mean.double(), mean, rtol=1e-7, atol=0)


@on_kernels
@pytest.mark.parametrize("momentum", [0.1, 0, None])
def test_running_statistics_follow_batch_norm(backend, momentum):
    ours = norm(16, backend.device, momentum=momentum)
    stock = deepcopy(ours)
    for step in range(3):
        x = torch.randn(2, 16, 2, 3, device=backend.device) * (step + 1) + step
        run(x, ours), stock(x)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@on_kernels
@pytest.mark.parametrize("pool", [False, True])
def test_nan_and_infinity_reach_the_loss_and_the_gradients(backend, pool):
    """A gradient scaler relies on it."""
    x = torch.randn(2, 8, 4, 4, device=backend.device, requires_grad=True)
    module = norm(8, backend.device)
    y = run(x, module, pool=pool).branch
    y.backward(torch.full_like(y, torch.inf))
    assert not x.grad[:, 2].isfinite().any()
    x.data[0, 2, 0, 1] = torch.nan
    assert run(x, module.eval(), pool=pool).branch[0, 2, 0, 1].isnan()


@on_kernels
def test_bad_calls_are_refused(backend):
    module, x = norm(8, backend.device), torch.randn(2, 8, 1, 1, device=backend.device)
    assert_refuses(ValueError, "more than one value", run, x[:1], module)
    assert_refuses(ValueError, "8 channels", run, torch.cat([x, x], dim=1), module)
    assert_refuses(ValueError, "skip connection", run, x, module, Skip(x[:1]))
    with pytest.raises(tsm.TSMError, match="fused = False"):
        torch.autograd.grad(run(x, module).branch.sum(), module.weight, create_graph=True)


@on_gpu
def test_many_blocks_give_the_same_bits_every_time(backend):
    x, grad = torch.randn(2, 32, 64, 56, 56, device="cuda")
    module, scratch = norm(64, "cuda"), Scratch(x.device)

    def step(forward, x, module):
        y = forward(x.requires_grad_(), module)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], (grad * y.detach()).to(y))

    first, *others = (
        step(lambda x, m: batch_norm_relu(x, m, scratch).branch, x, module) for _ in range(10)
    )
    for other in others:
        assert_same(other, first)
    expected = step(lambda x, m: m(x).relu(), x.double(), deepcopy(module).double())
    for actual, wanted in zip(first, expected, strict=True):
        assert_near(actual, wanted, torch.float32)


@on_gpu
@pytest.mark.huge
def test_past_2_to_the_31_elements(backend):
    """A batch of many copies of one clip has that clip's statistics."""
    clip = torch.randn(2, 64, 32, 32, device="cuda").half().to(memory_format=torch.channels_last)
    module, fork = norm(64, "cuda"), Fork(Groups(2, (8, 16), (-1, 1)), 16)

    def last_clip(copies):
        x = clip.permute(0, 2, 3, 1).repeat(copies, 1, 1, 1).permute(0, 3, 1, 2).requires_grad_()
        y = run(x, module, pool=True, fork=fork).branch
        return y[-2:].double(), torch.autograd.grad(y, x, y.detach())[0][-2:].double()

    for actual, wanted in zip(last_clip(2**14 + 1), last_clip(1), strict=True):
        assert_near(actual, wanted, torch.float16, roundings=2)
