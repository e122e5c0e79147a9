"""Chooses the frames of a clip."""

import numpy as np

from tsm.config import Sampling

# Dense sampling takes a clip from this many consecutive frames.
DENSE_SPAN = 64
DENSE_CLIPS = 10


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


def random_clip(
    num_frames: int, num_segments: int, sampling: Sampling, rng: np.random.Generator
) -> list[int]:
    if sampling == "uniform":
        return sample_segments(num_frames, num_segments, rng)
    starts = rng.integers(max(num_frames - DENSE_SPAN, 0), size=1, endpoint=True)
    return _dense_clips(num_frames, num_segments, starts)


def fixed_clips(
    num_frames: int, num_segments: int, sampling: Sampling, clips: int | None = None
) -> list[int]:
    """Clip after clip, evenly spaced. A single one lies in the middle."""
    if sampling == "dense":
        last, clips = max(num_frames - DENSE_SPAN, 0), clips or DENSE_CLIPS
        starts = np.linspace(0, last, clips, dtype=int) if last and clips > 1 else [last // 2]
        return _dense_clips(num_frames, num_segments, np.array(starts))
    ticks = 2 * (clips or 1)  # in a segment
    phases = (ticks // 2 + np.arange(0, ticks, 2)) % ticks
    places = phases[:, None] + ticks * np.arange(num_segments)
    return (places * num_frames // (ticks * num_segments)).flatten().tolist()


def _dense_clips(num_frames: int, num_segments: int, starts: np.ndarray) -> list[int]:
    """They wrap round a short video."""
    offsets = max(DENSE_SPAN // num_segments, 1) * np.arange(num_segments)
    return ((starts[:, None] + offsets) % num_frames).flatten().tolist()
