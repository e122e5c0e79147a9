"""Frames that a caller has already decoded."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.video.video import Pictures, Video


class InMemory(Video):
    def __init__(self, frames: Tensor | np.ndarray) -> None:
        check_pixels("video", frames, "frames [N, H, W, 3]", dims=4)
        super().__init__(Path("the frames in memory"))
        self._frames = frames

    def __len__(self) -> int:
        return len(self._frames)

    def _pictures(self, indices: list[int], short_side: int) -> Pictures:
        yield from zip(indices, on_host(self._frames[indices]).numpy(), strict=True)


def check_pixels(name: str, pixels: object, layout: str, dims: int) -> None:
    if not isinstance(pixels, Tensor | np.ndarray):
        raise ArgumentTypeError(
            f"{name} must be a tensor or a NumPy array of {layout}, not {type(pixels).__name__}"
        )
    is_uint8 = pixels.dtype == (torch.uint8 if isinstance(pixels, Tensor) else np.uint8)
    if not is_uint8 or pixels.ndim != dims or pixels.shape[-1] != 3 or 0 in pixels.shape:
        raise ArgumentError(
            f"{name} must be uint8 RGB {layout}, not {pixels.dtype} {list(pixels.shape)}"
        )


def on_host(pixels: Tensor | np.ndarray) -> Tensor:
    if isinstance(pixels, Tensor):
        return pixels.cpu()
    # torch takes neither a read-only array nor a reversed one, such as an RGB view of BGR.
    is_plain = pixels.flags.writeable and min(pixels.strides) >= 0
    return torch.from_numpy(pixels if is_plain else pixels.copy())
