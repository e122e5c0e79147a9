"""Shares one video out among threads, which works as decoding hardly needs the interpreter."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from queue import Queue, SimpleQueue
from typing import Any, TypeVar

Reader = TypeVar("Reader")
Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    work: Callable[[Reader, Item], Iterator[Result]],
    reader: Callable[[], AbstractContextManager[Reader]],
    items: Sequence[Item],
    threads: int,
    ahead: int,
) -> Iterator[Result]:
    """Each item's results in turn, of which `ahead` may wait. A thread keeps its `reader`."""
    stop, threads = threading.Event(), min(threads, len(items))
    jobs: SimpleQueue[Any] = SimpleQueue()

    def serve() -> None:
        with reader() as own:
            for item, results in iter(jobs.get, None):
                try:
                    for result in () if stop.is_set() else work(own, item):
                        results.put(result)
                        if stop.is_set():
                            break
                except Exception as error:  # raised again in the thread that takes the results
                    results.put(error)
                results.put(None)

    def start(item: Item) -> Iterator[Any]:
        results: Queue[Any] = Queue(ahead)
        jobs.put((item, results))
        return iter(results.get, None)

    waiting, servers = map(start, items), []
    # With spare items, a thread that ends early need not wait for those before it.
    started = deque(islice(waiting, threads + threads // 2))
    try:
        for _ in range(threads):
            (server := threading.Thread(target=serve, daemon=True)).start()
            servers.append(server)
        while started:
            for result in started[0]:
                if isinstance(result, Exception):
                    raise result
                yield result
            started.popleft()
            started.extend(islice(waiting, 1))
    finally:
        stop.set()
        for _ in servers:
            jobs.put(None)
        if servers and not sys.is_finalizing():
            for results in started:
                deque(results, maxlen=0)  # a thread that waits for room can then end
            for server in servers:
                server.join()
