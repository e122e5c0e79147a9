import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsm.data.augmentation import View, centre_view, random_view

sides = st.integers(1, 5000)


@given(sides, sides, st.floats(0.001, 1), st.integers(0, 99))
def test_views_lie_within_the_frame(height, width, low, seed):
    rng = np.random.default_rng(seed)
    for view in random_view(height, width, (low, 1), True, rng), centre_view(height, width, low):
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
