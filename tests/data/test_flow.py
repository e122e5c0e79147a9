import json

import pytest
import torch
from PIL import Image

import tsm
from tests.inference.model_files import noise, write_model, write_timed_video
from tests.toys import toy_config, write_colours
from tsm.cli import main
from tsm.data import BatchTransform, VideoDataset, collate
from tsm.data.flow import played_backwards


@pytest.fixture
def flow(tmp_path):
    """In field n, x is 10 n and y is 100 + n."""
    for video in "a/0", "a/1", "b/0", "b/1":
        (folder := tmp_path / "flow" / video).mkdir(parents=True)
        for n in range(1, 7):
            Image.new("L", (20, 16), 10 * n).save(folder / f"flow_x_{n:05}.png")
            Image.new("L", (20, 16), 100 + n).save(folder / f"flow_y_{n:05}.png")
    return tmp_path / "flow"


def levels(clip, device="cpu"):
    clips, _ = BatchTransform(device, mean=[0] * 4, std=[1 / 255] * 4)(collate([clip]))
    return clips[0].mean((2, 3)).round().tolist()


def test_consecutive_fields_are_stacked(flow, device):
    dataset = VideoDataset(flow, num_segments=2, in_channels=4, size=8)
    assert levels(dataset[0], device) == [[20, 102, 30, 103], [40, 104, 50, 105]]


def test_a_mirror_negates_x(flow):
    dataset = VideoDataset(flow, num_segments=1, in_channels=4, size=8, augment=True, mirror=True)
    clips = [dataset.set_epoch(epoch) or dataset[0] for epoch in range(10)]
    assert {clip.view.mirror for clip in clips} == {False, True}
    for clip in clips:
        ((x, y, _, _),) = levels(clip)
        assert (255 - x if clip.view.mirror else x) == 10 * (y - 100)


def test_backwards_the_fields_turn_round():
    clips = torch.arange(8.0).view(1, 2, 4, 1, 1)
    assert played_backwards(clips).flatten().tolist() == [-6, -7, -4, -5, -2, -3, 0, -1]


def test_flow_and_rgb_are_never_taken_for_each_other(flow, tmp_path):
    with pytest.raises(tsm.TSMError, match="takes RGB"):
        VideoDataset(flow)[0]
    with pytest.raises(tsm.TSMError, match="takes folders of flow_x_N"):
        VideoDataset(write_colours(tmp_path / "rgb", per_class=1), in_channels=10)[0]
    assert main(["prepare", str(flow), str(tmp_path / "prepared")]) == 1
    (flow / "a/0/flow_y_00003.png").unlink()
    with pytest.raises(tsm.TSMError, match="do not pair up"):
        VideoDataset(flow, in_channels=10)[0]


@pytest.mark.parametrize("in_channels", [3, 4])
def test_predict_names_a_video_of_the_other_kind_and_goes_on(in_channels, flow, tmp_path, capsys):
    model = write_model(tmp_path / "model.safetensors", in_channels=in_channels)
    rgb = write_timed_video(tmp_path / "video.mkv", noise(4), range(4))
    wrong, right = (flow / "a/0", rgb) if in_channels == 3 else (rgb, flow / "a/0")
    assert main(["predict", str(model), str(wrong), str(right), "--json"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["video"] == str(right)
    assert err.startswith(f"error: {wrong}: the model takes")


def test_a_flow_model_trains_and_is_scored(flow, tmp_path, capsys, device):
    settings = {"model__in_channels": 10, "train__epochs": 1, "train__optimizer": "sgd"}
    config = toy_config(train__lr=1e-4, data__size=32, device=device, **settings)
    run = tsm.train(flow, tmp_path / "run", config=config)
    flags = ["--eval.crops", "10", "--json", "--precision", "fp32"]
    assert main(["evaluate", str(run), str(flow), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["videos"] == 4
