"""Draws how a clip is cropped, mirrored and coloured. Nothing here touches a pixel."""

from typing import NamedTuple

import numpy as np

MAX_STRETCH = 1.1


class View(NamedTuple):
    """The box that the model sees in every frame of a clip, and whether it is mirrored."""

    top: int
    left: int
    height: int
    width: int
    mirror: bool = False


class Jitter(NamedTuple):
    """Factors on the distance from black, from mid-grey and from a pixel's own grey."""

    brightness: float = 1.0
    contrast: float = 1.0
    saturation: float = 1.0


def random_jitter(strength: float, rng: np.random.Generator) -> Jitter:
    return Jitter(*rng.uniform(1 - strength, 1 + strength, size=3).tolist())


def centre_view(height: int, width: int, scale: float) -> View:
    """The central square whose side is `scale` times the frame's short side."""
    side = max(1, round(scale * min(height, width)))
    return View((height - side) // 2, (width - side) // 2, side, side)


def random_view(
    height: int, width: int, scale: tuple[float, float], mirror: bool, rng: np.random.Generator
) -> View:
    """A nearly square box whose side, as a share of the frame's short side, is within `scale`."""
    side = rng.uniform(*scale) * min(height, width)
    stretch = MAX_STRETCH ** rng.uniform(-0.5, 0.5)
    box_height = min(height, max(1, round(side / stretch)))
    box_width = min(width, max(1, round(side * stretch)))
    # The action is mostly near the middle, and that is where evaluation looks.
    down, across = rng.triangular(0, 0.5, 1, size=2).tolist()
    top, left = round(down * (height - box_height)), round(across * (width - box_width))
    return View(top, left, box_height, box_width, mirror and rng.random() < 0.5)
