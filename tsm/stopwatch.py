"""Accounts for the whole wall time of a job, by what it was spent on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import TypeVar

START_UP, WAITING = "start-up", "waiting for data"

Item = TypeVar("Item")


class Stopwatch:
    """Each moment counts for one phase: the innermost, or else the start-up."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._phase, self._since = START_UP, perf_counter()

    def seconds(self) -> dict[str, float]:
        self.switch(self._phase)
        return dict(self._seconds)

    def switch(self, name: str) -> str:
        """Returns the phase that ends."""
        ended, now = self._phase, perf_counter()
        self._seconds[ended] += now - self._since
        self._phase, self._since = name, now
        return ended

    def move(self, seconds: float, source: str, target: str) -> None:
        self._seconds[source] -= seconds
        self._seconds[target] += seconds


_RUNNING: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def timing() -> Iterator[Stopwatch]:
    """The stopwatch that is running, or else a new one."""
    token = _RUNNING.set(stopwatch := _RUNNING.get() or Stopwatch())
    try:
        yield stopwatch
    finally:
        _RUNNING.reset(token)


@contextmanager
def phase(name: str) -> Iterator[None]:
    with timing() as stopwatch:
        outer = stopwatch.switch(name)
        try:
            yield
        finally:
            stopwatch.switch(outer)


def waited_for(batches: Iterable[Item]) -> Iterator[Item]:
    """For a consumer whose device is idle whenever it asks for more."""
    remaining = iter(batches)
    while True:
        with phase(WAITING):
            batch = next(remaining, None)
        if batch is None:
            return
        yield batch


def describe_seconds(seconds: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {spent:.1f}" for name, spent in seconds.items())
    return f"Took {sum(seconds.values()):.1f} s: {parts}"
