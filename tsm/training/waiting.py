"""Measures how long the device stands idle for want of a batch."""

from collections import deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, TypeVar

import torch

from tsm.progress import say

TOLERATED_SHARE = 0.2
# Long enough to judge by, without waiting for the end of an epoch of hours.
JUDGE_AFTER_SECONDS = 60

Item = TypeVar("Item")


class WaitMeter:
    """Gives `advice` once, if the device waits for over the tolerated share of its time.

    On CUDA the host may block while the GPU still has queued work, so events do the timing.
    """

    def __init__(self, device: torch.device, advice: str) -> None:
        self._device, self._advice = device, advice
        self._warm = False
        self.share = 0.0
        """Of the last `watch` that came to its end."""

    def watch(self, batches: Iterable[Item]) -> Iterator[Item]:
        gaps: deque[tuple[Any, Any]] = deque()
        waited, began = 0.0, perf_counter()
        start = asked = self._mark()
        for batch in batches:
            if self._warm:
                gaps.append((asked, self._mark()))
            while gaps and _has_passed(gaps[0][1]):
                waited += _seconds(*gaps.popleft())
            if (elapsed := perf_counter() - began) > JUDGE_AFTER_SECONDS:
                self._judge(waited / elapsed)
            yield batch
            asked = self._mark()
            if not self._warm:  # The first step starts the workers and compiles the kernels.
                self._warm, start, began = True, asked, perf_counter()
        total = _seconds(start, asked)
        self.share = (waited + sum(_seconds(*gap) for gap in gaps)) / total if total else 0.0
        self._judge(self.share)

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return perf_counter()
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def _judge(self, share: float) -> None:
        if self._advice and share > TOLERATED_SHARE:
            say(f"Training waits for data {share:.0%} of the time. {self._advice}")
            self._advice = ""


def _has_passed(mark: Any) -> bool:
    return isinstance(mark, float) or mark.query()


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
