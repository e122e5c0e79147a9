"""Each family of backbones shifts in its residual branches alone, and does every job."""

import copy
import pickle
from functools import partial

import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models as vision

import tsm
from tests.inference.model_files import noise, prepared
from tests.models.weights import made_once, randomised
from tests.ops.checks import on_gpu, on_kernels
from tests.toys import toy_config, write_colours
from tsm.exporting.trace import quiet
from tsm.inference.engine import Engine
from tsm.models.activations import class_activations
from tsm.models.shift import choose_layers
from tsm.training.network import resolve_config

SIZE = 32
BACKBONES = {
    "ConvNeXt": "test_convnext",
    "RegNet": "regnetx_002",
    "EfficientNet": "tinynet_e",
    "MobileNetV4": "mobilenetv4_conv_small_035",
    "ViT": "test_vit",
}
each_family = pytest.mark.parametrize("backbone", BACKBONES.values(), ids=BACKBONES)


def small_efficientnet():
    """Of EfficientNetV2's two kinds of block."""
    kinds = vision.efficientnet.FusedMBConvConfig, vision.efficientnet.MBConvConfig
    return vision.EfficientNet([kind(2, 3, 2, 16, 16, 2) for kind in kinds], 0, last_channel=16)


def small_regnet():
    return vision.RegNet(vision.regnet.BlockParams([2], [16], [8], [1.0], [2]))


def from_timm(name, **options):
    return partial(timm.create_model, name, **options)


THIN = {"channel_multiplier": 0.25, "depth_multiplier": 0.5}
TOKENS = {"img_size": SIZE, "depth": 1, "embed_dim": 24, "num_heads": 2}
NETWORKS = {
    "ConvNeXt": from_timm("test_convnext"),
    "RegNet": from_timm("regnetx_002"),
    "EfficientNet": from_timm("tinynet_e"),
    "EfficientNetV2": partial(
        timm.models.efficientnet._gen_efficientnetv2_s, "efficientnetv2_s", **THIN
    ),
    "MobileNetV4": from_timm("mobilenetv4_conv_small_035"),
    "ViT": from_timm("test_vit", **TOKENS),
    "ViT, norm last": from_timm("vit_base_patch16_rpn_224", init_values=1, **TOKENS),
    "ViT, parallel": from_timm("vit_small_patch16_18x2_224", **TOKENS),
    "EVA": from_timm("eva02_tiny_patch14_224", **TOKENS | {"patch_size": 16}),
    "torchvision ConvNeXt": lambda: vision.ConvNeXt([vision.convnext.CNBlockConfig(16, None, 2)]),
    "torchvision RegNet": small_regnet,
    "torchvision EfficientNet": small_efficientnet,
    "torchvision ViT": lambda: vision.VisionTransformer(SIZE, 16, 2, 2, 16, 16),
}
each_network = pytest.mark.parametrize("name", NETWORKS)


@torch.no_grad()
def lively(model, x):
    """With no branch scaled away, and statistics that keep the output sensitive to the input."""
    for name, parameter in randomised(model).named_parameters():
        if name.endswith(("gamma", "layer_scale", "gate")):
            parameter.uniform_(0.5, 1)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(x)
    return model.eval()


@made_once
def stock(name):
    return lively(NETWORKS[name](), torch.randn(16, 3, SIZE, SIZE))


@made_once
def small(backbone, **options):
    return lively(tsm.TSM(3, backbone, 4, size=SIZE, **options), torch.randn(4, 4, 3, SIZE, SIZE))


def reached(model):
    """Which frames of two clips of three answer to a change of the second frame."""
    x = torch.randn(6, 3, SIZE, SIZE)
    changed = x.index_fill(0, torch.tensor(1), 1)
    return ((model(x) - model(changed)).abs().amax(1) > 1e-5).tolist()


@each_network
def test_the_shift_carries_information_to_the_frames_of_its_clip(name):
    plain = stock(name)
    assert reached(plain) == [False, True, False, False, False, False]
    both_ways, causal = (
        tsm.add_shift(copy.deepcopy(plain), 3, direction=way) for way in ("past_first", "causal")
    )
    assert reached(both_ways) == [True, True, True, False, False, False]
    assert reached(causal) == [False, True, True, False, False, False]
    assert list(causal.state_dict()) == list(plain.state_dict())


@each_network
def test_a_ratio_of_zero_and_a_closed_gate_give_the_stock_output(name):
    plain, x = stock(name), torch.randn(4, 3, SIZE, SIZE)
    # At the second ratio the shifts are in place, with groups of no channels.
    for options in {"shift_ratio": 0}, {"shift_ratio": 1e-9}, {"gate": True}:
        assert torch.equal(tsm.add_shift(copy.deepcopy(plain), 2, **options)(x), plain(x))


