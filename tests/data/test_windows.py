from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsm
from tests.recordings import write_recordings
from tsm.config import DataConfig
from tsm.data import BatchTransform, VideoDataset, collate
from tsm.data.catalog.listing import Example
from tsm.data.plans import cut_views
from tsm.data.preprocessing import Preprocessing
from tsm.data.recordings import Recording, _divide
from tsm.data.windows import Draws, Labeller, has_background, tiles

CLASSES = ["fall", "walk", "no action"]
SINGLE, MULTI = DataConfig(window=3), DataConfig(window=3, multi_label=True)


def recording(*events, seconds=100):
    return Recording("v", Path("v"), 0, seconds, [Example("v", *event) for event in events])


@pytest.mark.parametrize(
    ("start", "label", "labels"),
    [
        (0, 2, [0, 0]),
        (8, 2, [0, 0]),  # a third is walking
        (8.5, None, [0, np.nan]),
        (9, 1, [0, 1]),
        (19, 0, [1, 1]),  # a short fall within the walk
        (49, 0, [1, 0]),  # the fall fills a sixth of it, but lies inside
        (50.25, None, [np.nan, 0]),
    ],
)
def test_a_window_takes_the_class_that_covers_it_or_lies_within(start, label, labels):
    events = recording(("walk", 10, 30), ("fall", 20, 20.5), ("fall", 50, 50.5))
    assert Labeller(events, CLASSES, SINGLE).label(start) == label
    np.testing.assert_equal(Labeller(events, CLASSES[:2], MULTI).label(start), labels)


def test_an_hour_of_nothing_does_not_drown_ten_falls():
    falls = [("fall", 100 * n + 50, 100 * n + 52) for n in range(10)]
    recordings = [recording(*falls, ("walk", 2000, 2600), seconds=3600)]
    counts = Counter(Draws(recordings, CLASSES, SINGLE).labels)
    assert counts[0] == counts[1] == counts[2] / 2
    scored = Counter(label for *_, label in tiles(recordings, CLASSES, SINGLE))
    assert scored[0] >= 10 and scored[2] <= 2 * (scored[0] + scored[1])


@given(
    st.lists(
        st.tuples(st.sampled_from(CLASSES[:2]), st.floats(0.1, 9), st.floats(3, 9)),
        min_size=1,
        max_size=5,
    )
)
def test_a_drawn_window_is_inside_the_recording_and_surely_of_its_class(parts):
    events, time = [], 0
    for label, length, pause in parts:
        events.append((label, time, time + length))
        time += length + pause
    whole, rng = recording(*events, seconds=time), np.random.default_rng(0)
    draws = Draws([whole], CLASSES, SINGLE)
    for index, wanted in enumerate(draws.labels):
        _, start, end, label = draws.draw(index, rng)
        assert -1e-9 <= start < end <= min(time + 1e-9, start + 3.75)
        assert (
            label
            == wanted
            == Labeller(whole, CLASSES, SINGLE).label((start + end - min(3, time)) / 2)
        )


def test_labels_that_cover_all_the_time_leave_no_background():
    assert not has_background([recording(("walk", 0, 50), ("fall", 50.2, 100))], SINGLE)
    assert has_background([recording(("walk", 0, 50), ("fall", 52, 100))], SINGLE)


def test_a_recording_in_two_splits_is_cut_with_a_gap():
    rows = [("train", Example("v", "a", 1, 4)), ("val", Example("v", "a", 20, 22))]
    assert _divide(rows, 30, gap=2) == {"train": (0, 10), "val": (12, 30)}
    with pytest.raises(tsm.TSMError, match="back and forth"):
        _divide([*rows, ("train", Example("v", "a", 25, 26))], 30, gap=2)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_dataset_draws_new_windows_each_epoch(multi_label, tmp_path):
    table = write_recordings(tmp_path, ["train"])
    options = {"window": "auto", "multi_label": multi_label, "size": 8, "num_segments": 2}
    dataset = VideoDataset(table, augment=True, **options)
    assert dataset.classes == ["blue", "red", "no action"][: 3 - multi_label]
    starts = [dataset._plan(0, epoch).start for epoch in (0, 0, 1)]
    assert starts[0] == starts[1] != starts[2]
    _, labels = BatchTransform("cpu")(collate([dataset[0], dataset[-1]]))
    assert labels.tolist() == ([[1, 0], [0, 0]] if multi_label else [0, 2])


@pytest.mark.parametrize(
    ("fit", "region", "shape", "box"),
    [
        ("crop", None, (10, 10), (0, 15, 10, 10)),
        ("stretch", None, (10, 40), (0, 0, 10, 40)),
        ("pad", None, (40, 40), (-15, 0, 40, 40)),
        ("crop", [0.5, 0, 1, 0.6], (6, 6), (0, 27, 6, 6)),
        ("stretch", [0.999, 0.999, 1, 1], (1, 1), (9, 39, 1, 1)),
    ],
)
def test_a_view_shows_the_region_as_it_is_fitted(fit, region, shape, box):
    frames = torch.randint(100, (1, 10, 40, 3), dtype=torch.uint8)
    steps = Preprocessing(
        num_segments=1, size=8, crop_scale=1, mean=[0] * 3, std=[1] * 3, fit=fit, region=region
    )
    (clip,), (top, left, height, width, _) = cut_views(frames, steps), steps.seen(10, 40)
    surrounded = torch.nn.functional.pad(frames, (0, 0, 50, 50, 50, 50), value=128)
    assert clip.frames.shape[1:3] == shape and (top, left, height, width) == box
    assert torch.equal(clip.frames, surrounded[:, 50 + top :, 50 + left :][:, :height, :width])


def test_a_small_region_lets_go_of_its_frames():
    steps = Preprocessing(
        num_segments=1, size=8, crop_scale=1, mean=[0] * 3, std=[1] * 3, region=[0, 0, 0.1, 0.1]
    )
    (clip,) = cut_views(torch.zeros(1, 100, 100, 3, dtype=torch.uint8), steps)
    assert clip.compact().frames.untyped_storage().nbytes() == 10 * 10 * 3
