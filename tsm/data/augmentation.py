"""Draws how a clip is cropped, mirrored and coloured. Nothing here touches a pixel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

MAX_STRETCH = 1.1
MULTI_SCALES = (1, 0.875, 0.75, 0.66)
# Across and down, in quarters of the room that a crop has. The corners and the centre come first.
PLACES = (
    *((0, 0), (4, 0), (0, 4), (4, 4), (2, 2)),
    *((0, 2), (4, 2), (2, 4), (2, 0), (1, 1), (3, 1), (1, 3), (3, 3)),
)

# Unlike min and max, these also take the numbers with which an export traces the geometry.
smaller = cast(Callable[[int, int], int], torch.sym_min)
larger = cast(Callable[[int, int], int], torch.sym_max)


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
    side = larger(1, round(scale * smaller(height, width)))
    return View((height - side) // 2, (width - side) // 2, side, side)


def region_view(height: int, width: int, region: Sequence[float] | None) -> View:
    """`region` is [left, top, right, bottom] in shares. It keeps at least a pixel."""
    left, top, right, bottom = region or (0, 0, 1, 1)
    row, column = smaller(round(top * height), height - 1), smaller(round(left * width), width - 1)
    rows, columns = round(bottom * height) - row, round(right * width) - column
    return View(row, column, larger(rows, 1), larger(columns, 1))


def fixed_views(height: int, width: int, scale: float, crops: int) -> list[View]:
    """The centre; 3 along the longer side; or the corners and the centre, each also mirrored."""
    centre = centre_view(height, width, scale)
    if crops == 1:
        return [centre]
    side = centre.height
    along = ((0, 2), (4, 2), (2, 2)) if width >= height else ((2, 0), (2, 4), (2, 2))
    return [
        View(down * (height - side) // 4, across * (width - side) // 4, side, side, mirror)
        for across, down in (along if crops == 3 else PLACES[:5])
        for mirror in ([False] if crops == 3 else [False, True])
    ]


def multi_scale_view(height: int, width: int, mirror: bool, rng: np.random.Generator) -> View:
    """The paper's crop: its height and width are at most one scale apart."""
    sides = [max(1, int(scale * min(height, width))) for scale in MULTI_SCALES]
    shapes = [(a, b) for i, a in enumerate(sides) for j, b in enumerate(sides) if abs(i - j) <= 1]
    box_height, box_width = shapes[rng.integers(len(shapes))]
    across, down = PLACES[rng.integers(len(PLACES))]
    top, left = down * ((height - box_height) // 4), across * ((width - box_width) // 4)
    return View(top, left, box_height, box_width, mirror and rng.random() < 0.5)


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


def random_part(
    height: int, width: int, scale: tuple[float, float], mirror: bool, rng: np.random.Generator
) -> View:
    """A box anywhere in the frame, each of whose sides is a share of the frame's within `scale`."""
    shares, places = rng.uniform(*scale, size=2), rng.random(2)
    sides = np.maximum(shares * (height, width), 1).round().astype(int)
    corner = (places * ((height, width) - sides)).round().astype(int)
    (top, left), (box_height, box_width) = corner.tolist(), sides.tolist()
    return View(top, left, box_height, box_width, mirror and rng.random() < 0.5)
