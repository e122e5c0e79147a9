import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsm.data.sampling import fixed_clips, random_clip, sample_segments


@pytest.mark.parametrize(
    ("frames", "expected"),
    [(40, [5, 15, 25, 35]), (4, [0, 1, 2, 3]), (2, [0, 0, 1, 1]), (1, [0] * 4)],
)
def test_evaluation_takes_the_middles(frames, expected):
    assert sample_segments(frames, 4) == expected


@given(frames=st.integers(1, 10**7), segments=st.integers(1, 64), seed=st.integers(0, 99))
def test_each_frame_overlaps_its_segment(frames, segments, seed):
    indices = sample_segments(frames, segments, np.random.default_rng(seed))
    assert len(indices) == segments
    assert indices == sorted(indices)
    for i, index in enumerate(indices):
        assert i * frames < (index + 1) * segments and index * segments < (i + 1) * frames


@pytest.mark.parametrize("frames", [3, 8, 15, 37])
def test_training_reaches_every_frame(frames):
    rng = np.random.default_rng(0)
    assert {i for _ in range(200) for i in sample_segments(frames, 8, rng)} == set(range(frames))


@given(frames=st.integers(1, 10**7), segments=st.integers(1, 64))
def test_two_uniform_clips_are_the_middles_and_the_starts(frames, segments):
    starts = [i * frames // segments for i in range(segments)]
    assert fixed_clips(frames, segments, "uniform", 2) == sample_segments(frames, segments) + starts


def test_dense_clips_start_anywhere_and_a_single_one_in_the_middle():
    rng = np.random.default_rng(0)
    clips = {tuple(random_clip(66, 2, "dense", rng)) for _ in range(50)}
    assert clips == {(0, 32), (1, 33), (2, 34)}
    assert fixed_clips(164, 2, "dense", 1) == [50, 82]
