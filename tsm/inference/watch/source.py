"""A camera's thread: it decodes, cuts the views that are due, and connects again for ever."""

import math
import random
import threading
from collections import deque
from contextlib import closing
from time import monotonic
from typing import NamedTuple

from tsm.data.batch import Clip
from tsm.data.plans import cut_views
from tsm.errors import VideoError, masked
from tsm.inference.watch.cameras import Camera
from tsm.video.connection import is_remote
from tsm.video.footage import Ring
from tsm.video.in_memory import on_host
from tsm.video.intake import POLL_SECONDS, Intake
from tsm.video.live import MAX_WAIT_SECONDS, MAX_WAITING, read_source
from tsm.video.pace import Pace

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.5, 30
STEADY_SECONDS = 10  # a connection that has lasted so long is followed by the first pause again
FILE_STEPS_AHEAD = 4
FILE_ENDED = "the recording ended"


class Step(NamedTuple):
    number: int
    """Among those that were due, so a jump tells of dropped ones."""
    time: float
    """In seconds from the connection's first frame."""
    arrival: float
    clip: Clip | None
    """None if the frame is damaged."""
    is_live: bool
    ring: Ring | None


class Outage(NamedTuple):
    reason: str
    is_final: bool


class Source:
    """Sets `news` whenever it has something to `take`. A recording is read once, and waits."""

    def __init__(
        self,
        camera: Camera,
        interval: float,
        records: bool,
        news: threading.Event,
        stop: threading.Event,
    ) -> None:
        self._camera, self._interval, self._records = camera, interval, records
        self._news, self._stop, self._room = news, stop, threading.Condition()
        self.waiting: deque[Step | Outage] = deque()
        self.is_recording = not is_remote(camera.source)
        self._number, self._taken_time, self._taken_at = 0, -math.inf, -math.inf
        self.thread = threading.Thread(target=self._run, name="tsm-source", daemon=True)

    def take(self) -> Step | Outage:
        """The next that waits. Of stale steps, it passes over as much time as they have lost."""
        with self._room:
            item, now = self.waiting.popleft(), monotonic()
            if isinstance(item, Step) and item.is_live:
                resume = self._taken_time + now - max(self._taken_at, item.arrival)
                while (
                    now - item.arrival > MAX_WAIT_SECONDS
                    and item.time < resume
                    and self.waiting
                    and isinstance(later := self.waiting[0], Step)
                ):
                    item = later
                    self.waiting.popleft()
            self._taken_time, self._taken_at = item.time if isinstance(item, Step) else 0, now
            self._room.notify()
            return item

    def _run(self) -> None:
        pause, told, intake = FIRST_PAUSE_SECONDS, None, None
        while True:
            began, number = monotonic(), self._number
            reason = self._attempt(intake := Intake(self._stop, self._records, intake))
            if self._stop.is_set():
                return
            if has_sent := self._number > number:
                pause = FIRST_PAUSE_SECONDS if monotonic() - began > STEADY_SECONDS else pause
            if has_sent or reason != told:
                self._put(Outage(told := reason, self.is_recording))
            # At random, or all the cameras of a recorder would return to it at once.
            if self.is_recording or self._stop.wait(pause * random.uniform(0.5, 1)):
                return
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    def _attempt(self, intake: Intake) -> str:
        """Why the connection ended, without its URL, any part of which may be a secret."""
        source = self._camera.source
        try:
            return self._read(intake)
        except VideoError as error:
            return str(error).split(": ", 1)[-1]
        except Exception as error:  # whatever one camera sends, the others go on
            return masked(f"{type(error).__name__}: {error}".replace(source, "the source"))

    def _read(self, intake: Intake) -> str:
        camera, shape, lapses, latest = self._camera, None, 0, 0.0
        frames = read_source(
            camera.source,
            Pace(self._interval).admits,
            ca_file=camera.ca_file,
            insecure=camera.insecure,
            intake=intake,
        )
        with closing(frames):
            for _, time, pixels in frames:
                self.is_recording, clip = not intake.is_live, None
                if pixels is not None:
                    if pixels.shape != (shape := shape or pixels.shape) and intake.is_live:
                        return f"the picture changed its size to {pixels.shape[1]}x{len(pixels)}"
                    clip = cut_views(on_host(pixels)[None], camera.steps)[0].compact()
                is_after_lapse = intake.lapses > lapses
                self._number += max(round((time - latest) / self._interval) * is_after_lapse, 1)
                lapses, latest = intake.lapses, time
                arrival = intake.arrival if intake.is_live else monotonic()
                self._put(Step(self._number, time, arrival, clip, intake.is_live, intake.ring))
                if self._stop.is_set():
                    break
        return FILE_ENDED

    def _put(self, item: Step | Outage) -> None:
        with self._room:
            if self.is_recording:
                while len(self.waiting) >= FILE_STEPS_AHEAD and not self._stop.is_set():
                    self._room.wait(POLL_SECONDS)
            elif len(self.waiting) >= MAX_WAITING:
                steps = (at for at, each in enumerate(self.waiting) if isinstance(each, Step))
                del self.waiting[next(steps, 0)]
            self.waiting.append(item)
        self._news.set()
