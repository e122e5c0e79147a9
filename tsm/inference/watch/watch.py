"""The caller's end of a watch."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from queue import Empty
from typing import Self

from tsm.checkpoints.model_file import ModelInfo
from tsm.inference.engine import Engine
from tsm.inference.watch.cameras import Camera
from tsm.inference.watch.clips import Clips
from tsm.inference.watch.lookout import Line
from tsm.inference.watch.loop import POLL_SECONDS, Loop
from tsm.inference.watch.webhook import Webhook


class Watch:
    """An iterator of lines. It runs whether or not they are read, until it is closed or dropped.

    Make it with `Recognizer.watch`.
    """

    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        cameras: Sequence[Camera],
        webhook: str | None,
        clips: str | PathLike[str] | None,
        clips_gb: float,
        pre_roll: float,
    ) -> None:
        self._webhook = None if webhook is None else Webhook(webhook)
        folder = None if clips is None else Clips(Path(clips), clips_gb, pre_roll)
        self._loop = Loop(engine, info, cameras, self._webhook, folder)
        self._loop.start()
        weakref.finalize(self, _end, self._loop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Line:
        while True:
            with suppress(Empty):  # a wait without end may be deaf to signals
                line = self._loop.lines.get(timeout=POLL_SECONDS)
                break
        if line is None:
            self._loop.lines.put(None)
            raise StopIteration
        if isinstance(line, Exception):
            raise line
        return line

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def undelivered(self) -> int:
        """The lines that the webhook has not confirmed, and that will not be sent again."""
        return self._webhook.undelivered.count if self._webhook else 0

    def status(self) -> list[Line]:
        """How each source is doing."""
        return [lookout.status() for lookout in self._loop.lookouts]

    def stop(self) -> None:
        """Has the iterator end after the ends of the open events. For any thread or signal."""
        self._loop.is_stopping = True

    def close(self) -> None:
        """Stops, and waits for all its threads. The last lines can still be read."""
        _end(self._loop)
        for source in self._loop.sources:
            source.thread.join()


def _end(loop: Loop) -> None:
    loop.is_stopping = True
    if not threading.current_thread().name.startswith("tsm-"):  # the collector runs in any thread
        loop.thread.join()
