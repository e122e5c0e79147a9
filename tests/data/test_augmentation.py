import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tsm.data.augmentation import View, centre_view, fixed_views, multi_scale_view, random_view
from tsm.data.batch import Clip
from tsm.data.rand_augment import rand_augment

sides = st.integers(1, 5000)


@given(sides, sides, st.floats(0.001, 1), st.integers(0, 99))
def test_views_lie_within_the_frame(height, width, low, seed):
    rng = np.random.default_rng(seed)
    views = [
        random_view(height, width, (low, 1), True, rng),
        multi_scale_view(height, width, True, rng),
    ]
    views += [view for crops in (1, 3, 10) for view in fixed_views(height, width, low, crops)]
    for view in views:
        assert 0 <= view.top < view.top + view.height <= height
        assert 0 <= view.left < view.left + view.width <= width


def test_training_views_average_to_the_evaluation_view():
    rng = np.random.default_rng(0)
    views = [random_view(240, 320, (0.75, 1), False, rng) for _ in range(2000)]
    assert centre_view(240, 320, 0.875) == View(15, 55, 210, 210, False)
    assert np.mean(views, axis=0) == pytest.approx([15, 55, 210, 210, 0], abs=2)
    assert not any(view.mirror for view in views)


def test_half_of_the_views_are_mirrored_on_request():
    rng = np.random.default_rng(0)
    assert 450 < sum(random_view(9, 9, (1, 1), True, rng).mirror for _ in range(1000)) < 550


def test_the_papers_crops():
    assert [view[:2] for view in fixed_views(256, 340, 1, 3)] == [(0, 0), (0, 84), (0, 42)]
    assert [view[:2] for view in fixed_views(340, 256, 1, 3)] == [(0, 0), (84, 0), (42, 0)]
    places = [(0, 0), (0, 116), (32, 0), (32, 116), (16, 58)]
    tens = [View(*place, 224, 224, mirror) for place in places for mirror in (False, True)]
    assert fixed_views(256, 340, 0.875, 10) == tens
    rng = np.random.default_rng(0)
    shapes = {multi_scale_view(256, 340, False, rng)[2:4] for _ in range(200)}
    assert len(shapes) == 10 and {height for height, _ in shapes} == {256, 224, 192, 168}


def test_rand_augment_is_drawn_once_a_clip_from_its_own_generator():
    frames = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8).expand(3, -1, -1, -1)
    clip, state = Clip(frames, View(0, 0, 16, 16), 16), torch.get_rng_state()
    a, again, b = (rand_augment(clip, 9, np.random.default_rng(seed)).frames for seed in (0, 0, 1))
    assert torch.equal(a[0], a[2]) and torch.equal(a, again) and not torch.equal(a, b)
    assert torch.equal(torch.get_rng_state(), state)
