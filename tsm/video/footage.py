"""Keeps a source's latest packets, and makes a video file of them without encoding again."""

import heapq
import io
import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from itertools import takewhile
from typing import BinaryIO, NamedTuple

import av
from av.video.stream import VideoStream

MAX_RING_BYTES = 32 * 2**20
MP4_CODECS = ("av1", "h264", "hevc", "mpeg4", "vp9")
TICKS = 90_000  # in a second
USUAL_PERIOD = TICKS // 25
# From one packet's stamp to the next. Beyond these, the sender's clock has started again.
MIN_STEP, MAX_STEP = -2 * TICKS, 60 * TICKS


class Coded(NamedTuple):
    number: int
    seconds: float
    """Roughly, on the clock of the source's frames."""
    stamp: float | None
    """When it is shown, in seconds on the sender's clock."""
    is_key: bool
    data: bytes


class Ring:
    """Packets from a key frame on. One thread adds them, and another takes them."""

    def __init__(self, stream: VideoStream) -> None:
        codec, flags = stream.codec_context, av.format.Flags(stream.container.format.flags)
        self.suffix = ".mp4" if codec.codec.canonical_name in MP4_CODECS else ".mkv"
        self.size, self.reordering = (codec.width, codec.height), codec.reorder_depth
        # A copy, since a clip may be written after its connection has closed.
        holder = av.open(io.BytesIO(), "w", "null")
        weakref.finalize(self, holder.close).atexit = False  # the collector is slow to free it
        self.template = holder.add_stream_from_template(stream, opaque=True)
        self._tick = 0 if av.format.Flags.no_timestamps in flags else float(stream.time_base or 0)
        self._groups: deque[list[Coded]] = deque()
        self._lock, self._count, self._bytes = threading.Lock(), 0, 0

    def add(self, packet: av.Packet, seconds: float) -> None:
        if not (packet.size and (self._groups or packet.is_keyframe)):
            return
        ticks = packet.dts if packet.pts is None else packet.pts
        stamp = seconds if not self._tick else None if ticks is None else ticks * self._tick
        coded = Coded(self._count, seconds, stamp, packet.is_keyframe, bytes(packet))
        with self._lock:
            if coded.is_key:
                self._groups.append([])
            self._groups[-1].append(coded)
            self._count, self._bytes = self._count + 1, self._bytes + packet.size
            while self._bytes > MAX_RING_BYTES:
                self._drop_oldest()

    def forget(self, seconds: float) -> None:
        """All that it does not take to show `seconds`."""
        with self._lock:
            while len(self._groups) > 1 and self._groups[1][0].seconds <= seconds:
                self._drop_oldest()

    def number_at(self, seconds: float) -> int:
        """Of the key that it takes to show `seconds`, or else of the first."""
        with self._lock:
            return max(
                (key.number for key, *_ in self._groups if key.seconds <= seconds), default=0
            )

    def packets(self, first: int, until: float = math.inf) -> list[Coded]:
        """Without a hole, which would spoil the pictures after it, even if their times go back."""
        with self._lock:
            groups = (group for group in self._groups if group[-1].number >= first)
            rest = (packet for group in groups for packet in group if packet.number >= first)
            return [*takewhile(lambda packet: packet.seconds <= until, rest)]

    def _drop_oldest(self) -> None:
        self._bytes -= sum(len(packet.data) for packet in self._groups.popleft())


class Remuxer:
    """Writes a ring's packets from time 0 on, whatever their sender's clock does."""

    def __init__(self, file: BinaryIO, ring: Ring) -> None:
        self._container = av.open(file, "w", "mp4" if ring.suffix == ".mp4" else "matroska")
        self._stream = self._container.add_stream_from_template(ring.template, opaque=True)
        self._stream.width, self._stream.height = ring.size
        self._stream.time_base = Fraction(1, TICKS)
        # Senders often give no times to decode by. Those to show by serve, sorted and held back.
        self._held = [n * USUAL_PERIOD for n in range(-ring.reordering, 0)]
        self._decoded = -(ring.reordering + 1) * USUAL_PERIOD
        self._latest, self._shift = -USUAL_PERIOD, math.nan

    def write(self, packets: Iterable[Coded]) -> None:
        for _, _, stamp, is_key, data in packets:
            ticks = math.nan if stamp is None else stamp * TICKS
            if MIN_STEP < ticks + self._shift - self._latest < MAX_STEP:
                shown = round(ticks + self._shift)
            else:
                shown = self._latest + USUAL_PERIOD
                self._shift = shown - ticks
            self._decoded = max(heapq.heappushpop(self._held, shown), self._decoded + 1)
            self._latest = max(self._latest, shown)
            packet = av.Packet(data)
            packet.stream, packet.time_base = self._stream, Fraction(1, TICKS)
            packet.pts, packet.dts = max(shown, self._decoded), self._decoded
            packet.is_keyframe, packet.duration = is_key, USUAL_PERIOD
            self._container.mux(packet)

    def close(self) -> None:
        self._container.close()
