"""Random access to the frames of a video file, a folder of images or a prepared file."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np
import torch

from tsm.errors import ArgumentError, ArgumentTypeError, VideoError
from tsm.video.threads import Result, in_threads

PREPARED_SUFFIX = ".frames"
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mkv"}
    | {".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"}
    | {".3g2", ".divx", ".dv", ".f4v", ".ivf", ".m2v", ".qt", ".y4m", PREPARED_SUFFIX}
    | {".264", ".265", ".avc", ".m1v", ".m2t", ".mjpeg", ".mjpg"}
)
IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png")

MAX_PIXELS = 2**27  # a little over 16K, 15360 x 8640
MAX_FRAMES = 20_000_000
MAX_HOURS = 100
THREADED_EFFORT = 20_000_000  # less would not repay opening the file again
# Annotation tools round times to milliseconds.
TIME_TOLERANCE = 1e-3

Pictures = Generator[tuple[int, np.ndarray | VideoError], None, None]


class Video(ABC):
    """The frames of one video, numbered from 0 in the order in which a player shows them.

    A reader holds no open file between reads, so it can be pickled or cross a fork.
    """

    duration: float | None = None
    """In seconds; None for a folder of frames."""
    times: np.ndarray | None = None
    """When each frame appears, in seconds after the first; None for a folder of frames."""
    is_hdr = False
    is_flow = False
    threads = 1
    """That `read` may use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._closed = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _pictures(self, indices: list[int], short_side: int) -> Pictures:
        """As `pictures`, with an error in place of each frame that is lost to damage."""

    def _decode(self, indices: list[int]) -> torch.Tensor:
        """As `read`, for at least one index, all of them valid, distinct and ascending."""
        if self.threads == 1 or self.effort(indices) < THREADED_EFFORT:
            pictures = self.pictures(indices, MAX_PIXELS)
            return torch.from_numpy(np.stack([picture for _, picture in pictures]))
        shared = self.share_out(lambda v, part: v.pictures(part, MAX_PIXELS), indices, 1, 0)
        frames = [picture for _, picture in shared]
        if len({frame.shape for frame in frames}) > 1:
            raise self._turns()
        return torch.from_numpy(np.stack(frames))

    def _turns(self) -> VideoError:
        return VideoError(f"{self.path}: the video turns midway; encode it again")

    @overload
    def pictures(
        self, indices: list[int], short_side: int, *, skip_damage: Literal[False] = False
    ) -> Generator[tuple[int, np.ndarray], None, None]: ...

    @overload
    def pictures(
        self, indices: list[int], short_side: int, *, skip_damage: bool
    ) -> Generator[tuple[int, np.ndarray | None], None, None]: ...

    def pictures(
        self, indices: list[int], short_side: int, *, skip_damage: bool = False
    ) -> Generator[tuple[int, np.ndarray | None], None, None]:
        """Each of the ascending `indices`, in order, with its frame shrunk to at most `short_side`.

        A frame that is damaged or depends on damage is an error, or None with `skip_damage`.
        """
        with closing(self._pictures(indices, short_side)) as pictures:
            for index, picture in pictures:
                if isinstance(picture, VideoError) and not skip_damage:
                    raise picture
                yield index, None if isinstance(picture, VideoError) else picture

    def share_out(
        self,
        work: "Callable[[Video, list[int]], Iterator[Result]]",
        indices: list[int],
        length: int,
        ahead: int,
    ) -> Iterator[Result]:
        """In order, what `work` makes of a reader and each of the `stretches`, in `threads`.

        Up to `ahead` results of a stretch wait in memory, or all of them if it is 0.
        """
        if self.threads == 1:
            return work(self, indices)
        stretches = self.stretches(indices, length)
        return in_threads(work, self._kept_open, stretches, self.threads, ahead)

    def _kept_open(self) -> "AbstractContextManager[Video]":
        """A reader for one thread, which need not open the file for each read."""
        return nullcontext(self)

    def stretches(self, indices: list[int], length: int) -> list[list[int]]:
        """Ascending `indices` in parts of at least `length`, which are cheap to read apart."""
        parts: list[list[int]] = [[]]
        for _, run in groupby(indices, self._entry_to):
            if len(parts[-1]) >= length:
                parts.append([])
            parts[-1] += run
        return parts

    def _entry_to(self, index: int) -> int:
        """The frame from which a reader has to decode."""
        return index

    def effort(self, indices: list[int]) -> int:
        """The pixels of compressed video that it takes to get to the ascending `indices`."""
        return 0

    def frames_between(self, start: float, end: float) -> range:
        """The frames that appear from `start` until `end` seconds, or else the one then shown."""
        if (start, end) == (0, math.inf):
            return range(len(self))
        if self.times is None or self.duration is None:
            raise VideoError(f"{self.path}: a folder of frames has no times to cut a clip by")
        if start >= self.duration:
            raise VideoError(
                f"{self.path}: times must be seconds, not frames or milliseconds: "
                f"a clip starts at {start:g} s, but the video ends at {self.duration:g} s"
            )
        first, stop = np.searchsorted(self.times, np.array([start, end]) - TIME_TOLERANCE).tolist()
        return range(first, stop) or range(max(first, 1) - 1, max(first, 1))

    def read(self, indices: Iterable[int] | np.ndarray | torch.Tensor) -> torch.Tensor:
        """Return the frames at `indices`, in that order, as upright uint8 RGB [N, H, W, 3]."""
        if self._closed:
            raise VideoError(f"{self.path}: the video is closed")
        wanted = self._checked(indices)
        distinct, order = np.unique(np.array(wanted, dtype=np.int64), return_inverse=True)
        # An empty result still needs a frame to tell its height and width.
        frames = self._decode(distinct.tolist() or [0])
        return frames if wanted and wanted == distinct.tolist() else frames[torch.from_numpy(order)]

    def flow(self) -> "Video | None":
        """The optical flow that this video is or comes with."""
        return self if self.is_flow else None

    def digest(self) -> bytes:
        """The same for copies of a video, whatever they are called."""
        return file_digest(self.path)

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


def require_file(path: Path) -> None:
    if not path.is_file():
        problem = "not a regular file" if path.exists() else "no such file or folder"
        raise VideoError(f"{path}: {problem}")
    if path.stat().st_size == 0:
        raise VideoError(f"{path}: the file is empty")


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise VideoError(
            f"{path}: {width} x {height} is over the limit of {MAX_PIXELS:,} pixels a frame; "
            "scale it down"
        )


def shrunk_size(width: int, height: int, short_side: int) -> tuple[int, int]:
    scale = min(1, short_side / min(width, height))
    return round(width * scale), round(height * scale)


def has_video_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in VIDEO_SUFFIXES


def image_names(folder: Path) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.lower().endswith(IMAGE_SUFFIXES) and name[0] != "." and not entry.is_dir():
                yield name
