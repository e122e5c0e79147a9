"""The default reader: seeks by a packet index and decodes only what the wanted frames need."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain, groupby, islice
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from tsm.data.packet_index import PacketIndex, build_index, decode
from tsm.data.video import Video
from tsm.data.video_file import open_stream, packets_of
from tsm.errors import VideoError


class PyAVVideo(Video):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index = build_index(path)
        self.duration = self._index.duration

    def __len__(self) -> int:
        return len(self._index.frame_packets)

    def _decode(self, indices: list[int]) -> torch.Tensor:
        index, reformatter = self._index, VideoReformatter()
        pictures = {}
        with closing(_Cursor(self.path, index)) as cursor:
            for key, run in groupby(indices, index.key_before):
                for number, frame in cursor.frames(key, list(run)):
                    rgb = reformatter.reformat(frame, index.width, index.height, "rgb24", threads=1)
                    pictures[number] = upright(rgb.to_ndarray(), frame)
        if len({picture.shape for picture in pictures.values()}) > 1:
            raise VideoError(f"{self.path}: the video turns midway; encode it again")
        return torch.from_numpy(np.stack([pictures[number] for number in indices]))


def upright(picture: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Turn and mirror `picture` as the frame's display matrix says, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return picture
    # The matrix shows the stored pixel (x, y) at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32, count=5).tolist()
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    return picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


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
        self._container, self._stream = self._file.enter_context(open_stream(self._path))
        self._packets = enumerate(packets_of(self._container, self._stream))
        self._next_packet = 0

    def _decode_from(self, key: int, wanted: frozenset[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        self._move_to(key)
        stream, index, last = self._stream, self._index, max(wanted)
        stream.codec_context.flush_buffers()
        skipping = index.timed and _can_skip_non_reference_frames(stream)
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


def _can_skip_non_reference_frames(stream: VideoStream) -> bool:
    codec = stream.codec_context
    if codec.name == "hevc":
        # With several temporal layers, a "non-reference" frame may serve the layers above it.
        hvcc = codec.extradata or b""
        return len(hvcc) > 21 and hvcc[0] == 1 and (hvcc[21] >> 3) & 7 == 1
    return codec.name in ("h264", "mpeg1video", "mpeg2video", "mpeg4")