def inputs_of(model, names):
    seen = {}
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: seen.update({name: args[0].detach().clone()})
        )
    model(torch.randn(4, 3, SIZE, SIZE))
    return seen


@each_network
def test_skip_connections_see_the_frame_unshifted(name):
    """A block whose shifted layer ignores its input must be the stock block."""
    plain = stock(name)
    layers = choose_layers(plain, None, "blocks")
    for layer in layers.values():
        nn.init.zeros_(layer.weight)
    model = tsm.add_shift(copy.deepcopy(plain), 2)
    for block, x in inputs_of(copy.deepcopy(plain), layers).items():
        assert torch.equal(model.get_submodule(block)(x), plain.get_submodule(block)(x)), block


class Each(nn.ModuleList):
    def forward(self, inputs):
        return [block(x) for block, x in zip(self, inputs, strict=True)]


def test_onnx_agrees_on_a_block_of_each_family():
    """In one graph, since whole networks take ten seconds each."""
    blocks, inputs = Each(), []
    for name in [*BACKBONES, "EfficientNetV2"]:
        block = next(iter(choose_layers(model := stock(name), None, "blocks")))
        inputs += inputs_of(copy.deepcopy(model), [block]).values()
        blocks.append(tsm.add_shift(model, 2).get_submodule(block))
    with quiet():
        program = torch.onnx.export(blocks.eval(), (inputs,), optimize=False, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    torch.testing.assert_close([*map(torch.from_numpy, session.run(None, feed))], blocks(inputs))


@pytest.mark.exhaustive
@each_family
@pytest.mark.parametrize("streaming", [False, True], ids=["clip", "step"])
def test_exports(backbone, streaming, tmp_path):
    model = small(backbone, shift="causal", shift_gate=backbone == "test_vit")
    path = tsm.save(model, tmp_path / "m.safetensors", [*"abc"], SIZE)
    assert tsm.export(path, tmp_path / "m.onnx", streaming=streaming) < 1e-3


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), per_class=2, classes=["blue", "red"])


@each_family
def test_trains_saves_loads_and_streams(backbone, data, device, tmp_path, monkeypatch):
    monkeypatch.setattr("tsm.training.trainer.conclude", lambda *_: None)  # draws for seconds
    network = {"model__backbone": backbone, "model__shift": "causal", "device": device}
    config = toy_config(**network, data__size=SIZE, train__epochs=1, train__layer_decay=0.9)
    run = tsm.train(data, tmp_path, config=config | {"train.lr": 1e-3})
    recognizer = tsm.load(run, device, precision="fp32")
    stream, frames = recognizer.stream(), noise(2)
    answers = [stream.push(frame) for frame in frames]
    assert stream.mode == "causal" and recognizer.model.architecture.get("size", SIZE) == SIZE
    assert dict(answers[-1]) == pytest.approx(dict(recognizer.predict(frames)), abs=1e-3)
    assert recognizer.model(prepared(frames, recognizer._steps)[None].to(device)).isfinite().all()


def steps_of(engine, clips):
    memory, logits = [], []
    for frames in clips.unbind(1):
        step, memory = engine.step(frames, memory, 4)
        logits.append(step)
    return torch.stack(logits).mean(0)


@on_kernels
@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        *((backbone, {}) for backbone in BACKBONES.values()),
        ("test_vit", {"shift_gate": True}),
        ("test_resnet", {"shift_gate": True}),
        ("test_mambaout", {"shift_blocks": ["stages.*.blocks.*.norm"]}),
    ],
    ids=str,
)
def test_the_engine_gives_the_plain_logits_by_clips_and_by_steps(backend, backbone, options):
    model, clips = small(backbone, shift="causal", **options), torch.randn(2, 4, 3, SIZE, SIZE)
    expected = model(clips).detach()
    engine, clips = Engine(model.to(backend.device), "fp32"), clips.to(backend.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for logits in engine(clips), engine(clips), steps_of(engine, clips):  # then as graphs
            torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)
    backend.assert_ran("temporal_shift", *["exchange_channels"] * (backbone != "test_mambaout"))


@on_kernels
def test_the_engine_folds_no_norm_into_a_part_of_its_input(backend):
    model, clips = small("mixnet_s", shift="none"), torch.randn(1, 4, 3, SIZE, SIZE)
    expected = model(clips).detach()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = Engine(model.to(backend.device), "fp32")(clips.to(backend.device))
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)


@on_gpu
@each_family
def test_trains_under_autocast_on_the_kernel(backend, backbone):
    model = small(backbone, shift_gate=True).cuda().train()
    with torch.autocast("cuda", torch.bfloat16):
        model(torch.randn(2, 4, 3, SIZE, SIZE, device="cuda")).float().square().sum().backward()
    gates = [each.grad for name, each in model.named_parameters() if name.endswith("shift.gate")]
    assert gates and all(grad.isfinite().all() and grad.any() for grad in gates)
    backend.assert_ran("temporal_shift")


