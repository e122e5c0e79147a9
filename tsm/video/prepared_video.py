"""A prepared file: JPEG frames end to end, a table of them, a JSON header and a footer."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from tsm.config import require
from tsm.errors import VideoError
from tsm.files import writing
from tsm.video.images import decode_image, encode_jpeg, shrunk_pixels
from tsm.video.video import MAX_FRAMES, Pictures, Video, require_file

VERSION = 1
MAGIC = b"TSMFRAME"
FOOTER = struct.Struct("<Q8s")  # the header's length, and MAGIC
MAX_HEADER = 2**16
JPEG_ENDS = b"\xff\xd8\xff\xd9"
JPEG_HEAD = 300  # bytes that Pillow fills by the size and the quality alone
ROW = np.dtype([("offset", "<u8"), ("size", "<u8"), ("time", "<f8")])
STRETCH, MAX_WAITING = 48, 1024  # frames of a thread


@dataclass(frozen=True, kw_only=True)
class Encoding:
    short_side: int
    quality: int
    fps: float | None

    def __post_init__(self) -> None:
        require(self.short_side >= 1, "short_side", self.short_side, "at least 1")
        require(1 <= self.quality <= 100, "quality", self.quality, "from 1 to 100")
        require(self.fps is None or 0 < self.fps < np.inf, "fps", self.fps, "a positive number")

    def stand_ins(self, video: Video) -> np.ndarray:
        """For each frame, the stored one that serves it: the middle one of its 1 / fps seconds."""
        if self.fps is None or video.times is None:
            return np.arange(len(video))
        # Rounded, or a frame that lies on a boundary would fall to either side.
        periods = np.floor(np.round(video.times * self.fps, 3))
        _, firsts, counts = np.unique(periods, return_index=True, return_counts=True)
        return np.repeat(firsts + counts // 2, counts)

    def jpegs(
        self, video: Video, indices: np.ndarray, skip_damage: bool = False
    ) -> Iterator[tuple[int, bytes]]:
        """In order, from `video.threads` threads."""

        def encode(own: Video, stretch: list[int]) -> Iterator[tuple[int, bytes]]:
            for index, picture in own.pictures(stretch, self.short_side, skip_damage=skip_damage):
                try:
                    if picture is not None:
                        yield (
                            index,
                            encode_jpeg(picture, self.quality, own is not video or own.threads > 1),
                        )
                except (OSError, ValueError) as error:
                    raise VideoError(f"{video.path}: a frame makes no JPEG ({error})") from error

        wanted, first = np.unique(indices).tolist(), b""
        for index, jpeg in video.share_out(encode, wanted, STRETCH, MAX_WAITING):
            require_same_size(video, first := first or jpeg, jpeg)
            yield index, jpeg


def require_same_size(video: Video, jpeg: bytes, other: bytes) -> None:
    """A reader compares only the frames of its own stretch."""
    if jpeg[:JPEG_HEAD] != other[:JPEG_HEAD]:
        raise VideoError(f"{video.path}: the video turns or changes size midway; encode it again")


def write_prepared(
    path: Path,
    video: Video,
    encoding: Encoding,
    source: list[int],
    jpegs: Iterable[tuple[int, bytes]],
) -> None:
    """`source` is stored for `made_from` to return. Frames that `jpegs` lacks read as damaged."""
    stand_ins, table = encoding.stand_ins(video), np.zeros(len(video), ROW)
    header = {
        "version": VERSION,
        "frames": len(video),
        "duration": video.duration,
        "hdr": video.is_hdr,
        "tone_mapped": video.is_hdr,
        "checksums": True,
        "encoding": asdict(encoding),
        "source": source,
    }
    with writing(path, replace=True) as file:
        for index, jpeg in jpegs:
            table[index] = file.tell(), len(jpeg), 0
            file.write(jpeg + _checksum(jpeg))
        table = table[stand_ins]
        table["time"] = 0 if video.times is None else video.times
        file.write(table.tobytes())
        file.write(FOOTER.pack(file.write(json.dumps(header).encode()), MAGIC))


class PreparedVideo(Video):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        require_file(path)
        try:
            header, self._table = _read_tail(path)
            self.is_hdr, self.made_from = header["hdr"], (header["encoding"], header["source"])
            self._has_checksums = header.get("checksums", False)
            self._is_washed_out = self.is_hdr and not header.get("tone_mapped")
            if header["duration"] is not None:
                self.duration, self.times = float(header["duration"]), self._table["time"]
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise self._damaged() from error

    def __len__(self) -> int:
        return len(self._table)

    def digest(self) -> bytes:
        """Of the JPEGs alone, since the header tells when the source was written."""
        digest, end = hashlib.sha256(), int((self._table["offset"] + self._table["size"]).max())
        with self.path.open("rb") as file:
            while chunk := file.read(min(2**20, end - file.tell())):
                digest.update(chunk)
        return digest.digest()

    def _pictures(self, indices: list[int], short_side: int) -> Pictures:
        sizes = set()
        for index, jpeg in zip(indices, self._jpegs(indices), strict=True):
            try:
                image = decode_image(BytesIO(jpeg), self.path)
            except VideoError:
                yield index, self._damaged()
                continue
            sizes.add(image.size)
            if len(sizes) > 1:
                raise self._damaged()
            yield index, shrunk_pixels(image, short_side)

    def is_sound(self) -> bool:
        """Whether every picture is whole, and is made as it would be today."""
        _, indices = np.unique(self._table[["offset", "size"]], return_index=True)
        return not self._is_washed_out and all(self._jpegs(indices.tolist()))

    def _jpegs(self, indices: list[int]) -> Iterator[bytes]:
        """Empty for each that is damaged."""
        try:
            with self.path.open("rb", buffering=0) as file:
                length = file.seek(0, 2)
                for index in indices:
                    offset, size, _ = self._table[index].item()
                    file.seek(min(offset, length))
                    jpeg = file.read(size if offset + size <= length else 0)
                    if self._has_checksums:
                        is_whole = file.read(4) == _checksum(jpeg)
                    else:  # no JPEG of ours has so many zeros in a row
                        is_whole = jpeg[:2] + jpeg[-2:] == JPEG_ENDS and bytes(64) not in jpeg
                    yield jpeg if is_whole else b""
        except OSError as error:
            raise VideoError(f"{self.path}: {error.strerror}") from error

    def _damaged(self) -> VideoError:
        return VideoError(f"{self.path}: the file is cut short or damaged; run `tsm prepare` again")


def _checksum(jpeg: bytes) -> bytes:
    return zlib.crc32(jpeg).to_bytes(4, "little")


def _read_tail(path: Path) -> tuple[dict[str, Any], np.ndarray]:
    with path.open("rb") as file:
        position = file.seek(0, 2)

        def read_back(size: int, limit: int) -> bytes:
            nonlocal position
            if not 0 < size <= min(position, limit):
                raise ValueError(size)
            position = file.seek(position - size)
            return file.read(size)

        header_size, magic = FOOTER.unpack(read_back(FOOTER.size, FOOTER.size))
        if magic != MAGIC:
            raise ValueError(magic)
        header = json.loads(read_back(header_size, MAX_HEADER))
        if header["version"] > VERSION:
            raise VideoError(f"{path} has format version {header['version']}. Upgrade tsm.")
        rows = read_back(int(header["frames"]) * ROW.itemsize, MAX_FRAMES * ROW.itemsize)
        return header, np.frombuffer(rows, ROW)
