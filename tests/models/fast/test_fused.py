from copy import deepcopy

import pytest
import torch
from timm.models.resnet import BasicBlock
from torch import nn
from torch.nn.utils import prune

import tsm
from tests.models.networks import RESNETS, first_stages, small_tsm
from tests.ops.checks import assert_same, on_gpu, on_kernels
from tsm.inference.engine import Engine
from tsm.models.fast.fused import frame_features
from tsm.ops import _gemm_3x3
from tsm.ops._gemm_launch import card_of
from tsm.ops.resnet import _batch_norm_launch

CASES = {**RESNETS, "some blocks": {"shift_blocks": ["layer1.1", "layer3.0"]}}


def step(model, clips, dtype=torch.float32):
    """By name: the logits, every gradient and every buffer."""
    with torch.autocast(clips.device.type, dtype, enabled=dtype != torch.float32):
        logits = model(clips)
    (logits * torch.linspace(-8, 8, logits.numel()).to(logits).view_as(logits)).sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **grads, **dict(model.named_buffers())}


def errors(results, truth):
    assert results.keys() == truth.keys()
    return {
        name: ((results[name] - true).double().norm() / true.double().norm().clamp(1e-3)).item()
        for name, true in truth.items()
    }


def share_relu_decisions(fused, wide, patch):
    """Rounding tips a value in a million over zero, which would change a gradient by 0.1%."""
    decisions, apply = [], _batch_norm_launch.apply

    def recording(x, norm, skip, front, skip_norm, fork, masked, scratch):
        decisions.append(apply(x, norm, skip, front, skip_norm, None, False, scratch)[0] > 0)
        return apply(x, norm, skip, front, skip_norm, fork, masked, scratch)

    def relu(x):
        passes = decisions.pop(0)
        assert (x[passes != (x > 0)].abs() < 1e-4).all()
        return x * passes

    patch.setattr(_batch_norm_launch, "apply", recording)
    for module in fused.backbone.conv1.modules():  # a deep stem, which is not fused
        if type(module) is nn.ReLU:
            module.register_forward_hook(lambda module, x, y: decisions.append(y > 0))
    for module in wide.backbone.modules():
        if type(module) is nn.ReLU:
            module.forward = relu
    wide.backbone.act1 = nn.Identity()  # the fused stem pools first
    wide.backbone.maxpool.register_forward_hook(lambda module, x, y: relu(y))


def assert_like_float64(model, clips, steps=1):
    wide, wide_clips = deepcopy(model).double(), clips.detach().double()
    wide_clips.requires_grad_(clips.requires_grad)
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with exact, pytest.MonkeyPatch.context() as patch:
        share_relu_decisions(model, wide, patch)
        for _ in range(steps):
            results, truth = step(model, clips), step(wide, wide_clips)
    if clips.requires_grad:
        results["clips"], truth["clips"] = clips.grad, wide_clips.grad
    assert max(errors(results, truth).values()) < 1e-4


def clips_on(device, height=19, width=38):
    return torch.randn(2, 3, 3, height, width, device=device)


@on_kernels
@pytest.mark.parametrize("case", CASES)
def test_the_two_paths_agree(backend, case):
    assert_like_float64(small_tsm(**CASES[case]).to(backend.device), clips_on(backend.device))
    backend.assert_ran("batch_norm_statistics", "batch_norm_pooled_grad", "stem_max_pool")
    fused_pass = backend.launched[: backend.launched.index("batch_norm_pooled_grad")]
    assert ("temporal_shift" in fused_pass) == (case == "ragged groups")


@on_kernels
def test_frozen_parts_and_accumulated_gradients(backend):
    model = small_tsm().to(backend.device)
    model.backbone.layer2.eval().requires_grad_(False)
    model.backbone.layer3[0].bn1.eval()
    model.backbone.layer4[0].conv1.requires_grad_(False)
    assert_like_float64(model, clips_on(backend.device, 33, 36), steps=2)


