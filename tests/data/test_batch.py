import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from tsm import TSMError
from tsm.data import BatchTransform, collate
from tsm.data.augmentation import View
from tsm.data.batch import Clip

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def noise(height, width):
    return torch.randint(256, (3, height, width, 3), dtype=torch.uint8)


@pytest.fixture
def clips():
    return [
        Clip(noise(40, 61), View(3, 7, 33, 36), 16, label=2),
        Clip(noise(9, 5), View(1, 0, 5, 5, mirror=True), 16, label=0),
        Clip(noise(1, 1), View(0, 0, 1, 1), 16, label=1),
    ]


def test_mixed_sizes_match_torchvision(clips, device):
    actual, labels = BatchTransform(device, mean=MEAN, std=STD)(collate(clips))
    assert labels.tolist() == [2, 0, 1]
    assert actual.device.type == labels.device.type == device
    for clip, result in zip(clips, actual.cpu(), strict=True):
        frames = clip.frames.permute(0, 3, 1, 2) / 255
        frames = reference.resized_crop(frames, *clip.view[:4], [16, 16], antialias=True)
        expected = reference.normalize(frames.flip(-1) if clip.view.mirror else frames, MEAN, STD)
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


def test_large_frames_travel_small_and_look_the_same():
    clip = Clip(noise(270, 480), View(10, 100, 240, 250, mirror=True), 32)
    assert clip.compact().frames.shape == (3, 32, 32, 3)
    in_grey_levels = BatchTransform("cpu", mean=[0] * 3, std=[1 / 255] * 3)
    (whole, compact), _ = in_grey_levels(collate([clip, clip.compact()]))
    assert (whole - compact).abs().max() <= 1


def test_clips_of_two_output_sizes_do_not_mix(clips):
    with pytest.raises(TSMError, match="must agree"):
        BatchTransform("cpu")(collate([*clips, Clip(noise(4, 4), View(0, 0, 4, 4), 8)]))


@pytest.mark.gpu
def test_a_pinned_batch_never_waits_for_the_gpu(clips):
    transform, batch = BatchTransform("cuda"), collate(clips).pin_memory()
    assert batch.pixels.is_pinned() and batch.labels.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result, _ = transform(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)
