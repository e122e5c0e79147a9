"""Turns probabilities over time into events, for timelines, scores and cameras alike."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tsm.checkpoints.model_file import ModelInfo
from tsm.checkpoints.thresholds import Mode, Rule, usual_rule

_ROUNDING = 1e-6  # seconds


@dataclass
class Event:
    label: int
    start: float
    end: float
    alarm: float | None = None
    """When it had lasted long enough to count."""
    total: float = 0.0
    slots: int = 0

    @property
    def confidence(self) -> float:
        """The mean probability, without the lapses."""
        return self.total / self.slots


Change = tuple[Literal["start", "end"], Event]


class Tracker:
    """The state machine of one class. A slot that it is not told of counts as one below the end."""

    def __init__(self, label: int, rule: Rule) -> None:
        self._label, self._rule = label, rule
        self.event: Event | None = None

    def push(self, start: float, end: float, probability: float) -> Iterator[Change]:
        rule = self._rule
        yield from self.wait_until(start)
        if probability >= (rule.end if self.event else rule.start):
            self.event = event = self.event or Event(self._label, start, end)
            event.end, event.total, event.slots = end, event.total + probability, event.slots + 1
            if event.alarm is None and end - event.start > max(rule.shortest - _ROUNDING, 0):
                event.alarm = end
                yield "start", event
        else:
            yield from self.wait_until(end)

    def wait_until(self, time: float) -> Iterator[Change]:
        if (event := self.event) and time - event.end > self._rule.gap + _ROUNDING:
            self.event = None
            if event.alarm is not None:
                yield "end", event


class Detector:
    """Has a rule for each class that makes events. If `exclusive`, only the likeliest can hold."""

    def __init__(self, rules: dict[int, Rule], exclusive: bool = False) -> None:
        self.rules, self._exclusive = rules, exclusive
        self._trackers = {label: Tracker(label, rule) for label, rule in rules.items()}

    @classmethod
    def of(cls, info: ModelInfo, mode: Mode, threshold: float = 0.0) -> "Detector":
        """A `threshold` above 0 takes the place of those at which the model's events start."""
        rules = info.thresholds.get(mode)
        exclusive = not (rules or info.multi_label or info.from_recordings)
        default = Rule(start=0, end=0) if exclusive else usual_rule(info.clip_seconds or 0)
        rules = rules or [default] * len(info.classes)
        events = {n: rules[n] for n, name in enumerate(info.classes) if name != info.background}
        return cls(events, exclusive).at(threshold) if threshold else cls(events, exclusive)

    def at(self, threshold: float) -> "Detector":
        return self.with_rules({n: rule.at(threshold) for n, rule in self.rules.items()})

    def with_rules(self, rules: dict[int, Rule]) -> "Detector":
        return Detector(self.rules | rules, self._exclusive)

    def push(self, start: float, end: float, probabilities: np.ndarray) -> list[Change]:
        """Slots come in order. NaN, where a recording is damaged, is below every threshold."""
        row = self._contenders(probabilities).tolist()
        return [
            change
            for label, tracker in self._trackers.items()
            if tracker.event or row[label] >= self.rules[label].start
            for change in tracker.push(start, end, row[label])
        ]

    def finish(self) -> list[Change]:
        """Ends the events that are open."""
        return [change for each in self._trackers.values() for change in each.wait_until(np.inf)]

    def follow(self, edges: np.ndarray, rows: Iterable[np.ndarray]) -> list[Event]:
        """The events of a series that is too long to hold, by their start."""
        slots = zip(edges[:-1].tolist(), edges[1:].tolist(), rows, strict=True)
        return _ended([*(change for slot in slots for change in self.push(*slot)), *self.finish()])

    def find(self, edges: np.ndarray, probabilities: np.ndarray) -> list[Event]:
        """As `follow`, but it passes over the slots in which nothing can happen."""
        changes: list[Change] = []
        probabilities = self._contenders(probabilities)
        for label, rule in self.rules.items():
            tracker, column = Tracker(label, rule), probabilities[:, label].astype(float)
            slots = np.flatnonzero(column >= rule.end)
            for slot in np.stack([edges[slots], edges[slots + 1], column[slots]], 1).tolist():
                changes += tracker.push(*slot)
            changes += tracker.wait_until(np.inf)
        return _ended(changes)

    def _contenders(self, probabilities: np.ndarray) -> np.ndarray:
        if not self._exclusive:
            return probabilities
        wins = probabilities.argmax(-1, keepdims=True) == np.arange(probabilities.shape[-1])
        return np.where(wins, probabilities, np.nan)


def _ended(changes: Iterable[Change]) -> list[Event]:
    events = (event for kind, event in changes if kind == "end")
    return sorted(events, key=lambda event: (event.start, event.label))
