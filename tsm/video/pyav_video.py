"""The default reader: seeks by a packet index and decodes only what the wanted frames need."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from copy import copy
from itertools import chain, count, islice
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel
from av.packet import PacketSideData, PktSideDataT
from av.video.reformatter import VideoReformatter

from tsm.errors import VideoError
from tsm.video.bitstream import SETUP, can_skip_non_reference_frames, is_predicted
from tsm.video.damage import MAX_REORDER
from tsm.video.index_cache import cached_index
from tsm.video.packet_index import LOST, PacketIndex
from tsm.video.rgb import to_rgb
from tsm.video.video import Pictures, Video, shrunk_size
from tsm.video.video_file import decode, open_stream, packets_of

# How many packets a decoder commonly takes in after a frame's own, before it gives the frame.
REORDER_DELAY = 4

Frames = Generator[tuple[int, av.VideoFrame | None], None, None]


class PyAVVideo(Video):
    _cursor: "Cursor | None" = None

    def __init__(self, path: Path, index_folder: Path | None = None) -> None:
        super().__init__(path)
        index = self._index = cached_index(path, index_folder)
        self.duration, self.times, self.is_hdr = index.duration, index.times, index.is_hdr

    def __len__(self) -> int:
        return len(self._index.frame_packets)

    def _entry_to(self, index: int) -> int:
        keys = self._index.keys["frame"]
        return int(keys[self._index.key_before(index)]) if self._index.clock else 0

    def effort(self, indices: list[int]) -> int:
        lasts = {self._entry_to(index): index for index in indices}
        frames = sum(last - entry + 1 for entry, last in lasts.items())
        return frames * self._index.width * self._index.height

    @contextmanager
    def _kept_open(self, cursor: "Callable[[PyAVVideo], Cursor] | None" = None) -> Iterator[Video]:
        twin = copy(self)
        with closing((cursor or Cursor)(self)) as twin._cursor:
            yield twin

    def _pictures(self, indices: list[int], short_side: int) -> Pictures:
        index, reformatter = self._index, VideoReformatter()
        size = shrunk_size(index.width, index.height, short_side)
        shapes = set()
        with nullcontext(self._cursor) if self._cursor else closing(Cursor(self)) as cursor:
            for number, frame in cursor.frames(indices):
                if frame is None:
                    yield number, VideoError(f"{self.path}: the video is damaged at frame {number}")
                    continue
                try:
                    picture = to_rgb(frame, reformatter, size)
                except av.FFmpegError as error:
                    cause = f"its {frame.format.name} pixels make no RGB; encode it again"
                    raise VideoError(f"{self.path}: {cause}") from error
                shapes.add(picture.shape)
                if len(shapes) > 1:
                    raise self._turns()
                yield number, picture


def _runs(index: PacketIndex, numbers: list[int]) -> list[deque[int]]:
    """Group ascending frames into runs that are decoded in one go. A lost frame stands alone."""
    runs: list[deque[int]] = []
    reached = None
    for number in numbers:
        packet, key = index.frame_packets[number], index.key_before(number)
        if packet == LOST or reached is None or index.keys["packet"][key] > reached + 1:
            runs.append(deque())
        runs[-1].append(number)
        delay = 0 if index.timed else REORDER_DELAY
        reached = None if packet == LOST else max(reached or 0, packet + delay)
    return runs


class Cursor:
    """A file and its decoder, which are open from the first read until `close`."""

    _hardware: HWAccel | None = None

    def __init__(self, video: PyAVVideo) -> None:
        self._path, self._index = video.path, video._index
        self._file, self._is_open = ExitStack(), False

    def close(self) -> None:
        self._is_open = False
        self._file.close()

    def frames(self, numbers: list[int]) -> Frames:
        """Each of the ascending `numbers` with its frame, or with None if that is lost."""
        if not self._is_open:
            self._open()
        for run in _runs(self._index, numbers):
            yield from self._run(run)

    def _run(self, wanted: deque[int]) -> Frames:
        index = self._index
        if index.frame_packets[wanted[0]] == LOST:
            yield wanted.pop(), None
        while wanted:
            key = index.key_before(wanted[0])
            # A key may be false or give no whole picture: go back further and further then.
            for back in (2**attempt - 1 for attempt in count()):
                met_key = yield from self._whole_frames(max(key - back, 0), wanted)
                is_stuck = wanted and index.key_before(wanted[0]) == key
                if not is_stuck or back >= key or (met_key and back):
                    break
            while wanted and index.key_before(wanted[0]) == key:
                yield wanted.popleft(), None

    def _whole_frames(
        self, start: int, wanted: deque[int]
    ) -> Generator[tuple[int, av.VideoFrame], None, bool]:
        """Takes from `wanted` until a frame is in doubt. Returns whether a true key came by."""
        index = self._index
        # A B-frame comes out before its base, so it is held until that has come out whole.
        bases = {number: index.last_reference(number) for number in wanted}
        due = deque(sorted({*wanted, *bases.values()}))
        numbers = dict(zip(index.frame_packets[list(due)].tolist(), due, strict=True))
        keys = index.keys[start : index.key_before(due[-1]) + 1]
        key_packets, last = set(keys["packet"].tolist()), max(numbers)
        anchor = keys["packet"][0] if keys["trusted"][0] else LOST
        held: dict[int, tuple[av.VideoFrame, int]] = {}
        damaged: list[int] = []
        for source, frame in self._decode_from(start, frozenset(numbers)):
            if frame is None or frame.is_corrupt:
                damaged.append(source)
            elif source in key_packets and not is_predicted(frame):
                anchor = source
            if frame and source in numbers:
                if (number := numbers[source]) != due.popleft():
                    break
                if (key := index.keys[index.key_before(number)])["trusted"]:
                    anchor = max(anchor, key["packet"])
                if number in bases:
                    held[number] = frame, anchor
            while wanted[0] in held and not (due and due[0] <= bases[wanted[0]]):
                ready, first = held.pop(wanted[0])
                own = index.frame_packets[wanted[0]]
                if first == LOST or any(first <= packet <= own for packet in damaged):
                    return first != LOST
                yield wanted.popleft(), ready
                if not wanted:
                    return True
            if source > last + 2 * MAX_REORDER:
                break
        return anchor != LOST

    def _open(self) -> None:
        self.close()
        strict, by_table = self._index.strict, self._index.by_table
        opened = open_stream(self._path, strict=strict, by_table=by_table, hardware=self._hardware)
        self._container, self._stream = self._file.enter_context(opened)
        self._packets: Iterator[tuple[int, av.Packet]] = enumerate(
            packets_of(self._container, self._stream)
        )
        self._next_packet, self._is_open = 0, True

    def _decode_from(
        self, key: int, wanted: frozenset[int]
    ) -> Iterator[tuple[int, av.VideoFrame | None]]:
        with suppress(av.FFmpegError):
            setup = self._move_to(key)
            stream, index, last = self._stream, self._index, max(wanted)
            stream.codec_context.flush_buffers()
            skipping = index.timed and can_skip_non_reference_frames(stream.codec_context)
            for number, packet in self._packets:
                self._next_packet = number + 1
                while setup:
                    kind, side_data = setup.popitem()
                    if not packet.has_sidedata(kind):
                        packet.set_sidedata(side_data)
                if skipping:
                    stream.codec_context.skip_frame = "DEFAULT" if number in wanted else "NONREF"
                yield from decode(stream, packet, number)
                if index.timed and number == last:
                    break
            yield from decode(stream, None)

    def _move_to(self, key: int) -> dict[PktSideDataT, PacketSideData]:
        """Returns the latest `SETUP` of the packets that were passed over."""
        target = int(self._index.keys["packet"][key])
        if self._index.clock and key > 0 and target != self._next_packet:
            if self._seek(key):
                return {}
            self._open()
        elif target < self._next_packet:
            self._open()
        passed = islice(self._packets, target - self._next_packet)
        return {k: p.get_sidedata(k) for _, p in passed for k in SETUP if p.has_sidedata(k)}

    def _seek(self, key: int) -> bool:
        keys, clock = self._index.keys, self._index.clock
        time, number, _, size, _ = keys[key].tolist()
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
