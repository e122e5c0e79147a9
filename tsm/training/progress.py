"""Shows progress on stderr."""

import sys
from time import perf_counter

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from tsm.training.distributed import rank

REDRAW_SECONDS = 0.5


def say(message: str) -> None:
    if rank() == 0:
        print(message, file=sys.stderr, flush=True)


class ProgressBar:
    """Counts clips on a terminal, and stays silent in a log."""

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            TextColumn(title, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=console,
            disable=not console.is_terminal or rank() > 0,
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
