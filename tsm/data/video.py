"""Random access to the frames of a video file or of a folder of images."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from tsm.config import Decoder
from tsm.errors import ArgumentError, ArgumentTypeError, VideoError

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mkv"}
    | {".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"}
)
IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png")


class Video(ABC):
    """The frames of one video, numbered from 0 in the order in which a player shows them.

    A reader holds no open file between reads, so it can be pickled or cross a fork.
    """

    duration: float | None = None
    """In seconds; None for a folder of frames."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._closed = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _decode(self, indices: list[int]) -> torch.Tensor:
        """As `read`, for at least one index, all of them valid, distinct and ascending."""

    def read(self, indices: Iterable[int] | np.ndarray | torch.Tensor) -> torch.Tensor:
        """Return the frames at `indices`, in that order, as upright uint8 RGB [N, H, W, 3]."""
        if self._closed:
            raise VideoError(f"{self.path}: the video is closed")
        wanted = self._checked(indices)
        distinct, order = np.unique(np.array(wanted, dtype=np.int64), return_inverse=True)
        # An empty result still needs a frame to tell its height and width.
        frames = self._decode(distinct.tolist() or [0])
        return frames if wanted and wanted == distinct.tolist() else frames[torch.from_numpy(order)]

    def close(self) -> None:
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked(self, indices: Any) -> list[int]:
        if isinstance(indices, np.ndarray | torch.Tensor):
            indices = indices.tolist()
        if not isinstance(indices, Iterable):
            raise ArgumentTypeError(f"indices must be a sequence of integers, got {indices!r}")
        checked = []
        for index in indices:
            if isinstance(index, bool) or not isinstance(index, Integral):
                raise ArgumentTypeError(f"indices must be integers, got {index!r}")
            if not 0 <= int(index) < len(self):
                raise ArgumentError(
                    f"indices must be from 0 to {len(self) - 1} for {self.path}, got {index}"
                )
            checked.append(int(index))
        return checked


def open_video(path: str | os.PathLike[str], *, decoder: Decoder = "pyav") -> Video:
    """Open a local video file with `decoder`, or a folder of numbered JPEG or PNG frames."""
    if decoder not in ("pyav", "decord"):
        raise ArgumentError(f"decoder must be 'pyav' or 'decord', got {decoder!r}")
    path = Path(path).absolute()
    # Each reader imports a slow library of its own, so only the one in use is loaded.
    try:
        if path.is_dir():
            from tsm.data.frame_folder import FrameFolder

            return FrameFolder(path)
        if decoder == "decord":
            from tsm.data.decord_video import DecordVideo

            return DecordVideo(path)
        from tsm.data.pyav_video import PyAVVideo

        return PyAVVideo(path)
    except OSError as error:
        raise VideoError(f"{path}: {error.strerror}") from error


def is_video(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is named like a video file, or is a folder that directly holds images."""
    path = Path(path)
    if path.name.startswith("."):
        return False
    return any(image_names(path)) if path.is_dir() else path.suffix.lower() in VIDEO_SUFFIXES


def image_names(folder: Path) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.lower().endswith(IMAGE_SUFFIXES) and name[0] != "." and not entry.is_dir():
                yield name
