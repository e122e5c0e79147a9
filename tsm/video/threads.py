"""Shares one video out among threads, which works as decoding hardly needs the interpreter."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from queue import Queue
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    work: Callable[[Item], Iterator[Result]], items: Iterable[Item], threads: int, ahead: int
) -> Iterator[Result]:
    """Each item's results in turn. `threads` items are under way, each up to `ahead` results."""
    stop = threading.Event()

    def fill(item: Item, results: Queue[Any]) -> None:
        try:
            for result in work(item):
                results.put(result)
                if stop.is_set():
                    break
        except Exception as error:  # raised again in the thread that takes the results
            results.put(error)
        results.put(None)

    def start(item: Item) -> Iterator[Any]:
        results: Queue[Any] = Queue(ahead)
        threading.Thread(target=fill, args=(item, results), daemon=True).start()
        return iter(results.get, None)

    waiting = map(start, items)
    started = deque(islice(waiting, threads))
    try:
        while started:
            for result in started[0]:
                if isinstance(result, Exception):
                    raise result
                yield result
            started.popleft()
            started.extend(islice(waiting, 1))
    finally:
        stop.set()
        for results in () if sys.is_finalizing() else started:
            deque(results, maxlen=0)  # a thread that waits for room can then end
