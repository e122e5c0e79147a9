import copy
import pickle

import pytest
import timm
import torch
import torchvision
from torch import nn

import tsm
from tests.models.weights import randomised
from tsm.models.shift import choose_layers
from tsm.ops import temporal_shift

SHIFTED_BLOCKS = {
    ("torchvision", "resnet18"): 8,
    ("torchvision", "resnext50_32x4d"): 16,
    ("torchvision", "mobilenet_v2"): 10,
    ("torchvision", "mobilenet_v3_large"): 10,
    ("timm", "resnet18"): 8,
    ("timm", "resnext50_32x4d"): 16,
    ("timm", "mobilenetv2_100"): 10,
    ("timm", "mobilenetv3_large_100"): 10,
}


def create(library, name):
    build = timm.create_model if library == "timm" else torchvision.models.get_model
    return randomised(build(name)).eval()


@pytest.mark.parametrize(("library", "name"), SHIFTED_BLOCKS)
def test_shifts_each_branch_and_no_skip(library, name):
    plain = create(library, name)
    model = copy.deepcopy(plain)
    assert tsm.add_shift(model, 2, 0.25, "causal") is model
    assert list(model.state_dict()) == list(plain.state_dict())
    convs = choose_layers(plain, None, "blocks")
    assert len(convs) == SHIFTED_BLOCKS[library, name]

    for block_name, conv in convs.items():
        x = torch.randn(4, conv.in_channels, 4, 4)
        block = plain.get_submodule(block_name)
        assert conv is next(m for m in block.modules() if isinstance(m, nn.Conv2d))
        unshifted = block(x)
        conv.register_forward_pre_hook(lambda _, args: temporal_shift(*args, 2, 0.25, "causal"))
        shifted = model.get_submodule(block_name)(x)
        assert torch.equal(shifted, block(x)) and not torch.equal(shifted, unshifted)


def test_survives_copying_and_compiling(device):
    model = tsm.add_shift(create("torchvision", "resnet18"), 2).to(device)
    x = torch.randn(4, 3, 32, 32, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        assert torch.equal(twin(x), model(x))


def shifted_names(model):
    return [name for name, m in model.named_modules() if isinstance(m, tsm.TemporalShift)]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (["layer2.0"], "2.0"),
        (["layer4", "layer3.1", "layer4.0"], "3.1 4.0 4.1 4.2"),
        ("alternate", "1.0 1.2 2.0 2.2 3.0 3.2 3.4 4.0 4.2"),
    ],
)
def test_shifts_only_the_blocks_named(blocks, expected):
    model = tsm.add_shift(timm.create_model("resnet34"), 2, blocks=blocks)
    assert shifted_names(model) == [f"layer{block}.conv1.shift" for block in expected.split()]


def test_refuses_a_second_call():
    model = tsm.add_shift(timm.create_model("resnet10t"), 2)
    with pytest.raises(tsm.TSMError, match="only once"):
        tsm.add_shift(model, 2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("test_nfnet", {}, "no residual blocks"),
        ("mixnet_s", {}, "starts with a MixedConv2d"),
        ("resnet10t", {"blocks": ["layer9.0"]}, "layer9.0"),
        ("resnet10t", {"shift_ratio": 0.7}, "shift_ratio"),
    ],
)
def test_refuses_and_changes_nothing(name, options, message):
    model = timm.create_model(name)
    with pytest.raises(tsm.TSMError, match=message):
        tsm.add_shift(model, 2, **options)
    assert shifted_names(model) == []


def test_a_convolution_of_another_type_keeps_its_own_forward():
    model = timm.create_model("resnet10t")
    conv = model.layer4[0].conv1 = tsm.Im2ColConv2d(256, 512, 3)
    x = torch.randn(2, 256, 3, 3)
    expected = conv(temporal_shift(x, 2))
    tsm.add_shift(model, 2)
    assert isinstance(conv, tsm.Im2ColConv2d) and torch.equal(conv(x), expected)
