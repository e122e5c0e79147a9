import json

import pytest
import torch

import tsm
from tests.models.weights import randomised

ALL_OPS = {"heads": ["context", "adaptive", "attention"], "stem": "im2col"}


@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        ("resnet18", {}),
        ("resnet10t", {"shift": "causal", "shift_ratio": 0.25, "shift_blocks": ["layer3.0"]}),
        ("resnet18d", {"shift_blocks": "alternate", "leaky_relu": True, "temporal_pool": True}),
        ("resnet10t", {"non_local": True, "non_local_affinity": "dot_product"}),
        ("mobilenetv2_050", {"shift": "none"}),
        ("mobilenetv3_small_050", ALL_OPS),
    ],
)
def test_the_architecture_rebuilds_the_network(backbone, options):
    model = randomised(tsm.TSM(5, backbone, 3, **options)).eval()
    twin = tsm.TSM(**json.loads(json.dumps(model.architecture))).eval()
    twin.load_state_dict(model.state_dict())
    clips = torch.randn(2, 3, 3, 32, 32)
    assert model(clips).shape == (2, 5)
    assert torch.equal(twin(clips), model(clips))


@pytest.mark.parametrize(("shift", "sees_order"), [("past_first", True), ("none", False)])
def test_only_the_shift_lets_a_fresh_model_see_order(shift, sees_order):
    model, clips = tsm.TSM(5, "resnet10t", 4, shift=shift).eval(), torch.randn(1, 4, 3, 32, 32)
    assert torch.allclose(model(clips), model(clips.flip(1)), atol=1e-6) != sees_order


def test_clips_do_not_mix():
    model = randomised(tsm.TSM(5, "resnet10t", 4, **ALL_OPS)).double().eval()
    clips = torch.randn(2, 4, 3, 32, 32, dtype=torch.float64)
    torch.testing.assert_close(model(clips), torch.cat([model(clip[None]) for clip in clips]))


def test_all_five_ops_train_as_their_references_do(backend):
    model = randomised(tsm.TSM(5, "resnet10t", 4, **ALL_OPS)).double()
    clips = torch.randn(2, 4, 3, 32, 32, dtype=torch.float64)

    def loss(parameters):
        return torch.func.functional_call(model, parameters, clips).square().sum()

    expected = torch.func.grad(loss)(dict(model.eval().named_parameters()))  # on the references
    model.to(backend.device)(clips.to(backend.device)).square().sum().backward()
    torch.testing.assert_close({n: p.grad.cpu() for n, p in model.named_parameters()}, expected)
    backend.assert_ran(
        "temporal_shift", "conv_shift", "context_projection", "im2col_tiled", "fill_diagonal"
    )


@pytest.mark.parametrize("shape", [(1, 8, 3, 32, 32), (2, 2, 3, 32, 32), (1, 3, 4, 32, 32)])
def test_a_clip_of_another_length_is_refused_even_if_it_divides(shape):
    with pytest.raises(tsm.TSMError, match="num_segments=4"):
        tsm.TSM(5, "resnet10t", 4)(torch.zeros(shape))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 0}, "num_classes"),
        ({"shift": "up"}, "causal, none, got 'up'"),
        ({"dropout": 1}, "dropout"),
        ({"stem": "fast"}, "stem"),
        ({"in_channels": 0}, "in_channels"),
        ({"shift_blocks": "layer1"}, "shift_blocks must be 'alternate', or a list"),
        ({"shift_blocks": ["layer"]}, "shift_blocks.*layer1.0"),
        ({"non_local": ["layer2.1"]}, "non_local.*layer2.1"),
        ({"non_local": True, "non_local_affinity": "cosine"}, "dot_product, not 'cosine'"),
        ({"backbone": "mobilenetv2_050", "non_local": True}, "non_local needs a ResNet"),
        ({"backbone": "mobilenetv2_050", "temporal_pool": True}, "temporal_pool needs a ResNet"),
        ({"backbone": "mobilenetv2_050", "leaky_relu": True}, "leaky_relu needs a ResNet"),
        ({"heads": ["lstm"]}, "heads.*lstm"),
        ({"heads": "context"}, "must be a list"),
        ({"heads": ["context", "context"]}, "at most once"),
        ({"heads": ["attention"], "num_segments": 1}, "2 or more"),
        ({"backbone": "test_nfnet"}, r"no residual blocks.*shift_blocks.*stages\.\*\.\*"),
        ({"size": 0}, "size must be at least 1"),
        ({"shift_gate": "false"}, "shift_gate"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(tsm.TSMError, match=message):
        tsm.TSM(**{"num_classes": 2, "backbone": "resnet10t", **options})
