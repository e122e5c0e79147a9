import subprocess
import sys
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsm
from tests.ops.checks import assert_same, on_gpu
from tsm.ops import _runtime, temporal_shift


@pytest.mark.parametrize("bits", [32, 64])
@given(st.data())
def test_divisors_are_exact(bits, data):
    largest = 2 ** (bits - 1) - 1
    value = data.draw(st.integers(1, largest) | st.integers(1, 300))
    _, shift, *multipliers = _runtime.divisor(value).item()
    multiplier, multiple = multipliers[bits == 64], largest - largest % value
    assert multiplier < 2**bits
    for n in (data.draw(st.integers(0, largest)), largest, multiple, multiple - 1):
        assert (2 * n * multiplier >> bits) >> shift == n // value


@pytest.mark.parametrize(
    ("offset", "lengths", "width"), [(0, [], 8), (0, [24, 12], 4), (2, [16], 2), (1, [16], 1)]
)
def test_packs_respect_lengths_and_alignment(offset, lengths, width):
    assert _runtime.pack_width(torch.zeros(64, dtype=torch.float16)[offset:], *lengths) == width


@pytest.fixture
def without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    _runtime._find_cupy.cache_clear()
    yield
    _runtime._find_cupy.cache_clear()


@pytest.mark.parametrize(("cuda", "package"), [("12.8", "cupy-cuda12x"), ("13.0", "cupy-cuda13x")])
def test_missing_cupy_warns_once_with_the_command(without_cupy, monkeypatch, cuda, package):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not _runtime.has_cupy() and not _runtime.has_cupy()
    assert [f'pip install "{package}' in str(warning.message) for warning in caught] == [True]


@on_gpu
def test_missing_cupy_gives_the_reference(backend, without_cupy):
    x = torch.randn(4, 8, 2, 2)
    with pytest.warns(UserWarning, match="pip install"):
        assert_same(temporal_shift(x.cuda(), 2).cpu(), temporal_shift(x, 2))
    assert backend.launched == []


@on_gpu
def test_a_kernel_that_does_not_compile_is_an_error(backend, monkeypatch):
    monkeypatch.setattr("tsm.ops._temporal_shift._KERNEL._loaded", {})
    monkeypatch.setattr(_runtime.Kernel, "source", lambda *_: "not CUDA")
    with pytest.raises(Exception, match="error"):
        temporal_shift(torch.zeros(4, 8, 2, 2, device="cuda"), 2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    x = torch.randn(4, 8, 2, 2)
    assert_same(temporal_shift(x.to("cuda:1"), 2).cpu(), temporal_shift(x, 2))
    assert torch.cuda.current_device() == 0


def test_a_checkout_without_links_says_so(monkeypatch, tmp_path):
    (tmp_path / "kernels").write_text("../kernels")
    monkeypatch.setattr(_runtime.resources, "files", lambda package: tmp_path)
    with pytest.raises(tsm.TSMError, match="symbolic links"):
        _runtime.Kernel("temporal_shift", "temporal_shift", []).source("int")


def test_the_layers_need_only_torch():
    program = """
import sys
sys.modules.update(dict.fromkeys(
    ["av", "cupy", "jsonargparse", "rich", "safetensors", "timm", "torchvision", "yaml"]
))
import torch, tsm
print(tsm.TemporalShift(2)(torch.ones(2, 8, 1, 1)).sum().item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "14.0\n"
