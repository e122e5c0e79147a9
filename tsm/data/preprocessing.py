"""What a model's input is made of, which its file records."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tsm.config import (
    MAX_CHANNELS,
    MAX_CLIP_VALUES,
    MAX_SEGMENTS,
    MAX_SIZE,
    Average,
    DataConfig,
    EvalConfig,
    Fit,
    Sampling,
    check_choices,
    check_region,
    flow_fields,
    require,
    require_within,
)
from tsm.data.augmentation import View, centre_view, larger, region_view
from tsm.data.batch import BatchTransform
from tsm.errors import TSMError

PADDING = 128  # grey, and in optical flow no motion


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a video becomes the model's input. Training draws its own frames and crops."""

    num_segments: int
    size: int
    crop_scale: float
    mean: list[float]
    std: list[float]
    sampling: Sampling = "uniform"
    antialias: bool = True
    average: Average = "logits"
    """What is averaged over several views of a video."""
    three_crop_size: int | None = None
    """The side of each of three crops, where an imported protocol has another than `size`."""
    region: list[float] | None = None
    fit: Fit = "crop"

    def __post_init__(self) -> None:
        check_choices(self)
        side = self.size if self.three_crop_size is None else self.three_crop_size
        for name, count, most in [
            ("num_segments", self.num_segments, MAX_SEGMENTS),
            ("size", self.size, MAX_SIZE),
            ("three_crop_size", side, MAX_SIZE),
        ]:
            require(type(count) is int, name, count, "an integer")
            require_within(name, count, most=most)
        for name, levels in ("mean", self.mean), ("std", self.std):
            require(are_numbers(levels), name, levels, "a list of numbers")
        require_within("the number of channels", len(self.mean), most=MAX_CHANNELS)
        require(len(self.mean) == len(self.std), "mean", self.mean, "as long as std")
        require(min(self.std) > 0, "std", self.std, "positive")
        is_share = are_numbers([self.crop_scale]) and 0 < self.crop_scale <= 1
        require(is_share, "crop_scale", self.crop_scale, "in (0, 1]")
        require(self.region is None or are_numbers(self.region), "region", self.region, "numbers")
        check_region("region", self.region)
        values = self.num_segments * len(self.mean) * self.size**2
        require_within("a clip's frames x channels x size x size", values, most=MAX_CLIP_VALUES)

    @property
    def flow_fields(self) -> int:
        return flow_fields(len(self.mean))

    @property
    def pictures(self) -> int:
        """In a clip."""
        return self.num_segments * max(self.flow_fields, 1)

    @property
    def short_side(self) -> int:
        """The least to which frames may be shrunk."""
        left, top, right, bottom = self.region or (0, 0, 1, 1)
        return round(self.size / self.crop_scale / min(right - left, bottom - top))

    @property
    def clip_bytes(self) -> int:
        return self.pictures * self.size**2 * 3

    def framed(self, frames: Tensor) -> Tensor:
        """The region of frames `[T, H, W, 3]`, in the middle of a square if it is to be padded."""
        if self.region:
            top, left, height, width, _ = region_view(frames.shape[1], frames.shape[2], self.region)
            # A copy, or each clip that waits in a queue would hold on to its whole frames.
            frames = torch.from_numpy(
                frames.numpy()[:, top : top + height, left : left + width].copy()
            )
        if self.fit != "pad":
            return frames
        margins = [max(frames.shape[1:3]) - side for side in frames.shape[1:3]]
        widths = (0, 0), *((margin // 2, margin - margin // 2) for margin in margins), (0, 0)
        return torch.from_numpy(np.pad(frames.numpy(), widths, constant_values=PADDING))

    def seen(self, height: int, width: int) -> View:
        """The box of a frame that a single view shows. With padding it reaches past the frame."""
        top, left, height, width, _ = region = region_view(height, width, self.region)
        if self.fit == "stretch":
            return region
        if self.fit == "pad":
            side = larger(height, width)
            return View(top - (side - height) // 2, left - (side - width) // 2, side, side)
        side = centre_view(height, width, self.crop_scale).height
        return View(top + (height - side) // 2, left + (width - side) // 2, side, side)

    def transform(self, device: torch.device) -> BatchTransform:
        return BatchTransform(device, mean=self.mean, std=self.std)

    def under(self, protocol: EvalConfig) -> "Preprocessing":
        return replace(self, size=protocol.size, three_crop_size=None) if protocol.size else self

    def require_rgb(self) -> None:
        if len(self.mean) != 3:
            raise TSMError(
                f"this model takes {len(self.mean)} channels of optical flow, not RGB frames; "
                "it can only label or embed a whole folder of flow_x_N and flow_y_N images"
            )

    def with_peers_three_crops(self) -> "Preprocessing":
        """The peers' three crops keep the scale of one, so 224 pixels of 256 become 256."""
        return replace(self, three_crop_size=round(min(self.size / self.crop_scale, MAX_SIZE)))


def framing(config: DataConfig) -> dict[str, Any]:
    """The fields of `Preprocessing` that say which frames and which part of them a model sees."""
    fit = config.fit or "crop"
    return {
        "crop_scale": fmean(config.crop_scale) if fit == "crop" else 1.0,
        "sampling": config.sampling,
        "region": config.region and [*config.region],
        "fit": fit,
    }


def are_numbers(values: object) -> bool:
    return isinstance(values, list | tuple) and all(
        isinstance(value, Real) and math.isfinite(value) for value in values
    )
