"""Shares one video out among threads, which works as decoding hardly needs the interpreter."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from queue import SimpleQueue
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
    # Ctrl-C may strike at any line, and would leave a Queue or a Semaphore halfway through a call.
    jobs: SimpleQueue[Any] = SimpleQueue()
    started: deque[tuple[SimpleQueue[Any], SimpleQueue[None]]] = deque()
    waiting, servers = iter(items), []

    def serve() -> None:
        with reader() as own:
            for item, results, room in iter(jobs.get, None):
                try:
                    for sent, result in enumerate(() if stop.is_set() else work(own, item)):
                        if 0 < ahead <= sent:
                            room.get()
                        if stop.is_set():
                            break
                        results.put(result)
                except Exception as error:  # raised again in the thread that takes the results
                    results.put(error)
                results.put(None)

    def start(count: int) -> None:
        for item in islice(waiting, count):
            started.append((SimpleQueue(), SimpleQueue()))
            jobs.put((item, *started[-1]))

    try:
        # With spare items, a thread that ends early need not wait for those before it.
        start(threads + threads // 2)
        for _ in range(threads):
            (server := threading.Thread(target=serve, daemon=True)).start()
            servers.append(server)
        while started:
            results, room = started[0]
            for result in iter(results.get, None):
                if isinstance(result, Exception):
                    raise result
                room.put(None)
                yield result
            started.popleft()
            start(1)
    finally:
        stop.set()
        for _, room in started:
            room.put(None)
        for _ in range(threads):
            jobs.put(None)
        for server in () if sys.is_finalizing() else servers:
            if server is not threading.current_thread():  # any thread may collect a generator
                server.join()
