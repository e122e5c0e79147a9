from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from torch import nn

from tests.inference.model_files import noise, write_model, write_timed_video
from tests.models.networks import RESNETS, first_stages, small_tsm
from tests.ops.checks import assert_same, on_gpu, on_kernels
from tests.toys import ColourModel
from tsm import TSM
from tsm.cli import main
from tsm.inference.engine import Engine
from tsm.inference.graphs import Graph
from tsm.models.fast import folded, gemm_blocks
from tsm.ops import _gemm_3x3
from tsm.ops._gemm_launch import Card, card_of
from tsm.ops.resnet import _gemm_chain

CASES = {
    **RESNETS,
    "mobilenet": {"backbone": "mobilenetv2_050"},
    "other blocks": {"backbone": "resnet10t", "leaky_relu": True, "non_local": ["layer1"]},
}


def error(logits, model, clips):
    truth = deepcopy(model).double().eval()(clips.double()).detach()
    return ((logits - truth).norm() / truth.norm()).item()


@on_kernels
@pytest.mark.parametrize("case", CASES)
def test_matches_the_plain_module(backend, case, monkeypatch):
    model = small_tsm(**CASES[case]).to(backend.device)
    before = deepcopy(model.state_dict())
    engine = Engine(model, "fp32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for large_bytes, width in [(0, 34), (2**24, 36), (2**24, 36), (2**24, 36)]:
            monkeypatch.setattr(folded, "_LARGE_BYTES", large_bytes)
            clips = torch.randn(2, 3, 3, 19, width, device=backend.device)
            assert error(engine(clips), model, clips) < 1e-5
    assert_same(model.state_dict(), before)
    assert all(module.training for module in model.modules())
    assert "batch_norm_statistics" not in backend.launched
    if case == "basic":
        backend.assert_ran("stem_cells", "stem_max_pool", "shift_in_place")


@on_kernels
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shift": "none"},
        {"shift_ratio": 0.1},
        {"backbone": "resnet26d", "shift": "causal"},
        {"backbone": "resnet18"},
    ],
    ids=str,
)
def test_half_precision_runs_on_our_convolutions(backend, options, monkeypatch):
    is_ragged, is_basic = "shift_ratio" in options, options.get("backbone") == "resnet18"
    model = first_stages(small_tsm(**{"backbone": "resnet26"} | options)).to(backend.device)
    monkeypatch.setattr(_gemm_chain, "card_of", lambda device: Card(9, 0, 2**18, True))
    clips = torch.randn(1, 3, 3, 19, 18, device=backend.device)
    logits = Engine(model, "fp16")(clips)
    assert "gemm" in backend.launched and ("temporal_shift" in backend.launched) == is_ragged
    assert ("gemm_chain" in backend.launched) == (not (is_ragged or is_basic))
    assert error(logits, model, clips) < 2e-3


@on_kernels
@pytest.mark.parametrize(("backbone", "narrow"), [("resnet18", 4), ("resnet26", 2)])
def test_a_large_batch_leaves_no_narrow_3x3_to_cudnn(backend, monkeypatch, backbone, narrow):
    monkeypatch.setattr(_gemm_3x3, "_FEWEST_PIXELS", 1)
    monkeypatch.setattr(gemm_blocks, "_FEW_PRODUCTS", 0)
    model = first_stages(small_tsm(backbone)).to(backend.device)
    clips = torch.randn(1, 3, 3, 19, 18, device=backend.device)
    assert error(Engine(model, "fp16")(clips), model, clips) < 2e-3
    assert backend.launched.count("gemm_3x3") == narrow * card_of(clips.device).has_wgmma


CLASSIFIERS = {
    "hook": lambda model: model.classifier.register_forward_hook(lambda m, x, y: -y),
    "no bias": lambda model: setattr(model.classifier, "bias", None),
    "layers": lambda model: setattr(model, "classifier", nn.Sequential(model.classifier)),
    "dropout": lambda model: setattr(model, "dropout", nn.Tanh()),
    "method": lambda model: setattr(model, "classify", lambda features: features[:1, :5]),
}