@on_kernels
def test_saved_activations_may_come_back_in_another_layout(backend):
    """As they do from `save_on_cpu(pin_memory=True)`."""
    model, clips = small_tsm().to(backend.device), clips_on(backend.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_like_float64(model, clips)


@on_kernels
def test_the_input_gets_its_gradient(backend):
    model = small_tsm().to(backend.device).eval()
    assert_like_float64(model, clips_on(backend.device).requires_grad_())


@pytest.mark.parametrize(
    ("backend", "backbone", "dtype", "side"),
    [("emulated", "resnet18", torch.bfloat16, 34)]
    + [
        pytest.param("cuda", backbone, dtype, 96, marks=pytest.mark.gpu)
        for backbone in ("resnet18", "resnet50")
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
    ],
    indirect=["backend"],
    ids=str,
)
def test_as_close_to_float64_as_the_plain_path(backend, monkeypatch, backbone, dtype, side):
    monkeypatch.setattr(_gemm_3x3, "_FEWEST_PIXELS", 1)
    fused = small_tsm(backbone).to(backend.device)
    plain, wide = deepcopy(fused), deepcopy(fused).double()
    plain.fused = False
    clips = torch.randn(4, 3, 3, side, side, device=backend.device)
    truth = step(wide, clips.double())
    stock = errors(step(plain, clips, dtype), truth)
    assert "batch_norm_apply" not in backend.launched
    ours = errors(step(fused, clips, dtype), truth)
    assert {name: (ours[name], stock[name]) for name in truth if ours[name] > 2 * stock[name]} == {}
    backend.assert_ran("batch_norm_apply")
    has_wgmma = card_of(clips.device).has_wgmma
    assert ("gemm_3x3" in backend.launched) == (has_wgmma and dtype != torch.float32)


@on_kernels
@pytest.mark.parametrize(
    ("options", "frozen", "folds"),
    [({}, False, 6), ({"shift_ratio": 0.1}, True, 5), ({"backbone": "resnet26d"}, False, 4)],
    ids=["plain", "ragged groups and a frozen norm", "resnet-d"],
)
def test_folded_bottlenecks_are_as_close_to_float64(backend, options, frozen, folds):
    fused = first_stages(small_tsm(**{"backbone": "resnet26"} | options)).to(backend.device)
    fused.backbone.layer1[1].bn3.train(not frozen)
    plain, wide = deepcopy(fused), deepcopy(fused).double()
    count, height = (4, 96) if backend.name == "cuda" else (2, 36)
    plain.fused, clips = False, torch.randn(count, 3, 3, height, height - 6, device=backend.device)
    truth = step(wide, clips.double())
    stock, ours = (errors(step(model, clips, torch.bfloat16), truth) for model in (plain, fused))
    assert {name: (ours[name], stock[name]) for name in truth if ours[name] > 2 * stock[name]} == {}
    assert backend.launched.count("fold_norm") == folds


class Doubled(BasicBlock):
    def forward(self, x):
        return 2 * super().forward(x)


def doubling(module, inputs, output):
    return 2 * output


CHANGES = {
    "subclass": lambda net: setattr(net.layer2[1], "__class__", Doubled),
    "block hook": lambda net: net.layer2[0].register_forward_hook(doubling),
    "norm hook": lambda net: net.layer1[0].bn2.register_forward_hook(doubling),
    "shift hook": lambda net: net.layer3[1].conv1.shift.register_forward_hook(doubling),
    "stage hook": lambda net: net.layer4.register_forward_hook(doubling),
    "stem hook": lambda net: net.maxpool.register_forward_hook(doubling),
    "backbone hook": lambda net: net.register_forward_hook(doubling),
    "own forward": lambda net: setattr(net.layer1[1].act2, "forward", torch.tanh),
    "activation": lambda net: setattr(net.layer3[0], "act1", nn.SiLU()),
    "extra child": lambda net: net.layer2.insert(1, nn.Softsign()),
    "own features": lambda net: setattr(
        net, "forward_features", lambda x: x.mean((1, 2, 3), True).expand(-1, 512, 1, 1)
    ),
    "function": lambda net: (
        delattr(net.layer1[0], "act2"),
        setattr(net.layer1[0], "act2", torch.tanh),
    ),
    "pruned": lambda net: prune.remove(prune.l1_unstructured(net.bn1, "weight", 0.2), "weight"),
    "own buffer": lambda net: net.bn1.register_buffer("extra", torch.ones(1)),
    "gate": lambda net: setattr(net.layer1[0], "se", nn.Softsign()),
    "gate function": lambda net: setattr(net.layer1[0], "se", torch.tanh),
    "drop function": lambda net: setattr(net.layer1[0], "drop_path", torch.tanh),
    "skip function": lambda net: setattr(net.layer1[0], "downsample", torch.tanh),
    "own convolution": lambda net: setattr(net.layer1[0].conv2, "_conv_forward", lambda x, *_: -x),
    "plain stride": lambda net: setattr(net.layer1[0].conv1, "stride", 1),
    "group norm": lambda net: setattr(net.layer2[0].downsample, "1", nn.GroupNorm(4, 128)),
}


@on_kernels
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_nobodys_code_is_bypassed(backend, change):
    model, clips = small_tsm().eval(), clips_on(backend.device, 16, 16)
    CHANGES[change](model.backbone)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fused = model.to(backend.device)(clips)
        folded = Engine(model, "fp32")(clips)
        model.fused = False
        plain = model(clips)
    torch.testing.assert_close([fused, folded], [plain, plain], rtol=1e-4, atol=1e-4)
    assert ("batch_norm_apply" in backend.launched) == (
        change not in ("backbone hook", "own features")
    )


@on_kernels
@pytest.mark.parametrize("hooked", [None, "global_pool", "global_pool.pool", "fc"])
def test_a_hook_on_the_pool_is_not_bypassed_in_half_precision(backend, hooked):
    model = first_stages(small_tsm()).eval().to(backend.device)
    clips = clips_on(backend.device, 8, 8)
    if hooked:
        model.backbone.get_submodule(hooked).register_forward_hook(doubling)
    found, expected = (Engine(model, precision).features(clips) for precision in ("fp16", "fp32"))
    assert (found - expected).norm() < 0.01 * expected.norm()
    assert ("mean_pixels" in backend.launched) == (hooked is None)


@on_kernels
def test_the_backbones_own_dropout_is_not_bypassed(backend):
    model = first_stages(small_tsm()).to(backend.device)
    model.backbone.drop_rate = 1.0
    assert not frame_features(model.backbone, clips_on(backend.device, 8, 8)[0], fused=True).any()


@on_kernels
def test_no_clips_have_no_features(backend):
    engine = Engine(small_tsm().eval().to(backend.device), "fp16")
    assert engine.features(clips_on(backend.device)[:0]).shape == (0, 3, 512)


@on_kernels
@pytest.mark.parametrize("wrap", [lambda f: lambda self, x: 2 * f(self, x), torch.no_grad()])
def test_a_patched_class_is_not_bypassed(backend, monkeypatch, wrap):
    monkeypatch.setattr(BasicBlock, "forward", wrap(BasicBlock.forward))
    assert "plain path" in small_tsm().describe(backend.device)


@on_kernels
def test_a_norm_without_a_count_is_called_as_it_is(backend):
    model = small_tsm().to(backend.device)
    model.backbone.layer1[0].bn1.num_batches_tracked = None
    assert "7 of 8 blocks fused" in model.describe(backend.device)


@on_gpu
def test_a_norm_left_on_the_host_is_an_error(backend):
    model = small_tsm().cuda()
    model.backbone.layer1[0].bn1.cpu()
    with pytest.raises(tsm.TSMError, match="BatchNorm is on cpu"):
        model(clips_on("cuda"))


@on_kernels
def test_a_replica_of_data_parallel_takes_the_plain_path(backend):
    """Its weights are attributes, not parameters."""
    model, clips = small_tsm().to(backend.device), clips_on(backend.device)
    for module in model.modules():
        vars(module).update(module._parameters, _parameters={})
    assert model(clips).shape == (2, 16)
    assert "batch_norm_apply" not in backend.launched


@on_kernels
def test_says_which_path_it_takes(backend):
    model = small_tsm()
    model.backbone.layer1[0].register_forward_hook(doubling)
    assert "7 of 8 blocks fused" in model.describe(backend.device)
    model.fused = False
    assert "plain path" in model.describe(backend.device)
    assert "plain path" in tsm.TSM(3, "mobilenetv2_050").describe(backend.device)


@on_kernels
def test_the_plain_path_has_double_backward(backend):
    model, clips = (
        small_tsm(fused=False).to(backend.device),
        clips_on(backend.device).requires_grad_(),
    )
    (grad,) = torch.autograd.grad(model(clips).sum(), clips, create_graph=True)
    grad.square().sum().backward()
    assert model.backbone.conv1.weight.grad.norm() > 0


@on_gpu
def test_a_step_repeats_bit_for_bit_with_no_sync(backend):
    model, clips = small_tsm().cuda(), clips_on("cuda", 64, 64)
    first, second = (step(deepcopy(model), clips, torch.bfloat16) for _ in range(2))
    assert_same(first, second)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            model(clips).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_gpu
def test_works_under_ddp(backend, tmp_path):
    model, clips = small_tsm().cuda(), clips_on("cuda", 64, 64)
    alone = deepcopy(model)
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("nccl", store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(5):
            results, expected = (step(each, clips, torch.bfloat16) for each in (wrapped, alone))
    finally:
        torch.distributed.destroy_process_group()
    assert_same(list(results.values()), list(expected.values()))
    backend.assert_ran("batch_norm_input_grad")
