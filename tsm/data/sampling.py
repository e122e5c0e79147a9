"""Chooses the frames of a clip."""

import numpy as np


def sample_segments(
    num_frames: int, num_segments: int, rng: np.random.Generator | None = None
) -> list[int]:
    """One frame from each equal segment of a video: a random one with `rng`, else the middle one.

    Segments may end within a frame. So every frame can be drawn, and a video shorter than the clip
    repeats its frames evenly.
    """
    if rng is None:
        return [(2 * i + 1) * num_frames // (2 * num_segments) for i in range(num_segments)]
    ticks = np.arange(num_segments) * num_frames + rng.integers(num_frames, size=num_segments)
    return (ticks // num_segments).tolist()
