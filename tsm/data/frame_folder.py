"""A folder of numbered images, read as a video."""

import re
from pathlib import Path

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_image

from tsm.data.video import Video, image_names
from tsm.errors import VideoError

NUMBER = re.compile(r"\d+")


class FrameFolder(Video):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._names = _frame_names(path)

    def __len__(self) -> int:
        return len(self._names)

    def _decode(self, indices: list[int]) -> torch.Tensor:
        names = [self._names[index] for index in indices]
        frames = [_read_image(self.path / name) for name in names]
        for name, frame in zip(names, frames, strict=True):
            if frame.shape != frames[0].shape:
                raise VideoError(f"{self.path}: {names[0]} and {name} differ in size")
        return torch.stack(frames)


def _frame_names(folder: Path) -> list[str]:
    """The numbered images in order. One without a number, such as cover.jpg, is no frame."""
    names: dict[tuple[int, ...], str] = {}
    series: dict[str, str] = {}
    for name in image_names(folder):
        stem = name.rpartition(".")[0]
        numbers = tuple(map(int, NUMBER.findall(stem)))
        if not numbers:
            continue
        series.setdefault(NUMBER.sub("0", stem), name)
        if len(series) > 1:
            first, second = sorted(series.values())
            raise VideoError(
                f"{folder}: {first} and {second} belong to different series of images; "
                "keep one series in a folder"
            )
        if names.setdefault(numbers, name) != name:
            raise VideoError(f"{folder}: {names[numbers]} and {name} have the same number")
    if not names:
        raise VideoError(f"{folder}: the folder holds no numbered JPEG or PNG images")
    return [names[numbers] for numbers in sorted(names)]


def _read_image(path: Path) -> torch.Tensor:
    try:
        encoded = torch.from_numpy(np.fromfile(path, dtype=np.uint8))
        image = decode_image(encoded, ImageReadMode.RGB, apply_exif_orientation=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise VideoError(f"{path}: cannot read the image ({error})") from error
    if image.dtype == torch.uint16:
        image = (image.int() >> 8).byte()
    return image.permute(1, 2, 0)
