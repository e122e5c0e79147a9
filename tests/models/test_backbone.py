import os
import socket
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

import tsm


@pytest.mark.parametrize(
    ("file", "save"), [("weights.safetensors", save_file), ("weights.pth", torch.save)]
)
def test_weights_come_from_a_local_file(tmp_path, file, save):
    weights = timm.create_model("resnet10t").half().state_dict()
    save(weights, tmp_path / file)
    loaded = tsm.TSM(3, "resnet10t", pretrained=tmp_path / file).backbone.state_dict()
    assert set(weights) - set(loaded) == {"fc.weight", "fc.bias"}
    assert all(torch.equal(value, weights[key].to(value.dtype)) for key, value in loaded.items())


@pytest.mark.parametrize(
    ("name", "stem"), [("resnet10t", "conv1.0.weight"), ("mobilenetv2_050", "conv_stem.weight")]
)
def test_each_flow_channel_starts_from_the_mean_rgb_filter(tmp_path, name, stem):
    weights = timm.create_model(name).state_dict()
    save_file(weights, tmp_path / "rgb.safetensors")
    model = tsm.TSM(3, name, 2, tmp_path / "rgb.safetensors", in_channels=10)
    for channel in model.backbone.state_dict()[stem].unbind(1):
        assert torch.equal(channel, weights[stem].mean(dim=1))
    assert model(torch.zeros(1, 2, 10, 32, 32)).shape == (1, 3)
    assert (model.mean, model.std) == ((0.5,) * 10, (0.226,) * 10)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("content", ["another model", "nothing", "code", "text"])
def test_a_wrong_file_is_named_and_never_run(tmp_path, content):
    file = tmp_path / "weights.pth"
    contents = {
        "another model": {"conv.weight": torch.ones(1)},
        "nothing": {},
        "code": Touch(tmp_path / "ran"),
    }
    torch.save(contents[content], file) if content in contents else file.write_text("text")
    with pytest.raises(tsm.TSMError, match=r"weights\.pth does not hold weights for resnet10t"):
        tsm.TSM(3, "resnet10t", pretrained=file)
    assert not (tmp_path / "ran").exists()


def test_a_missing_file_is_named():
    with pytest.raises(tsm.TSMError, match=r"absent\.pth is not a file"):
        tsm.TSM(3, "resnet10t", pretrained="absent.pth")


@pytest.mark.parametrize("name", ["resnet19", "resnet18.nope", "local-dir:resnet18", "", None])
def test_only_timms_own_names_are_backbones(name):
    with pytest.raises(tsm.TSMError, match="backbone must be a timm name"):
        tsm.TSM(3, name)


def test_a_cache_that_cannot_be_written_names_its_setting(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # not even root can make a folder in a file
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "home/hub"))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_: (tmp_path / "home/hub").mkdir()
    )
    with pytest.raises(tsm.TSMError, match="set HF_HOME"):
        tsm.TSM(2, "resnet18", pretrained=True)


def test_offline_names_the_local_file_option(tmp_path):
    with socket.socket() as closed_hub:
        closed_hub.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_hub.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        program = "import tsm; tsm.TSM(2, 'resnet18', pretrained=True)"
        done = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | hub, capture_output=True, text=True
        )
    assert "--model.pretrained FILE" in done.stderr.splitlines()[-1]
    assert "Retrying" not in done.stderr
