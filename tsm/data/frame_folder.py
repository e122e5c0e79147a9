"""A folder of numbered images, read as a video."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from tsm.data.images import decode_image, shrunk_pixels
from tsm.data.video import MAX_PIXELS, Video, file_digest, image_names
from tsm.errors import VideoError

NUMBER = re.compile(r"\d+")


class FrameFolder(Video):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._names = _frame_names(path)

    def __len__(self) -> int:
        return len(self._names)

    def digest(self) -> bytes:
        digests = (file_digest(self.path / name) for name in self._names)
        return hashlib.sha256(b"".join(digests)).digest()

    def _decode(self, indices: list[int]) -> torch.Tensor:
        return torch.from_numpy(
            np.stack([frame for _, frame in self.pictures(indices, MAX_PIXELS)])
        )

    def pictures(self, indices: list[int], short_side: int) -> Iterator[tuple[int, np.ndarray]]:
        names: dict[tuple[int, int], str] = {}
        for index in indices:
            path = self.path / self._names[index]
            image = decode_image(path, path)
            names.setdefault(image.size, path.name)
            if len(names) > 1:
                raise VideoError(f"{self.path}: {' and '.join(names.values())} differ in size")
            yield index, shrunk_pixels(image, short_side)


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