@on_kernels
@pytest.mark.parametrize("change", CLASSIFIERS)
def test_only_the_plain_classifier_is_fused(backend, change):
    model = small_tsm().to(backend.device)
    clips = torch.randn(1, 3, 3, 16, 16, device=backend.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert error(Engine(model, "fp32")(clips), model, clips) < 1e-5
        CLASSIFIERS[change](model)
        assert error(Engine(model, "fp32")(clips), model, clips) < 1e-5
    assert backend.launched.count("clip_logits") == 1


@on_kernels
def test_a_classify_patched_on_the_class_is_called(backend, monkeypatch):
    monkeypatch.setattr(TSM, "classify", lambda model, features: torch.tensor(7))
    clips = torch.randn(1, 3, 3, 16, 16, device=backend.device)
    assert Engine(small_tsm().to(backend.device), "fp32")(clips) == 7


@on_gpu
@pytest.mark.parametrize("frames", [1, 8])
def test_a_small_batch_at_full_size_replays_with_the_same_bits(backend, frames):
    """Its long sums are in parts, and its kernels overlap."""
    model = TSM(400, "resnet50", frames).cuda()
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):
            weight.data.fill_(0.2)
    engine, inputs = Engine(model), torch.randn(20, 1, frames, 3, 224, 224, device="cuda")
    expected = [engine._logits(clips)[0] for clips in inputs]
    assert_same([engine(clips) for clips in inputs], expected)
    assert error(expected[0], model, inputs[0]) < 2e-3


@on_gpu
@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.parametrize("case", ["bottleneck", "resnext", "all ops", "mobilenet", "other blocks"])
def test_half_precision_is_as_close_to_float64_as_autocast(backend, case, precision):
    model, clips = small_tsm(**CASES[case]).cuda(), torch.randn(4, 3, 3, 96, 96, device="cuda")
    engine = Engine(model, precision)
    model.fused = False
    stock = error(Engine(model, precision)(clips), model, clips)
    assert error(engine(clips), model, clips) <= 2 * stock


@on_gpu
def test_small_batches_replay_a_graph_from_any_thread_and_stream(backend):
    engine = Engine(small_tsm().cuda())
    inputs = torch.randn(8, 1, 3, 3, 32, 32, device="cuda")
    expected = [engine._logits(clips)[0] for clips in inputs]
    with torch.inference_mode():
        engine(inputs[0]), engine(inputs[0])
    torch.cuda.synchronize()
    backend.launched.clear()

    def on_own_stream(clips):
        with torch.cuda.stream(torch.cuda.Stream()):
            return engine(clips).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(on_own_stream, inputs)), [logits.cpu() for logits in expected])
    assert not backend.launched


@on_gpu
def test_a_graph_outlives_the_graphs_that_come_after_it(backend):
    """Long sums make cuBLAS use its workspace. There are more graphs than torch has streams."""
    x = torch.randn(32768, 640, device="cuda", dtype=torch.bfloat16)
    first = Graph(lambda x: [x.T @ x], x)
    expected = first(x)
    later = [Graph(lambda x: [x.T @ x], x[:4096]) for _ in range(40)]
    del later
    torch.cuda.empty_cache()
    bystander = torch.zeros(2**28, device="cuda", dtype=torch.uint8)
    assert_same(first(x), expected)
    assert not bystander.any()


@on_gpu
def test_an_engine_with_graphs_can_be_copied(backend):
    engine, clips = Engine(small_tsm().cuda()), torch.randn(1, 3, 3, 32, 32, device="cuda")
    expected = [engine(clips) for _ in range(3)]
    copy = deepcopy(engine)
    assert_same([copy(clips) for _ in range(3)], expected)


