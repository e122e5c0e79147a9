"""Thins out frames as they come."""

import math
from numbers import Real

from tsm.config import require

# Times are often rounded to milliseconds.
_TOLERANCE = 1e-3


class Pace:
    """Lets one frame through every `interval` seconds on average, without looking ahead."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._latest = self._due = -math.inf

    def admits(self, time: float) -> bool:
        is_later = isinstance(time, Real) and math.isfinite(time) and time >= self._latest
        require(is_later, "time", time, "in seconds, and never go back without a reset()")
        self._latest = time
        if time < self._due - _TOLERANCE:
            return False
        # After a gap it starts afresh, instead of catching up with a burst.
        self._due = (self._due if time < self._due + self._interval else time) + self._interval
        return True