@each_family
def test_a_new_model_sees_order(backbone):
    model, clips = tsm.TSM(3, backbone, 4, size=SIZE), torch.randn(2, 4, 3, SIZE, SIZE)
    assert (model(clips) - model(clips.flip(1))).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("backbone", "options", "side"),
    [
        ("test_convnext", {}, 2),
        ("test_vit", {}, 4),
        ("test_vit3", {}, 4),
        ("test_mambaout", {"shift": "none"}, 2),
    ],
    ids=["images", "class token", "pooled tokens", "channels last"],
)
def test_heat_maps_and_features(backbone, options, side):
    model, clip = small(backbone, **options), torch.randn(1, 4, 3, 2 * SIZE, 2 * SIZE)
    before = list(model.named_modules())
    maps = class_activations(model, clip, {0, 1, 2}).values()
    assert {heat.shape for heat in maps} == {(4, side, side)}
    assert max(heat.max() for heat in maps) == 1 and list(model.named_modules()) == before
    assert Engine(model).features(clip).shape == (1, 4, model.classifier.in_features)


def test_a_transformer_survives_copying_and_compiling(device):
    model = lively(tsm.add_shift(stock("ViT"), 2, gate=True), x := torch.randn(4, 3, SIZE, SIZE))
    model, x = model.to(device), x.to(device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled:
        assert torch.equal(twin(x), model(x))


def test_an_open_gate_is_the_shift_and_adds_only_its_own_weights():
    plain, x = stock("ViT"), torch.randn(4, 3, SIZE, SIZE)
    gated = tsm.add_shift(copy.deepcopy(plain), 2, gate=True)
    assert gated.state_dict().keys() ^ plain.state_dict().keys() == {"blocks.0.norm1.shift.gate"}
    nn.init.ones_(gated.blocks[0].norm1.shift.gate)
    torch.testing.assert_close(gated(x), tsm.add_shift(plain, 2)(x))


def test_the_candidates_of_an_unknown_model_shift_it():
    options = {"img_size": SIZE, "embed_dim": 16, "depths": (2, 2), "num_heads": (1, 1)}
    model = timm.create_model("swin_tiny_patch4_window7_224", window_size=4, **options).eval()
    with pytest.raises(tsm.TSMError, match=r"in blocks\. Candidates: ") as error:
        tsm.add_shift(model, 3)
    first = str(error.value).partition("Candidates: ")[2].split(", ")[0]
    assert first == "layers.*.blocks.*.norm1"
    assert reached(tsm.add_shift(model, 3, blocks=[first])) == [True] * 3 + [False] * 3


def test_only_layers_may_be_named_in_an_unknown_model():
    with pytest.raises(tsm.TSMError, match=r"'stages\.0', which is no convolution.*Candidates"):
        tsm.TSM(3, "test_nfnet", shift_blocks=["stages.0"])


@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        *[("resnet26t", 224), ("efficientnet_b3", 224), ("vit_small_patch14_dinov2", 224)],
        *[("convnext_tiny.fb_in22k_ft_in1k_384", 384), ("tf_efficientnetv2_s", 300)],
        ("test_vit", 160),
    ],
)
def test_the_size_is_the_backbones_unless_it_is_given(backbone, size):
    assert resolve_config({"model.backbone": backbone}).data.size == size
    assert resolve_config({"model.backbone": backbone, "data.size": 64}).data.size == 64


def test_position_embeddings_follow_the_size_through_every_file(tmp_path):
    source = timm.create_model("test_vit")
    save_file(source.state_dict(), weights := tmp_path / "vit.safetensors")
    model = tsm.TSM(3, "test_vit", 2, weights, size=40)  # two patches and a half
    assert model.mean == source.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    source.set_input_size(48)
    assert torch.equal(model.backbone.pos_embed, source.pos_embed)

    path = tsm.save(model, tmp_path / "m.safetensors", [*"abc"], model.size)
    assert torch.equal(tsm.load(path, "cpu").model.backbone.pos_embed, source.pos_embed)
    assert resolve_config({"model.start_from": path}).data.size == 40
    assert resolve_config(None, model).data.size == 40
    source.set_input_size(64)
    assert torch.equal(tsm.transfer(path, [*"ab"], size=64).backbone.pos_embed, source.pos_embed)


def test_a_model_of_one_size_names_it():
    model = tsm.TSM(3, "swin_tiny_patch4_window7_224", 1, size=64, shift="none")
    assert model(torch.zeros(1, 1, 3, 64, 64)).shape == (1, 3)
    with pytest.raises(tsm.TSMError, match=r"size=64.*32x32"):
        model(torch.zeros(1, 1, 3, 32, 32))


def test_earlier_kinds_of_network_are_described_as_before():
    assert not {"size", "shift_gate"} & tsm.TSM(3, "test_resnet", size=64).architecture.keys()