DAMAGE = {
    "overflow": lambda net: net.layer1[0].bn1.weight.data.mul_(1e6),
    "stem": lambda net: net.conv1.weight.data[0].fill_(torch.nan),
    "last layer": lambda net: net.layer4[-1].conv2.weight.data[0].fill_(torch.nan),
    "skip": lambda net: net.layer4[0].downsample[0].weight.data[0].fill_(torch.nan),
}


@on_gpu
@pytest.mark.parametrize("backbone", ["resnet18", "resnet26"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_not_finite_reaches_the_logits(backend, backbone, damage):
    model, clips = small_tsm(backbone).cuda(), torch.randn(1, 3, 3, 32, 32, device="cuda")
    DAMAGE[damage](model.backbone)
    engine = Engine(model, "fp16")
    assert not any(engine(clips).isfinite().all() for _ in range(3))


@on_gpu
def test_a_hook_runs_at_every_call(backend):
    model, calls = small_tsm().cuda(), []
    model.backbone.layer4.register_forward_hook(lambda *_: calls.append(1))
    engine = Engine(model)
    for _ in range(4):
        engine(torch.randn(1, 3, 3, 32, 32, device="cuda"))
    assert len(calls) == 4


CHANGES = {
    "through data": lambda model, clips: model.backbone.conv1.weight.data.mul_(2),
    "running statistics": lambda model, clips: model(clips),
    "loaded": lambda model, clips: model.load_state_dict(small_tsm().state_dict()),
    "new module": lambda model, clips: setattr(model.backbone.layer1[0], "act1", nn.Tanh()),
    "hook": lambda model, clips: model.backbone.bn1.register_forward_hook(lambda m, x, y: -y),
    "function": lambda model, clips: setattr(model.backbone.layer1[0], "se", torch.tanh),
    "padding": lambda model, clips: setattr(model.backbone.conv1, "padding", (2, 2)),
    "setting": lambda model, clips: setattr(model.backbone.layer1[0].bn1, "eps", 1.0),
}


@on_kernels
@pytest.mark.parametrize("change", CHANGES)
def test_notices_that_the_model_has_changed(backend, change):
    model = small_tsm().to(backend.device)
    clips = torch.randn(1, 3, 3, 16, 16, device=backend.device)
    engine = Engine(model, "fp32")
    assert engine.current(model) is engine
    CHANGES[change](model, clips)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert error(engine.current(model)(clips), model, clips) < 1e-5


@on_kernels
@pytest.mark.parametrize(("command", "source"), [("predict", "a/1.mkv"), ("evaluate", ".")])
@pytest.mark.parametrize("flags", [[], ["--model.fused", "false"]], ids=str)
def test_a_flag_turns_folding_off(backend, tmp_path, command, source, flags):
    model = write_model(tmp_path / "model.safetensors", "resnet18")
    (tmp_path / "data/a").mkdir(parents=True)
    write_timed_video(tmp_path / "data/a/1.mkv", noise(2), [0, 0.1])
    backend.launched.clear()
    paths = [str(model), str(tmp_path / "data" / source)]
    assert main([command, *paths, "--device", backend.device, *flags]) == 0
    assert bool({"stem_cells", "pooled_stem"} & set(backend.launched)) == (not flags)


@on_kernels
def test_features_are_folded_too(backend):
    model = small_tsm(heads=["context"]).to(backend.device).eval()
    clips, engine = torch.randn(1, 3, 3, 16, 16, device=backend.device), Engine(model, "fp32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(3):
            assert error(model.classifier(engine.features(clips).mean(1)), model, clips) < 1e-5
    backend.assert_ran("stem_max_pool")


@pytest.mark.parametrize("make", [small_tsm, ColourModel])
def test_threads_never_change_a_model_that_is_in_training(make):
    model, clips = make().eval(), torch.randn(2, 3, 3, 16, 16)
    engine, expected = Engine(model), model(clips).detach()
    before, modes = deepcopy(model.train().state_dict()), []
    model.register_forward_pre_hook(lambda *_: modes.append(model.training))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(engine, [clips] * 8)), [expected] * 8)
    assert modes == [True] * 8
    assert_same(model.state_dict(), before)
