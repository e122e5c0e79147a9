"""Where the timelines of one or many videos go. Every name is checked before the work starts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from tsm.config import LABEL_STUDIO_RATE
from tsm.csv_text import as_csv
from tsm.data.catalog.tools.label_studio import as_label_studio
from tsm.errors import ArgumentError
from tsm.files import new_file, write_file, writing
from tsm.inference.timeline import Timeline
from tsm.inference.timeline_files import SUFFIXES, write_joined, write_timeline
from tsm.inference.windows import Windows

NAME = "{name}"
JOINABLE = ".csv", ".json"

File = str | PathLike[str]


class Outputs:
    """A file whose name has `NAME` is for one video. With `is_many`, any other is for all."""

    def __init__(
        self,
        videos: Sequence[str],
        is_many: bool,
        out: Sequence[File],
        scores: File | None = None,
        label_studio: File | None = None,
        frame_rate: float = LABEL_STUDIO_RATE,
    ) -> None:
        self._own: dict[str, list[Path]] = {video: [] for video in videos}
        self._joined: list[Path] = []
        self._claimed: set[Path] = set()
        for name in map(str, {Path(name).resolve(): name for name in out}.values()):
            if NAME in name or not is_many:
                for video, paths in self._own.items():
                    paths.append(self._claim(name.replace(NAME, Path(video).stem), *SUFFIXES))
            elif name.lower().endswith(JOINABLE):
                self._joined.append(self._claim(name, *JOINABLE))
            else:
                example = Path(name).with_stem(NAME)
                raise ArgumentError(f"{name} holds one video; {example} names a file for each")
        self._scores = self._claim(scores, ".csv") if scores else None
        self._label_studio = self._claim(label_studio, ".json") if label_studio else None
        self._timelines: dict[str, Timeline] = {}
        self._frame_rate, self._ending = frame_rate, ExitStack()
        self._file: BinaryIO | None = None
        self._finished_bytes = 0

    def _claim(self, name: File, *suffixes: str) -> Path:
        if (path := new_file(name, *suffixes)).resolve() in self._claimed:
            raise ArgumentError(f"two outputs would be {path}; do the videos share a name?")
        self._claimed.add(path.resolve())
        return path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        """An interruption keeps what the finished videos gave."""
        if not self._timelines:
            self._ending.__exit__(*exception)
            return
        with self._ending:
            if self._file:
                self._file.truncate(self._finished_bytes)
        for path in self._joined:
            write_joined(path, self._timelines)
        if self._label_studio:
            recordings = [(Path(video), events) for video, events in self._timelines.items()]
            write_file(self._label_studio, as_label_studio(recordings, self._frame_rate))

    def noting(
        self, video: str, windows: Windows, rows: Iterable[np.ndarray], classes: list[str]
    ) -> Iterator[np.ndarray]:
        """Passes the probabilities on, and writes them as they come."""
        if self._scores and not self._file:
            self._file = self._ending.enter_context(writing(self._scores))
            self._file.write(as_csv([("video", "time", *classes)]))
        for time, row in zip(windows.middles.tolist(), rows, strict=True):
            if self._file:
                cells = (None if math.isnan(p) else p for p in row.tolist())
                self._file.write(as_csv([(video, round(time, 3), *cells)]))
            yield row

    def add(
        self, video: str, timeline: Timeline, windows: Windows, model: Any, classes: list[str]
    ) -> None:
        self._timelines[video] = timeline
        self._finished_bytes = self._file.tell() if self._file else 0
        # Copies last, as they take by far the longest.
        for path in sorted(self._own[video], key=lambda path: path.suffix.lower() == ".mp4"):
            if path.suffix.lower() == ".mp4":
                from tsm.inference.labelled_video import write_labelled_video

                write_labelled_video(path, windows, timeline, model, classes)
            else:
                write_timeline(path, video, timeline, windows.edges[-1])
