import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

from tests.ops.checks import (
    LAYOUTS,
    assert_matches,
    assert_refuses,
    on_gpu,
    on_kernels,
    whole_numbers,
)
from tsm import Im2ColConv2d
from tsm.ops import _im2col_conv


def twins(device, *args, **options):
    stock = nn.Conv2d(*args, **options, device=device, dtype=torch.float64)
    ours = Im2ColConv2d(*args, **options, device=device, dtype=torch.float64)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def results(conv, x):
    out = conv(x)
    return [out, *torch.autograd.grad(out.sin().sum(), [x, *conv.parameters()])]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("leading", [(3,), (), (0,)], ids=["batch", "unbatched", "empty"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "bias": False},
        {"kernel_size": 3, "groups": 2, "dilation": 2, "padding": "valid"},
        {"kernel_size": (2, 4), "groups": 4, "padding": "same"},
        {"kernel_size": 3, "padding": (2, 1), "padding_mode": "reflect"},
        {"kernel_size": 4, "padding": "same", "padding_mode": "circular"},
        {"kernel_size": 3, "padding": 2, "padding_mode": "replicate"},
    ],
    ids=str,
)
def test_matches_conv2d_an_image_at_a_time(backend, monkeypatch, options, leading):
    monkeypatch.setattr(_im2col_conv, "SCRATCH_BYTES", 1)
    ours, stock = twins(backend.device, 4, 8, **options)
    x = torch.randn(*leading, 4, 7, 9, dtype=torch.float64, device=backend.device)
    torch.testing.assert_close(results(ours, x.requires_grad_()), results(stock, x))
    assert bool(backend.launched) == (backend.name != "reference" and x.numel() > 0)


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_has_conv2ds_dtype_and_format_under_autocast(backend, weight_format, input_format):
    x = torch.randn(2, 4, 7, 9, device=backend.device).to(memory_format=input_format)
    with torch.autocast(backend.device, torch.bfloat16):
        ours, stock = (
            conv.to(torch.float32, memory_format=weight_format)(x)
            for conv in twins(backend.device, 4, 8, 3)
        )
    assert ours.stride() == stock.stride()
    torch.testing.assert_close(ours, stock, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("compiled", [False, True])
def test_keeps_no_columns_for_backward(backend, compiled):
    torch.compiler.reset()
    conv = Im2ColConv2d(4, 4, 3, padding=1, device=backend.device)
    conv = torch.compile(conv, fullgraph=True, backend="aot_eager") if compiled else conv
    x, saved = torch.randn(2, 4, 8, 8, device=backend.device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        conv(x)
    assert max(saved) == x.numel()


@on_gpu
def test_scratch_memory_does_not_grow_with_the_batch(backend):
    conv = Im2ColConv2d(32, 8, 5, padding=2, device="cuda")

    def scratch(images):
        x = torch.randn(images, 32, 64, 64, device="cuda", requires_grad=True)
        grad = torch.randn(images, 8, 64, 64, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        kept = [conv(x)]
        kept += torch.autograd.grad(kept[0], [x, conv.weight], grad)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert max(scratch(40), scratch(400)) < 1.25 * _im2col_conv.SCRATCH_BYTES


def test_refuses(device):
    conv, x = Im2ColConv2d(3, 4, 3, device=device), torch.zeros(1, 3, 5, 5, device=device)
    assert_refuses(ValueError, r"\[N, 3, H, W\].*\(1, 2, 5, 5\)", conv, x[:, :2])
    assert_refuses(ValueError, "does not fit", conv, x[:, :, :2])
    assert_refuses(TypeError, "float32 like the weight, got torch.float64", conv, x.double())


@on_kernels
@settings(max_examples=20)
@given(
    taps=st.tuples(*[st.integers(1, 4)] * 2),
    stride=st.tuples(*[st.integers(1, 3)] * 2),
    dilation=st.tuples(*[st.integers(1, 2)] * 2),
    padding=st.tuples(*[st.integers(0, 3)] * 2),
    groups=st.integers(1, 2),
    layout=st.sampled_from(LAYOUTS[:5]),
)
def test_half_precision_in_channels_last_writes_no_columns(
    backend, taps, stride, dilation, padding, groups, layout
):
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    conv = Im2ColConv2d(16, 48, taps, bias=False, **settings)
    x = whole_numbers((2, 24, 7, 9), torch.bfloat16, backend.device, "channels_last")[:, 4:20]
    weight = whole_numbers(conv.weight.shape, x.dtype, x.device, layout)
    assert_matches(
        lambda x, weight: functional_call(conv, {"weight": weight}, x),
        lambda x, weight: torch.conv2d(x, weight, **settings),
        [x, weight],
        layout,
    )
    assert {"gemm", "gemm_over_rows"} == set(backend.launched)
