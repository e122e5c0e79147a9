import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as reference

from tsm import TSMError
from tsm.data import BatchTransform, collate
from tsm.data.augmentation import Jitter, View
from tsm.data.batch import Clip
from tsm.ops import _transform_clips

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
GREY_LEVELS = {"mean": [0] * 3, "std": [1 / 255] * 3}


def noise(height, width):
    return torch.randint(256, (3, height, width, 3), dtype=torch.uint8)


@pytest.fixture
def clips():
    return [
        Clip(noise(40, 61), View(3, 7, 33, 36), 16, label=2),
        Clip(noise(9, 5), View(1, 0, 5, 5, mirror=True), 16, label=0),
        Clip(noise(1, 1), View(0, 0, 1, 1), 16, label=1),
    ]


def test_mixed_sizes_match_torchvision(clips, backend):
    device = backend.device
    actual, labels = BatchTransform(device, mean=MEAN, std=STD)(collate(clips))
    backend.assert_ran("transform_clips")
    assert labels.tolist() == [2, 0, 1]
    assert actual.device.type == labels.device.type == device
    for clip, result in zip(clips, actual.cpu(), strict=True):
        frames = clip.frames.permute(0, 3, 1, 2) / 255
        frames = reference.resized_crop(frames, *clip.view[:4], [16, 16], antialias=True)
        expected = reference.normalize(frames.flip(-1) if clip.view.mirror else frames, MEAN, STD)
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


@st.composite
def any_clip(draw, size):
    height, width = draw(st.integers(1, 90)), draw(st.integers(1, 90))
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    box = draw(st.integers(1, height - top)), draw(st.integers(1, width - left))
    jitter = Jitter(*(draw(st.floats(0, 2)) for _ in range(3)))
    return Clip(noise(height, width), View(top, left, *box, draw(st.booleans())), size, 0, jitter)


@given(st.integers(2, 20).flatmap(lambda size: st.lists(any_clip(size), min_size=1, max_size=3)))
def test_the_kernel_agrees_with_the_reference(backend, clips):
    batch = collate(clips)
    actual, _ = BatchTransform(backend.device, **GREY_LEVELS)(batch)
    statistics = torch.tensor([[0.0] * 3, [1.0] * 3])
    expected = _transform_clips.reference(batch.buffer, batch.boxes, 3, batch.size, statistics)
    torch.testing.assert_close(actual.cpu(), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("jitter", "expected"),
    [
        (Jitter(brightness=1.5), [255, 150, 75]),
        (Jitter(contrast=0.5), [163.75, 113.75, 88.75]),
        (Jitter(saturation=0), [124.2] * 3),
    ],
)
def test_jitter(jitter, expected, backend):
    frames = torch.tensor([200, 100, 50], dtype=torch.uint8).expand(1, 4, 4, 3)
    batch = collate([Clip(frames, View(0, 0, 4, 4), 2, jitter=jitter)])
    actual, _ = BatchTransform(backend.device, **GREY_LEVELS)(batch)
    assert actual[0, 0, :, 0, 0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("view", [View(-1, 0, 2, 2), View(0, 3, 2, 2), View(0, 0, 0, 2)])
def test_a_view_outside_the_frames_never_reaches_the_kernel(view):
    with pytest.raises(TSMError, match="within the frames"):
        Clip(noise(4, 4), view, 2)


def test_only_the_view_travels(clips):
    transform, compact = BatchTransform("cpu"), [clip.compact() for clip in clips[1:]]
    assert compact[0].frames.shape == (3, 5, 5, 3)
    assert torch.equal(transform(collate(compact))[0], transform(collate(clips[1:]))[0])


def test_large_frames_travel_small_and_look_the_same():
    clip = Clip(noise(270, 480), View(10, 100, 240, 250, mirror=True), 32)
    assert clip.compact().frames.shape == (3, 32, 32, 3)
    in_grey_levels = BatchTransform("cpu", **GREY_LEVELS)
    (whole, compact), _ = in_grey_levels(collate([clip, clip.compact()]))
    assert (whole - compact).abs().max() <= 1


def test_clips_of_two_output_sizes_do_not_mix(clips):
    with pytest.raises(TSMError, match="must agree"):
        BatchTransform("cpu")(collate([*clips, Clip(noise(4, 4), View(0, 0, 4, 4), 8)]))


@pytest.mark.gpu
def test_a_pinned_batch_never_waits_for_the_gpu(clips):
    transform, batch = BatchTransform("cuda"), collate(clips).pin_memory()
    assert batch.buffer.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result, _ = transform(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.gpu
def test_batches_that_arrive_while_the_gpu_is_busy_stay_apart():
    transform = BatchTransform("cuda")
    batches = [collate([Clip(noise(300, 400), View(5, 9, 280, 290), 224, n)]) for n in range(8)]
    transform(batches[0])
    pinned = [batch.pin_memory() for batch in batches]
    torch.cuda._sleep(200_000_000)
    results = [transform(batch) for batch in pinned]
    for n, (clips, labels) in enumerate(results):
        expected, _ = BatchTransform("cpu")(batches[n])
        torch.testing.assert_close(clips.cpu(), expected, atol=1e-3, rtol=0)
        assert labels.tolist() == [n]
