"""What a model's input is made of, which its file records."""

import math
from dataclasses import dataclass, replace
from numbers import Real

import torch

from tsm.config import (
    MAX_CHANNELS,
    MAX_CLIP_VALUES,
    MAX_SEGMENTS,
    MAX_SIZE,
    Average,
    Sampling,
    check_choices,
    flow_fields,
    require,
    require_within,
)
from tsm.data.batch import BatchTransform
from tsm.errors import TSMError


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
    def clip_bytes(self) -> int:
        return self.pictures * self.size**2 * 3

    def transform(self, device: torch.device) -> BatchTransform:
        return BatchTransform(device, mean=self.mean, std=self.std)

    def require_rgb(self) -> None:
        if len(self.mean) != 3:
            raise TSMError(
                f"this model takes {len(self.mean)} channels of optical flow, not RGB frames; "
                "it can only label or embed a whole folder of flow_x_N and flow_y_N images"
            )

    def with_peers_three_crops(self) -> "Preprocessing":
        """The peers' three crops keep the scale of one, so 224 pixels of 256 become 256."""
        return replace(self, three_crop_size=round(min(self.size / self.crop_scale, MAX_SIZE)))


def are_numbers(values: object) -> bool:
    return isinstance(values, list | tuple) and all(
        isinstance(value, Real) and math.isfinite(value) for value in values
    )
