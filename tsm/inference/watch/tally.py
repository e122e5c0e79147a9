"""Counts what goes wrong again and again, and says so without flooding a log."""

import math
import threading
from contextlib import suppress
from time import monotonic

from tsm.progress import say

QUIET_SECONDS = 60


def notify(message: str) -> None:
    with suppress(OSError):  # a log on a full disk must not end the thread that has a notice
        say(message)


class Tally:
    """Says the first at once, and then the total at most once a minute."""

    def __init__(self, what: str) -> None:
        self.count = self._said = 0
        self._what, self._cause, self._said_at = what, "", -math.inf
        self._lock = threading.Lock()

    def add(self, cause: str, count: int = 1) -> None:
        with self._lock:
            self.count, self._cause = self.count + count, cause
        self.tell()

    def tell(self, now: bool = False) -> None:
        """To be called from time to time, and with `now` at the end."""
        with self._lock:
            if self.count == self._said or not (now or monotonic() > self._said_at + QUIET_SECONDS):
                return
            self._said, self._said_at = self.count, monotonic()
            message = f"{self._what}: {self.count} so far; {self._cause}."
        notify(message)
