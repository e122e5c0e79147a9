"""Turns signals, lack of memory and too small a batch into orderly ends."""

import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tsm.data.workers import STOP_SIGNALS
from tsm.errors import Stopped, TSMError
from tsm.progress import say


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yields a check that raises `Stopped` after a signal to stop. A second Ctrl-C aborts."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        if received:
            raise Stopped(received[0])

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # nohup
                handlers.callback(signal.signal, number, signal.signal(number, note))
        yield check


@contextmanager
def resumable(out: Path) -> Iterator[None]:
    """For a loop that has saved its checkpoint when it raises `Stopped`."""
    try:
        yield
    except Stopped as stop:
        say(f"Saved a checkpoint. To go on, add: --resume --out {out}")
        raise stop.as_exit() from None


@contextmanager
def explaining_batch_norm() -> Iterator[None]:
    """Pooling in time and space can leave one value of a lone clip. Both kinds of layer say so."""
    try:
        yield
    except ValueError as error:
        if not re.search("more than (1|one) value", str(error)):
            raise
        raise TSMError(
            "a batch shrinks to one value a channel inside the model, and BatchNorm needs more; "
            "raise train.batch_size, model.num_segments or data.size"
        ) from None
