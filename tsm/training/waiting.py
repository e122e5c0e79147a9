"""Measures how long the device stands idle for want of a batch."""

from collections import deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, TypeVar

import torch

from tsm.progress import say
from tsm.stopwatch import START_UP, WAITING, Stopwatch

TOLERATED_SHARE = 0.2
TOLERATED_SECONDS = 5  # which starting the workers may take
JUDGE_STEPS = 10
TRAINING, VALIDATION = "training", "validation"

Item = TypeVar("Item")


class WaitMeter:
    """Gives `advice` once, if the device waits for over the tolerated share of the epochs' time.

    On CUDA the host may block while the GPU still has queued work, so events do the timing.
    """

    def __init__(self, device: torch.device, stopwatch: Stopwatch, advice: str) -> None:
        self._device, self._stopwatch, self._advice = device, stopwatch, advice
        self._is_first = True

    def watch(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Within the phase of training. The first step of all counts as start-up: it compiles."""
        gaps: deque[tuple[Any, Any]] = deque()
        asked = self._mark()
        for number, batch in enumerate(batches, 1):
            gaps.append((asked, given := self._mark()))
            while gaps and _has_passed(gaps[0][1]):
                self._stopwatch.move(_seconds(*gaps.popleft()), TRAINING, WAITING)
            if number % JUDGE_STEPS == 0:
                self.judge()
            yield batch
            asked = self._mark()
            if self._is_first:
                self._stopwatch.move(_seconds(given, asked), TRAINING, START_UP)
                self._is_first = False
        self._stopwatch.move(sum(_seconds(*gap) for gap in gaps), TRAINING, WAITING)

    def judge(self) -> None:
        """Validation counts too: while it waits, the loader of training runs ahead."""
        seconds = self._stopwatch.seconds()
        waited, *worked = (seconds.get(name, 0) for name in (WAITING, TRAINING, VALIDATION))
        if self._advice and waited > max(
            TOLERATED_SHARE * (waited + sum(worked)), TOLERATED_SECONDS
        ):
            share = waited / (waited + sum(worked))
            say(f"Training waits for data {share:.0%} of the time. {self._advice}")
            self._advice = ""

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return perf_counter()
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )


def _has_passed(mark: Any) -> bool:
    return isinstance(mark, float) or mark.query()


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
