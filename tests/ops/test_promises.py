"""What every op promises, checked for each of them."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tsm
from tests.ops.checks import FLOATS, assert_refuses, assert_same, on_gpu, on_kernels, whole_numbers
from tsm import ops
from tsm.ops import _dispatch


class Im2Col(nn.Module):
    def forward(self, x):
        return ops.im2col(x, (3, 2), (1, 2), (1, 0, 0, 1))


class Col2Im(nn.Module):
    def forward(self, cols):
        return ops.col2im(cols, (4, 3), padding=(1, 0), memory_format=torch.channels_last)


class PackedProjection(nn.Module):
    def forward(self, x, padding):
        inner = torch.arange(3, device=x.device)
        offsets = torch.cat([inner, inner.new_full((1,), x.shape[0])])
        return ops.context_projection(x, offsets, 3, -2, padding)


class Convolution(nn.Module):
    """With the parameters as inputs, so that their gradients are checked too."""

    def __init__(self):
        super().__init__()
        self.conv = tsm.Im2ColConv2d(2, 2, 2, groups=2, bias=False)

    def forward(self, x, weight):
        return torch.func.functional_call(self.conv, {"weight": weight}, x)


@dataclass
class Case:
    layer: nn.Module
    shapes: list  # None stands for the batch
    kernels: tuple

    def inputs(self, device, dtype=torch.float32, batch=4):
        shapes = [[batch if size is None else size for size in shape] for shape in self.shapes]
        return [whole_numbers(shape, dtype, device).requires_grad_() for shape in shapes]


COLUMN_KERNELS = ("im2col_tiled", "col2im_tiled")
CASES = {
    "temporal_shift": Case(tsm.TemporalShift(2, 0.25), [(None, 4, 2, 3)], ("temporal_shift",)),
    "temporal_shift_tokens": Case(
        tsm.TemporalShift(2, 0.25, channel_dim=-1), [(None, 3, 4)], ("temporal_shift",)
    ),
    "conv_shift": Case(tsm.ConvShift(), [(None, 8), (None, 3)], ("conv_shift",)),
    "context_projection": Case(
        PackedProjection(),
        [(None, 4), (2, 4)],
        ("context_projection", "context_projection_grad", "context_projection_padding_grad"),
    ),
    "im2col": Case(Im2Col(), [(None, 2, 4, 3)], COLUMN_KERNELS),
    "col2im": Case(Col2Im(), [(None, 4, 2, 2, 3, 2)], COLUMN_KERNELS),
    "fill_diagonal": Case(tsm.FillDiagonal(1, 1, 2), [(None, 3, 4), (None, 3)], ("fill_diagonal",)),
    "im2col_conv": Case(Convolution(), [(None, 2, 3, 3), (2, 1, 2, 2)], COLUMN_KERNELS),
}
every_layer = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
FUNCTIONS = {name: case for name, case in CASES.items() if name != "im2col_conv"}
every_function = pytest.mark.parametrize("case", FUNCTIONS.values(), ids=FUNCTIONS)


def results(layer, inputs):
    out = layer(*inputs)
    return [out, *torch.autograd.grad(out, inputs, out.detach().sign())]


def reference_results(layer, inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_dispatch, "has_kernels", lambda x: False)
        wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
        return [result.to(inputs[0]) for result in results(layer, wide)]


@every_function
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sums_are_rounded_once(backend, case, dtype):
    inputs = case.inputs(backend.device, dtype)
    assert_same(results(case.layer, inputs), reference_results(case.layer, inputs))
    backend.assert_ran(*case.kernels)


@on_kernels
@every_function
def test_with_64_bit_indices(backend, case, monkeypatch):
    monkeypatch.setattr("tsm.ops._runtime.INT_EXTENT", 0)
    inputs = case.inputs(backend.device)
    assert_same(results(case.layer, inputs), reference_results(case.layer, inputs))
    backend.assert_ran(*case.kernels)


@every_layer
def test_first_and_second_derivatives(backend, case):
    inputs = case.inputs(backend.device, torch.float64, batch=2)
    assert torch.autograd.gradcheck(case.layer, inputs)
    assert torch.autograd.gradgradcheck(case.layer, inputs, fast_mode=True)
    backend.assert_ran(*case.kernels)


@every_function
def test_inputs_are_neither_changed_nor_aliased(backend, case):
    inputs = case.inputs(backend.device)
    before = [x.clone() for x in inputs]
    with torch.inference_mode():
        case.layer(*inputs).fill_(torch.nan)
    assert_same(inputs, before)


@every_function
def test_the_result_can_be_changed_in_place(backend, case):
    inputs = case.inputs(backend.device)
    in_place = results(lambda *inputs: case.layer(*inputs).relu_(), inputs)
    assert_same(in_place, results(lambda *inputs: case.layer(*inputs).relu(), inputs))


@every_function
def test_under_autocast_the_result_has_xs_dtype(backend, case):
    x, *others = case.inputs(backend.device)
    inputs = [x.detach().bfloat16().requires_grad_(), *others]
    with torch.autocast(backend.device, torch.bfloat16):
        actual = results(case.layer, inputs)
        assert case.layer(x, *others).dtype == torch.float32
    assert [each.dtype for each in actual] == [torch.bfloat16, *(x.dtype for x in inputs)]
    assert_same([each.bfloat16() for each in actual], reference_results(case.layer, inputs))


@every_function
def test_compiles_whole_for_any_batch(backend, case):
    torch.compiler.reset()
    compiler = "inductor" if backend.name == "cuda" else "aot_eager"
    compiled = torch.compile(case.layer, fullgraph=True, backend=compiler)
    for batch in (4, 6):
        inputs = case.inputs(backend.device, batch=batch)
        assert_same(results(compiled, inputs), reference_results(case.layer, inputs))
    backend.assert_ran(*case.kernels)
    out = compiled(*(x.detach() for x in inputs))
    assert out.stride() == case.layer(*inputs).stride()


@every_layer
def test_compiles_with_every_size_dynamic(backend, case):
    torch.compiler.reset()
    compiled = torch.compile(case.layer, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = case.inputs(backend.device)
    assert_same(results(compiled, inputs), results(case.layer, inputs))


@on_kernels
@every_layer
def test_opcheck(backend, case):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tsm":
                calls.append((op, [a.detach() if torch.is_tensor(a) else a for a in args]))
            return op(*args, **(kwargs or {}))

    with Recorder():
        results(case.layer, case.inputs(backend.device))
    assert len(calls) >= 2
    for op, args in calls:
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


def export(case, device):
    batch = 2 * torch.export.Dim("clips", min=2)
    dynamic = [{0: batch} if shape[0] is None else None for shape in case.shapes]
    inputs = tuple(x.detach() for x in case.inputs(device, batch=8))
    return torch.export.export(case.layer, inputs, dynamic_shapes=dynamic)


@every_layer
def test_exports_as_standard_ops(backend, case):
    program = export(case, backend.device)
    assert "ops.tsm" not in program.graph_module.code
    inputs = case.inputs(backend.device, batch=6)
    assert_same(program.module()(*inputs), case.layer(*inputs))


@every_layer
def test_exports_to_onnx(case, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(export(case, "cpu"), f=tmp_path / "layer.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "layer.onnx")
    inputs = [x.detach() for x in case.inputs("cpu", batch=6)]
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_same(torch.from_numpy(session.run(None, feed)[0]), case.layer(*inputs))


@every_layer
def test_forward_mode_derivatives(backend, case):
    x, *others = case.inputs(backend.device)
    with torch.no_grad():
        _, tangent = torch.func.jvp(lambda x: case.layer(x, *others), (x,), (x,))
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(case.layer(forward_ad.make_dual(x, x), *others))
    expected = case.layer(x, *others) - case.layer(0 * x, *others)
    assert_same([tangent, dual.tangent], [expected, expected])


@every_layer
def test_survives_deepcopy_and_pickle(backend, case):
    inputs = case.inputs(backend.device)
    expected = case.layer(*inputs)
    assert_same(copy.deepcopy(case.layer)(*inputs), expected)
    assert_same(pickle.loads(pickle.dumps(case.layer))(*inputs), expected)


@every_layer
def test_works_out_shapes_on_the_meta_device(case):
    out = case.layer(*(x.to("meta") for x in case.inputs("cpu")))
    assert out.shape == case.layer(*case.inputs("cpu")).shape


@pytest.mark.parametrize("name", ["temporal_shift", "conv_shift", "context_projection", "im2col"])
def test_refuses_integers(device, name):
    x, *others = CASES[name].inputs(device)
    assert_refuses(TypeError, "x must be float.*int32", CASES[name].layer, x.int(), *others)


@pytest.mark.parametrize("name", ["conv_shift", "context_projection", "fill_diagonal"])
def test_refuses_mixed_devices(device, name):
    x, other = CASES[name].inputs(device)
    assert_refuses(ValueError, "on x's device.*got meta", CASES[name].layer, x, other.to("meta"))


@on_gpu
@every_function
def test_more_rows_than_a_grid_dimension_holds(backend, case):
    inputs = case.inputs("cuda", batch=70_000)
    assert_same(results(case.layer, inputs), reference_results(case.layer, inputs))
    backend.assert_ran(*case.kernels)


@on_gpu
@every_function
def test_is_deterministic(backend, case):
    inputs = [torch.randn_like(x).requires_grad_() for x in case.inputs("cuda", batch=4096)]
    assert_same(results(case.layer, inputs), results(case.layer, inputs))
    backend.assert_ran(*case.kernels)


@on_gpu
@every_function
def test_runs_on_the_current_stream_without_a_sync(backend, case):
    inputs = case.inputs("cuda")
    expected = results(case.layer, inputs)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would still read the zeros
        late = [to.copy_(x.detach()).requires_grad_() for to, x in zip(late, inputs, strict=True)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = results(case.layer, late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same(actual, expected)


@on_gpu
@every_layer
def test_replays_in_a_cuda_graph(backend, case):
    results(case.layer, case.inputs("cuda"))
    inputs, graph = case.inputs("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = results(case.layer, inputs)
    fresh = case.inputs("cuda")
    for x, values in zip(inputs, fresh, strict=True):
        x.detach().copy_(values.detach())
    graph.replay()
    assert_same(actual, results(case.layer, fresh))


@on_gpu
@every_function
def test_the_profiler_sees_the_kernels(backend, case):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results(case.layer, case.inputs("cuda"))
        torch.cuda.synchronize()
    names = " ".join(event.name for event in profile.events())
    assert [kernel for kernel in case.kernels if f"{kernel}<" not in names] == []
