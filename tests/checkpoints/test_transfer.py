from dataclasses import replace

import pytest
import torch

import tsm
from tests.inference.model_files import write_model
from tsm.checkpoints.model_file import load_model, save_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("transfer") / "model.safetensors"
    model, info = load_model(write_model(path, shift="none", heads=["context"]))
    save_model(path, model, replace(info, preprocessing=replace(info.preprocessing, mean=[0] * 3)))
    return path


def test_new_classes_get_a_new_classifier_even_if_they_are_as_many(path, capsys):
    source, model = load_model(path)[0], tsm.transfer(path, ["a", "b", "wave"])
    assert "replacing its classifier of 3 classes" in capsys.readouterr().err
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, source.state_dict()[name]) != name.startswith("classifier")
    assert model.mean == (0, 0, 0)


def test_known_classes_keep_their_logits_through_added_layers(path, capsys):
    model = tsm.transfer(path, ["c", "a"], heads=["context", "attention"], non_local=["layer2"])
    assert "keeping its classifier" in capsys.readouterr().err
    clips = torch.randn(1, 4, 3, 32, 32)
    torch.testing.assert_close(model.eval()(clips), load_model(path)[0].eval()(clips)[:, [2, 0]])


@pytest.mark.parametrize(("classes", "outcome"), [("01", "replacing"), ("012", "keeping")])
def test_numbered_classes_are_known_only_as_a_whole(path, tmp_path, capsys, classes, outcome):
    model, info = load_model(path)
    save_model(tmp_path / "numbered", model, replace(info, classes=["0", "1", "2"]))
    tsm.transfer(tmp_path / "numbered", list(classes))
    assert f"{outcome} its classifier" in capsys.readouterr().err


def test_frames_shift_and_input_can_change(path):
    model = tsm.transfer(path, ["x", "y"], num_segments=2, shift="causal", in_channels=10)
    assert model(torch.randn(1, 2, 10, 32, 32)).shape == (1, 2)
    assert len(model.architecture["shift_blocks"]) == 4
    rgb_stem = load_model(path)[0].backbone.conv1[0].weight
    torch.testing.assert_close(model.backbone.conv1[0].weight[:, 7], rgb_stem.mean(dim=1))


def test_a_frozen_backbone_keeps_its_weights_and_statistics(path):
    model = tsm.transfer(path, ["x", "y"]).freeze_backbone().train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model(torch.randn(2, 4, 3, 32, 32)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[name]) == name.startswith("backbone")


@pytest.mark.parametrize(
    ("classes", "changes", "message"),
    [
        ("xy", {}, "distinct names"),
        (["x", "x"], {}, "distinct names"),
        (["x", "y"], {"backbone": "resnet18"}, "not 'backbone'"),
        (["x", "y"], {"heads": []}, "no place for heads.context"),
    ],
)
def test_refuses(path, classes, changes, message):
    with pytest.raises(tsm.TSMError, match=message):
        tsm.transfer(path, classes, **changes)
