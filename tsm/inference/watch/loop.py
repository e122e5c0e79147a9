"""The thread that steps whichever cameras are due, and sends their lines out in order."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from queue import SimpleQueue

from tsm.checkpoints.model_file import ModelInfo
from tsm.errors import VideoError
from tsm.inference.engine import Engine
from tsm.inference.stream import Stream
from tsm.inference.watch.cameras import Camera
from tsm.inference.watch.clips import Clips
from tsm.inference.watch.lookout import Line, Lookout, Report
from tsm.inference.watch.source import FILE_ENDED, Outage, Source, Step
from tsm.inference.watch.stepper import Stepper
from tsm.inference.watch.tally import Tally
from tsm.inference.watch.webhook import Webhook

POLL_SECONDS = 0.05
GATHER_SECONDS = 0.02
MAX_CLIP_WAIT_SECONDS = PARTING_SECONDS = 1


class Loop:
    """Puts its lines into `lines`, then the error that ended it if any, and then None."""

    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        cameras: Sequence[Camera],
        webhook: Webhook | None,
        clips: Clips | None,
    ) -> None:
        self.lines: SimpleQueue[Line | Exception | None] = SimpleQueue()
        self.is_stopping = False  # no Event, whose lock a signal's handler must not wait for
        self._stepper, self._webhook, self._clips = Stepper(engine, info), webhook, clips
        self._news, self._stop = threading.Event(), threading.Event()
        drops = Tally("Steps dropped to keep up")
        self.lookouts = [Lookout(camera, Stream(engine, info), clips, drops) for camera in cameras]
        interval = self.lookouts[0].stream.interval
        self.sources = [Source(c, interval, bool(clips), self._news, self._stop) for c in cameras]
        self._turns = dict(zip(self.sources, self.lookouts, strict=True))
        self._tallies = [drops, *(lookout.damage for lookout in self.lookouts)]
        self._tallies += [webhook.undelivered] if webhook else []
        self._tallies += [clips.failures] if clips else []
        self._outbox: deque[tuple[float, Report]] = deque()
        self._ending = ExitStack()
        self.thread = threading.Thread(target=self._run, name="tsm-watch", daemon=True)

    def start(self) -> None:
        self._stepper.warm_up(len(self.sources))
        with ExitStack() as ending:  # which unwinds from the last line to the first
            ending.callback(self._tell, now=True)
            if self._webhook:
                self._webhook.start()
                ending.callback(self._webhook.close, lambda: self.is_stopping)
            ending.callback(self._send)
            if self._clips:
                self._clips.start()
                ending.callback(self._clips.close)
            ending.callback(self._finish)
            for source in self.sources:
                source.thread.start()
            self._ending = ending.pop_all()
        self.thread.start()

    def _run(self) -> None:
        try:
            with self._ending:
                told = time.monotonic()
                while self._turns and not self.is_stopping:
                    self._round()
                    self._send()
                    if time.monotonic() > told + 1:
                        told = time.monotonic()
                        self._tell()
            for lookout in () if self._turns else self.lookouts:
                if lookout.outage and lookout.outage.reason != FILE_ENDED:
                    raise VideoError(f"{lookout.name}: {lookout.outage.reason}")
        except Exception as error:  # raised again in the thread that takes the lines
            self.lines.put(error)
        finally:
            self.lines.put(None)

    def _round(self) -> None:
        """One batch, of the sources whose last turn is longest ago."""
        self._news.clear()
        due = list(islice((source for source in self._turns if source.waiting), self._stepper.most))
        if not due:
            if self._news.wait(POLL_SECONDS) and not any(s.is_recording for s in self._turns):
                time.sleep(GATHER_SECONDS)  # a batch costs the host hardly more than one step
            return
        steps: list[tuple[Lookout, Step]] = []
        for source in due:
            lookout, item = self._turns.pop(source), source.take()
            if isinstance(item, Outage):
                self._queue(lookout.lose(item))
            elif item.clip:
                steps.append((lookout, item))
            else:
                self._queue(lookout.see(item, None))
            if not (isinstance(item, Outage) and item.is_final):
                self._turns[source] = lookout
        streams, clips = [each.stream for each, _ in steps], [s.clip for _, s in steps if s.clip]
        for (lookout, step), row in zip(steps, self._stepper(streams, clips), strict=True):
            self._queue(lookout.see(step, row))

    def _queue(self, reports: list[Report]) -> None:
        self._outbox += ((time.monotonic() + MAX_CLIP_WAIT_SECONDS, each) for each in reports)

    def _send(self) -> None:
        """An end waits a little for its clip, so that whoever hears of the file finds it."""
        while self._outbox:
            deadline, (line, take) = self._outbox[0]
            if take:
                if not take.done.is_set() and time.monotonic() < deadline:
                    return
                line["clip"] = take.path and str(take.path)
            self._outbox.popleft()
            if self._webhook:
                self._webhook.post(line)
            self.lines.put(line)

    def _tell(self, now: bool = False) -> None:
        for tally in self._tallies:
            tally.tell(now)

    def _finish(self) -> None:
        """A source that waits for a silent network is left to its time-out."""
        self._stop.set()
        for lookout in self.lookouts:
            self._queue(lookout.finish())
        self._send()
        deadline = time.monotonic() + PARTING_SECONDS
        for source in self.sources:
            if source.thread.is_alive():
                source.thread.join(max(deadline - time.monotonic(), 0))
