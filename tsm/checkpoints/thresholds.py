"""When a class's probability counts as an event, which a model file stores."""

from dataclasses import astuple, dataclass, replace
from typing import Literal

from tsm.config import require
from tsm.data.preprocessing import are_numbers

Mode = Literal["recorded", "live"]


@dataclass(frozen=True, kw_only=True)
class Rule:
    start: float
    """The probability at which an event starts."""
    end: float
    """It goes on while the probability is at least this."""
    shortest: float = 0.0
    """The seconds that it must last."""
    gap: float = 0.0
    """The longest lapse, in seconds, that does not end it."""

    def __post_init__(self) -> None:
        values = astuple(self)
        is_sound = are_numbers(values) and min(values) >= 0 and self.end <= self.start
        require(is_sound, "thresholds", self, "not negative, with an end of at most the start")

    def at(self, start: float) -> "Rule":
        """With another threshold to start, and that to end in proportion."""
        return replace(self, start=start, end=start * (self.end / self.start if self.start else 1))


def usual_rule(clip_seconds: float) -> Rule:
    return Rule(start=0.5, end=0.375, shortest=clip_seconds / 4, gap=clip_seconds / 4)
