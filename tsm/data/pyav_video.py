"""The default reader: seeks by a packet index and decodes only what the wanted frames need."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter

from tsm.data.bitstream import can_skip_non_reference_frames
from tsm.data.index_cache import cached_index
from tsm.data.packet_index import PacketIndex, decode
from tsm.data.video import MAX_PIXELS, Video, shrunk_size
from tsm.data.video_file import display_matrix, open_stream, packets_of
from tsm.errors import VideoError

# How many packets a decoder commonly takes in after a frame's own, before it gives the frame.
REORDER_DELAY = 4


class PyAVVideo(Video):
    def __init__(self, path: Path, index_folder: Path | None = None) -> None:
        super().__init__(path)
        index = self._index = cached_index(path, index_folder)
        self.duration, self.times, self.is_hdr = index.duration, index.times, index.is_hdr

    def __len__(self) -> int:
        return len(self._index.frame_packets)

    def _decode(self, indices: list[int]) -> torch.Tensor:
        pictures = dict(self.pictures(indices, MAX_PIXELS))
        return torch.from_numpy(np.stack([pictures[number] for number in indices]))

    def pictures(self, indices: list[int], short_side: int) -> Iterator[tuple[int, np.ndarray]]:
        index, reformatter = self._index, VideoReformatter()
        size = shrunk_size(index.width, index.height, short_side)
        method = "BILINEAR" if size == (index.width, index.height) else "BICUBIC"
        shapes = set()
        with closing(_Cursor(self.path, index)) as cursor:
            for key, run in _runs(index, indices):
                for number, frame in cursor.frames(key, run):
                    rgb = reformatter.reformat(
                        frame, *size, "rgb24", interpolation=method, threads=1
                    )
                    picture = upright(rgb.to_ndarray(), frame)
                    shapes.add(picture.shape)
                    if len(shapes) > 1:
                        raise VideoError(f"{self.path}: the video turns midway; encode it again")
                    yield number, picture


def _runs(index: PacketIndex, numbers: list[int]) -> list[tuple[int, list[int]]]:
    """Group ascending frames into runs that are decoded in one go, each with its first key."""
    runs: list[tuple[int, list[int]]] = []
    reached = -1
    for number in numbers:
        key = index.key_before(number)
        if index.keys["packet"][key] > reached:
            runs.append((key, []))
        runs[-1][1].append(number)
        reached = max(reached, index.frame_packets[number] + (0 if index.timed else REORDER_DELAY))
    return runs


def upright(picture: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Turn and mirror `picture` as the frame's display matrix says, to the nearest quarter turn."""
    a, b, c, d = display_matrix(frame)
    if a > abs(b) and d > 0:
        return picture
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    picture = picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    # NumPy copies a turned picture four times as fast by channels as by pixels.
    turned = np.empty(picture.shape, np.uint8)
    for channel in range(3):
        turned[..., channel] = picture[..., channel]
    return turned


class _Cursor:
    """An open file and its decoder, for the length of one read."""

    def __init__(self, path: Path, index: PacketIndex) -> None:
        self._path, self._index = path, index
        self._file = ExitStack()
        self._open()

    def close(self) -> None:
        self._file.close()

    def frames(self, key: int, numbers: list[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        """The frames `numbers`, which follow key frame `key`, each with its number."""
        missing = {int(self._index.frame_packets[number]): number for number in numbers}
        # Not every packet that is marked as a key gives a whole picture: start earlier then.
        for start in dict.fromkeys((key, max(key - 1, 0), 0)):
            with suppress(av.FFmpegError):
                for source, frame in self._decode_from(start, frozenset(missing)):
                    if source in missing and not frame.is_corrupt:
                        yield missing.pop(source), frame
                    if not missing:
                        return
        raise VideoError(f"{self._path}: the video is damaged at frame {min(missing.values())}")

    def _open(self) -> None:
        self._file.close()
        opened = open_stream(self._path, strict=self._index.strict)
        self._container, self._stream = self._file.enter_context(opened)
        self._packets: Iterator[tuple[int, av.Packet]] = enumerate(
            packets_of(self._container, self._stream)
        )
        self._next_packet = 0

    def _decode_from(self, key: int, wanted: frozenset[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        self._move_to(key)
        stream, index, last = self._stream, self._index, max(wanted)
        stream.codec_context.flush_buffers()
        skipping = index.timed and can_skip_non_reference_frames(stream.codec_context)
        for number, packet in self._packets:
            self._next_packet = number + 1
            if skipping:
                stream.codec_context.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            yield from decode(stream, packet, number)
            if index.timed and number == last:
                break
        yield from decode(stream, None)

    def _move_to(self, key: int) -> None:
        target = int(self._index.keys["packet"][key])
        if target == self._next_packet:
            return
        if self._index.clock and key > 0:
            if self._seek(key):
                return
            self._open()
        elif target < self._next_packet:
            self._open()
        self._packets = islice(self._packets, target - self._next_packet, None)

    def _seek(self, key: int) -> bool:
        keys, clock = self._index.keys, self._index.clock
        number, _, time, size = keys[key].tolist()
        # MPEG streams have no index and may land late, so the aim moves back a key at a time.
        for aim in keys["time"][key::-1][:4].tolist():
            with suppress(av.FFmpegError):
                self._container.seek(aim, stream=self._stream)
                packets = packets_of(self._container, self._stream)
                for packet in packets:
                    packet_time = packet.pts if clock == "pts" else packet.dts
                    if (packet_time, packet.size) == (time, size):
                        self._packets = enumerate(chain([packet], packets), number)
                        return True
                    if packet.is_keyframe and packet_time is not None and packet_time > time:
                        break
        return False
