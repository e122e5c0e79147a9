"""Saves each event's video in a folder of limited size, from a thread of its own."""

import re
import threading
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from secrets import token_hex

from tsm.config import require_within
from tsm.errors import TSMError
from tsm.files import locked, new_file, writing
from tsm.inference.watch.tally import Tally
from tsm.video.footage import Coded, Remuxer, Ring

MAX_PRE_ROLL_SECONDS = 60
MAX_CLIP_SECONDS = 600  # so that an event without end does not push all other clips out
MAX_WAITING_BYTES = 256 * 2**20
# More than a container adds, to a file and for each packet.
FILE_BYTES, PACKET_BYTES = 4096, 64

_OWN_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{12}\.(mp4|mkv)")


def new_id() -> str:
    """Of an event, and the name of its clip."""
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{token_hex(6)}"


class Take:
    """One clip in the making. Once it is `done`, `path` is None unless the file is there."""

    def __init__(self, path: Path, ring: Ring, start: float) -> None:
        self.path: Path | None = path
        self.ring, self.next_packet, self.done = ring, ring.number_at(start), threading.Event()
        self.latest, self.is_cut = start + MAX_CLIP_SECONDS, False
        # The writing thread's:
        self.closing, self.bytes, self.is_full = ExitStack(), 0, False
        self.remuxer: Remuxer | None = None


class Clips:
    """The oldest clips make way for new ones. No other file is counted or touched."""

    def __init__(self, folder: Path, gigabytes: float, pre_roll: float) -> None:
        require_within("clips_gb", gigabytes, 1e-6)
        require_within("pre_roll", pre_roll, 0, MAX_PRE_ROLL_SECONDS)
        self.pre_roll, self.failures = pre_roll, Tally("Clips that are lost or cut short")
        self._folder, self._limit, self._lock = folder, gigabytes * 1e9, ExitStack()
        self._jobs: SimpleQueue[tuple[Take, list[Coded] | None] | None] = SimpleQueue()
        self._saved: deque[tuple[Path, int]] = deque()
        self._used = self._queued = self._written = 0
        self._thread = threading.Thread(target=self._run, name="tsm-clips", daemon=True)

    def start(self) -> None:
        new_file(self._folder / f"{new_id()}.mp4", ".mp4", parents=True)
        self._lock.enter_context(locked(self._folder))
        own = [(p.stat(), p) for p in self._folder.iterdir() if _OWN_NAME.fullmatch(p.name)]
        own.sort(key=lambda each: each[0].st_mtime_ns)
        self._saved += ((path, stat.st_size) for stat, path in own)
        self._used = sum(size for _, size in self._saved)
        self._thread.start()

    def begin(self, name: str, ring: Ring, start: float) -> Take:
        return Take(self._folder / f"{name}{ring.suffix}", ring, start - self.pre_roll)

    def extend(self, take: Take, until: float) -> None:
        until = min(until, take.latest)
        if take.is_cut or not (packets := take.ring.packets(take.next_packet, until)):
            return
        if self._queued - self._written > MAX_WAITING_BYTES:
            self._cut(take, "the disk is too slow")
            return
        self._queued, take.next_packet = self._queued + _size(packets), packets[-1].number + 1
        self._jobs.put((take, packets))

    def end(self, take: Take) -> None:
        self._jobs.put((take, None))

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._lock.close()
        self.failures.tell(now=True)

    def _run(self) -> None:
        for take, packets in iter(self._jobs.get, None):
            try:
                with ExitStack() as failing:
                    failing.push(take.closing)  # which removes the unfinished file
                    self._write(take, packets) if packets else self._save(take)
                    failing.pop_all()
            except Exception as error:  # whatever the disk or FFmpeg says, the watch goes on
                self._used, take.bytes, take.path = self._used - take.bytes, 0, None
                self._cut(take, str(error))
            if packets:
                self._written += _size(packets)
            else:
                take.done.set()
            del take, packets  # or they would stay until the next event

    def _write(self, take: Take, packets: list[Coded]) -> None:
        size = _size(packets) + (0 if take.remuxer else FILE_BYTES)
        if not take.path or take.is_full:
            return
        if not self._make_room(size):
            take.is_full = True
            self._cut(take, "those under way fill clips_gb")
            return
        self._used, take.bytes = self._used + size, take.bytes + size
        if not take.remuxer:
            take.remuxer = Remuxer(take.closing.enter_context(writing(take.path)), take.ring)
            take.closing.callback(take.remuxer.close)
        take.remuxer.write(packets)

    def _save(self, take: Take) -> None:
        if not take.path:
            return
        if not take.remuxer:
            raise TSMError("the camera sent no key frame in time")
        take.closing.close()
        self._saved.append((take.path, size := take.path.stat().st_size))
        self._used += size - take.bytes

    def _make_room(self, size: int) -> bool:
        while self._used + size > self._limit and self._saved:
            path, freed = self._saved.popleft()
            self._used -= freed
            path.unlink(missing_ok=True)
        return self._used + size <= self._limit

    def _cut(self, take: Take, cause: str) -> None:
        if not take.is_cut:
            take.is_cut = True
            self.failures.add(cause)


def _size(packets: list[Coded]) -> int:
    return sum(len(packet.data) + PACKET_BYTES for packet in packets)
