"""A video's frames as a cache holds them, whether or not it does."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path

import numpy as np

from tsm.errors import VideoError
from tsm.video.images import decode_image, shrunk_pixels
from tsm.video.prepared_video import Encoding, PreparedVideo
from tsm.video.video import Pictures, Video


class CachedVideo(Video):
    """What `copy` lacks is decoded and encoded again, so a run is the same with or without it."""

    def __init__(
        self,
        path: Path,
        copy: Path,
        open_source: Callable[[Path], Video],
        encoding_of: Callable[[Video], Encoding],
    ) -> None:
        super().__init__(path)
        self._open_source, self._encoding_of = open_source, encoding_of
        self._copy: Video | None = None
        with suppress(OSError, VideoError):
            self._copy = PreparedVideo(copy)
        known = self._copy or self._source
        self._length, self.duration, self.times = len(known), known.duration, known.times

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _source(self) -> Video:
        return self._open_source(self.path)

    def _pictures(self, indices: list[int], short_side: int) -> Pictures:
        found: dict[int, np.ndarray | None] = dict.fromkeys(indices)
        if self._copy:
            with suppress(VideoError):  # as when the cache is emptied meanwhile
                found.update(self._copy.pictures(indices, short_side, skip_damage=True))
        jpegs, stand_ins = {}, np.empty(0, int)
        if lacking := [index for index, picture in found.items() if picture is None]:
            encoding = self._encoding_of(self._source)
            stand_ins = encoding.stand_ins(self._source)
            jpegs = dict(encoding.jpegs(self._source, stand_ins[lacking]))
        for index, picture in found.items():
            if picture is None:
                image = decode_image(BytesIO(jpegs[stand_ins[index]]), self.path)
                picture = shrunk_pixels(image, short_side)
            yield index, picture
