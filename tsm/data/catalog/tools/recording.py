"""What a reader of a tool's file yields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

OTHER_VIEWS = "videos shown beside the first"


class Interval(NamedTuple):
    start: float
    """In seconds, or with `in_frames` in frames from 0. The end is not included."""
    end: float
    label: str
    source: str = ""
    """The tier, attribute or control that gave the label, where a file can have several."""
    fault: str = ""
    """Why it is left out."""
    in_frames: bool = False
    is_sequel: bool = False
    """It carries on an interval of the video before."""


@dataclass
class Recording:
    paths: tuple[str, ...]
    """The ways in which the file names the video, from the most exact to the plainest."""
    intervals: list[Interval] = field(default_factory=list)
    subset: str = ""
    seconds: float | None = None
    """Its length, if the file states it."""
    frame_rate: float | None = None
    """The rate at which the tool counted, if the file states it."""
    labelled_frames: range | None = None
    """Those that the tool showed, if the file states them."""
    tiers: frozenset[str] | None = None
    """The sources that it has, be they empty; None if all recordings have the same."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """What else the file says of it, for `data.group_by`."""
    fault: str = ""
    """Why it is left out."""
    is_predicted: bool = False
    """Its intervals are a model's, which nobody has reviewed."""
    passed_over: list[str] = field(default_factory=list)
    """A reason for each other thing that is left out."""


def number(value: Any) -> float:
    """Tools never group digits, so a comma is a spreadsheet's decimal mark."""
    try:
        if math.isfinite(result := float(str(value).replace(",", "."))):
            return result
    except ValueError:
        pass
    raise ValueError(f"{value!r:.60} is not a number")


def if_stated(value: Any) -> float | None:
    """A length or a rate, for which tools have several ways to say that they do not know."""
    return None if value in (None, "", "NA") or number(value) <= 0 else number(value)
