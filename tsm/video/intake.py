"""Reads a source that nobody attends: it notices stalls and damage, and never falls far behind."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeVar

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from tsm.errors import VideoError
from tsm.video import connection
from tsm.video.footage import Ring
from tsm.video.pyav_video import PyAVVideo
from tsm.video.video import Video
from tsm.video.video_file import open_stream, packets_of

MAX_LATE_SECONDS = 1
MAX_PACKETS = 512
MAX_SMEAR_SECONDS = 2
MAX_BLIND_SECONDS = 30
POLL_SECONDS = 0.1

Picture = TypeVar("Picture")


class Intake:
    """Of one connection. It ends soon after `stop` is set, and with `records` it fills a `ring`.

    A second thread takes the packets off the network. Otherwise a decoder that is too slow would
    leave them in the socket, where nothing tells how long they have waited.
    """

    def __init__(self, stop: threading.Event, records: bool, after: "Intake | None") -> None:
        # A camera that sends reports but no packets keeps a guarded reader waiting. Meanwhile the
        # next connections leave the time-out to PyAV, so that such readers never pile up.
        readers = (after._stuck, after._reader) if after else ()
        self._stuck: threading.Thread | None = next(
            (r for r in readers if r and r.is_alive()), None
        )
        self.is_guarded = not self._stuck
        self.is_live = False
        self.ring: Ring | None = None
        self.arrival = monotonic()
        """Of the packet that was decoded last."""
        self.lapses = 0
        """How many packets were too late to decode."""
        self._stop, self._records, self._done = stop, records, threading.Event()
        self._arrivals: SimpleQueue[tuple[float, av.Packet | Exception | None]] = SimpleQueue()
        self._reader: threading.Thread | None = None
        self._unseen = 0  # packets since the last frame
        self._seconds, self._smeared_until, self._last_whole = 0.0, -math.inf, self.arrival

    @contextmanager
    def holding(self, container: InputContainer) -> Iterator[None]:
        """Closes `container`, or leaves that to the thread that may be in the middle of a read."""
        try:
            yield
        finally:
            self._done.set()
            if self._reader:
                self._reader.join(connection.TIMEOUT_SECONDS)
            else:
                container.close()

    def pictures(
        self, stream: VideoStream, packets: Iterator[av.Packet]
    ) -> Iterator[av.VideoFrame]:
        """Once a live source's packets are late, it passes over all until a key that is not."""
        codec, is_behind, has_key = stream.codec_context, False, False
        period = float(1 / (stream.guessed_rate or 25))
        codec.thread_count = 1  # other sources fill the cores
        self.ring = ring = Ring(stream) if self._records else None
        reader = threading.Thread(
            target=self._read, args=(stream.container, packets), name="tsm-read", daemon=True
        )
        self._last_whole = monotonic()  # before any packet can arrive
        reader.start()
        self._reader = reader
        while (packet := self._next()) is not None:
            if ring and (has_key := has_key or packet.is_keyframe):  # time starts at that frame
                self._unseen += 1
                ring.add(packet, self._seconds + (self._unseen + ring.reordering) * period)
            if self.is_live and monotonic() - self.arrival > MAX_LATE_SECONDS:
                self.lapses, is_behind = self.lapses + 1, True
                codec.flush_buffers()  # or the frames that it holds back would follow the lapse
            elif packet.is_keyframe:
                is_behind = False
            if self.is_live and self.arrival - self._last_whole > MAX_BLIND_SECONDS:
                cause = f"no whole picture came for {MAX_BLIND_SECONDS} seconds"
                raise VideoError(f"{stream.container.name}: {cause}")
            if not is_behind:
                try:
                    yield from codec.decode(packet)
                except av.FFmpegError:
                    self._smeared_until = self._seconds + MAX_SMEAR_SECONDS

    def is_whole(self, frame: av.VideoFrame, seconds: float) -> bool:
        """To be told of every frame. Damage spreads to the next key, or is taken to have faded."""
        self._seconds, self._unseen = seconds, 0
        if frame.is_corrupt:
            self._smeared_until = seconds + MAX_SMEAR_SECONDS
        elif frame.key_frame:
            self._smeared_until = -math.inf
            if self.ring:
                self.ring.size = frame.width, frame.height
        if is_whole := seconds >= self._smeared_until:
            self._last_whole = self.arrival
        return is_whole

    def along(
        self, video: Video, pictures: Iterator[tuple[int, Picture]]
    ) -> Iterator[tuple[int, Picture]]:
        """Passes a file's numbered pictures on, and keeps the ring in step with them."""
        if not (self._records and isinstance(video, PyAVVideo)):
            yield from pictures
            return
        index, added = video._index, 0
        with open_stream(video.path, by_table=index.by_table) as (container, stream):
            self.ring, packets, reached = Ring(stream), packets_of(container, stream), 0
            for number, picture in pictures:
                for frame in range(reached, reached := number + 1):
                    while added <= index.frame_packets[frame] and (packet := next(packets, None)):
                        self.ring.add(packet, float(index.times[frame]))
                        added += 1
                yield number, picture

    def _next(self) -> av.Packet | None:
        asked = monotonic()
        while not self._stop.is_set():
            try:
                self.arrival, item = self._arrivals.get(timeout=POLL_SECONDS)
            except Empty:
                if monotonic() > asked + connection.TIMEOUT_SECONDS:
                    raise TimeoutError from None
                continue
            try:
                if isinstance(item, Exception):
                    raise item
                return item
            finally:
                del item  # or a circle through the traceback would keep the decoder's memory
        return None

    def _read(self, container: InputContainer, packets: Iterator[av.Packet]) -> None:
        arrivals, done = self._arrivals, self._done
        with container:
            try:
                for packet in packets:
                    arrivals.put((monotonic(), packet))
                    while arrivals.qsize() > MAX_PACKETS and not done.wait(POLL_SECONDS):
                        pass
                    if done.is_set():
                        break
                arrivals.put((monotonic(), None))
            except Exception as error:  # raised again in the thread that decodes
                arrivals.put((monotonic(), error.with_traceback(None)))
            done.wait()
            while not arrivals.empty():  # each packet holds on to the decoder
                arrivals.get()
