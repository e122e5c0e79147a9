from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tsm
from tests.inference.model_files import noise, write_model, write_timed_video
from tests.models.networks import small_tsm
from tests.toys import ColourModel, colour_frames, write_colours
from tsm.checkpoints.model_file import ModelInfo, save_model
from tsm.data import BatchTransform, VideoDataset, collate, open_video
from tsm.data.preprocessing import Preprocessing

RUN = Path(__file__).parents[1] / "fixtures/run_v1"


@pytest.fixture
def recognizer(device):
    return tsm.load(RUN, device, model=ColourModel(), precision="fp32")


def test_predictions_are_ranked_probabilities(recognizer):
    names, probabilities = zip(*recognizer.predict(colour_frames("green")), strict=True)
    assert names[0] == "green" and sorted(names) == recognizer.classes
    assert list(probabilities) == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    assert len(recognizer.predict(colour_frames("green"), top_k=2)) == 2


def test_files_frames_and_datasets_take_one_path(recognizer, tmp_path, device):
    dataset = VideoDataset(write_colours(tmp_path, 4, ["red"]), num_segments=2, size=16)
    for index, path in enumerate(dataset.paths):
        clips, _ = BatchTransform(device)(collate([dataset[index]]))
        expected = [("red", recognizer.model(clips).cpu().softmax(1).max().item())]
        with open_video(path) as video:
            frames = video.read(range(len(video)))
        rgb_view_of_bgr = frames.flip(-1).numpy()[..., ::-1]
        for source in path, str(path), frames.to(device), rgb_view_of_bgr:
            assert recognizer.predict(source, top_k=1) == expected


def test_predictions_follow_the_model_as_it_is_trained(device, tmp_path):
    network, frames = small_tsm(), torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    steps = Preprocessing(num_segments=3, size=32, crop_scale=1, mean=[0.5] * 3, std=[0.2] * 3)
    classes = list("abcdefghijklmnop")
    info = ModelInfo(
        architecture=network.architecture, classes=classes, preprocessing=steps, clip_seconds=1
    )
    save_model(tmp_path / "model.safetensors", network, info)
    recognizer = tsm.load(tmp_path, device)
    first, *repeats = (recognizer.predict(frames) for _ in range(3))
    assert repeats == [first, first]
    recognizer.model.backbone.layer4[1].bn2.bias.data += 1
    assert recognizer.predict(frames) != first


@pytest.mark.parametrize("shift", ["causal", "past_first"])
def test_an_overflow_is_an_error_wherever_the_model_runs(shift, tmp_path, device):
    path = write_model(tmp_path / "model.safetensors", "resnet18", shift=shift)
    recognizer = tsm.load(path, device)
    recognizer.model.backbone.layer3[0].bn2.bias.data[:] = torch.inf
    assert_every_use_is_an_error(recognizer, tmp_path)


@pytest.mark.parametrize("shift", ["causal", "past_first"])
def test_one_channel_that_overflows_is_enough(shift, tmp_path):
    recognizer = tsm.load(write_model(tmp_path / "model.safetensors", shift=shift), "cpu")
    recognizer.model.backbone.layer4[0].bn2.bias.data[0] = torch.inf
    assert_every_use_is_an_error(recognizer, tmp_path)


def assert_every_use_is_an_error(recognizer, tmp_path):
    video = write_timed_video(tmp_path / "video.mkv", noise(2), [0, 0.1])
    for use in (
        lambda: recognizer.predict(video),
        lambda: recognizer.stream().push(noise(1)[0]),
        lambda: recognizer.timeline(video),
        lambda: recognizer.features(video, per="video"),
        lambda: recognizer.features(video, per="clip"),
        lambda: recognizer.features(video, per="frame"),
    ):
        with pytest.raises(tsm.TSMError, match="--precision fp32"):
            use()


def test_a_flow_model_labels_a_folder_of_flow_and_nothing_else(tmp_path):
    recognizer = tsm.load(write_model(tmp_path / "model.safetensors", in_channels=4), "cpu")
    (folder := tmp_path / "flow/a/video").mkdir(parents=True)
    for n, field in enumerate(noise(9, 32, 32)):
        Image.fromarray(field[..., 0]).save(folder / f"flow_x_{n}.png")
        Image.fromarray(field[..., 1]).save(folder / f"flow_y_{n}.png")
    model = recognizer.model
    dataset = VideoDataset(
        tmp_path / "flow", num_segments=4, in_channels=4, size=32, crop_scale=(0.875, 0.875)
    )
    clips, _ = BatchTransform("cpu", mean=model.mean, std=model.std)(collate([dataset[0]]))
    expected = dict(zip("abc", model(clips)[0].softmax(0).tolist(), strict=True))
    assert dict(recognizer.predict(folder)) == pytest.approx(expected, abs=1e-5)
    for use in (
        lambda: recognizer.predict(noise(4)),
        lambda: recognizer.timeline(folder),
        recognizer.stream,
    ):
        with pytest.raises(tsm.TSMError, match="4 channels of optical flow"):
            use()


def test_predicting_does_not_disturb_training(recognizer):
    expected = recognizer.predict(colour_frames("red"))
    model = recognizer.model.train()
    model.norm.eval()
    assert recognizer.predict(colour_frames("red")) == expected
    assert (model.training, model.dropout.training, model.norm.training) == (True, True, False)
    assert all(p.requires_grad and p.dtype == torch.float32 for p in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.zeros(4, 8, 8, 3)], "uint8 RGB frames.*float32"),
        ([np.zeros((4, 3, 8, 8), np.uint8)], r"\[4, 3, 8, 8\]"),
        ([np.zeros((0, 8, 8, 3), np.uint8)], r"\[0, 8, 8, 3\]"),
        ([[1, 2]], "not list"),
        (["absent.mp4"], "absent.mp4"),
        ([colour_frames("red"), 0], "top_k"),
    ],
)
def test_bad_arguments_are_named(recognizer, arguments, message):
    with pytest.raises(tsm.TSMError, match=message):
        recognizer.predict(*arguments)
