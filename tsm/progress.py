"""Shows progress on stderr."""

import errno
import os
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from tsm.distributed import rank

REDRAW_SECONDS = 0.5
NAMED = 10


class _Stderr:
    """Falls silent once its terminal or its pipe is gone, which must not cost a run its work."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=self._stream, flush=True)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def say(message: str) -> None:
    if rank() == 0:
        _Stderr().write(f"{message}\n")


def some(names: Sequence[str]) -> str:
    """As many of the names as suit a message."""
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return ", ".join(names[:NAMED]) + more


class ProgressBar:
    """Counts clips on a terminal, and stays silent in a log."""

    def __init__(self, title: str, total: int, done: int = 0, shown: bool = True) -> None:
        console = Console(file=cast(TextIO, _Stderr()))
        self._bar = Progress(
            TextColumn(title, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=console,
            disable=not (shown and console.is_terminal) or rank() > 0,
            transient=True,
            redirect_stdout=False,
            # A drawing thread could hold a lock at the moment that the workers are forked.
            auto_refresh=False,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._started = self._drawn = perf_counter()
        self.clips = self._done_before = done

    def __enter__(self) -> "ProgressBar":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def clips_per_second(self) -> float:
        return (self.clips - self._done_before) / (perf_counter() - self._started)

    def advance(self, clips: int, loss_sum: Tensor | None = None) -> None:
        """Reads `loss_sum` only to redraw, because that waits for the GPU."""
        self.clips += clips
        if self._bar.disable or perf_counter() - self._drawn < REDRAW_SECONDS:
            return
        loss = "" if loss_sum is None else f"loss {loss_sum.item() / self.clips:.3f}, "
        status = f"{loss}{self.clips_per_second:.1f} clips/s"
        self._bar.update(self._task, completed=self.clips, description=status, refresh=True)
        self._drawn = perf_counter()
