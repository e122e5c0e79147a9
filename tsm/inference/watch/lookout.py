"""Turns one camera's probabilities into lines: its events, and its coming and going."""

import math
from time import monotonic, time
from typing import Any, NamedTuple

import numpy as np

from tsm.inference.events import Event
from tsm.inference.stream import Stream
from tsm.inference.watch.cameras import Camera
from tsm.inference.watch.clips import Clips, Take, new_id
from tsm.inference.watch.source import Outage, Step
from tsm.inference.watch.tally import Tally, notify

VERSION = 1

Line = dict[str, Any]


class Report(NamedTuple):
    line: Line
    take: Take | None = None
    """The clip that the line is to name."""


class _Open(NamedTuple):
    id: str
    origin: float
    take: Take | None


class Lookout:
    def __init__(self, camera: Camera, stream: Stream, clips: Clips | None, drops: Tally) -> None:
        self.name, self.stream, self._detector = camera.name, stream, camera.detector
        self._classes, self._clips, self._drops = stream._info.classes, clips, drops
        self.damage = Tally(f"Steps of {self.name} lost to damage")
        self.outage: Outage | None = None
        self._is_online: bool | None = None
        self._open: dict[int, _Open] = {}
        self._latest = self._nothing = np.full(len(self._classes), np.nan)
        self._steps = self._dropped = self._number = 0
        self._time = self._edge = self._origin = self._delay = 0.0
        # How long before the latest slot an event may have started that has yet to count.
        rules = self._detector.rules.values()
        self._doubt = max((rule.shortest + rule.gap for rule in rules), default=0)

    def status(self) -> Line:
        state = {None: "connecting", True: "online", False: "offline"}[self._is_online]
        return {
            "source": self.name,
            "state": state,
            "reason": self.outage.reason if self.outage else None,
            "steps": self._steps,
            "dropped": self._dropped,
            "damaged": self.damage.count,
            "delay": self._delay,
            "events": [self._classes[label] for label in [*self._open]],
        }

    def see(self, step: Step, probabilities: np.ndarray | None) -> list[Report]:
        """A slot ends in the middle of its step's clip, as in `live_series`."""
        self._steps, self._delay = self._steps + 1, monotonic() - step.arrival
        # Afresh at each step, as a camera's clock drifts.
        self._origin = time() - self._delay - step.time if step.is_live else 0.0
        reports = [] if self._is_online else [self._report("online", self._origin + step.time)]
        self._is_online, self.outage, self._time = True, None, step.time
        edge, self._edge = self._edge, max(step.time - self.stream._lag, 0)
        dropped, self._number = step.number - self._number - 1, step.number
        if dropped:
            self._dropped += dropped
            self._drops.add("watch fewer cameras, or use a smaller or a causal model", dropped)
        if probabilities is None:
            self.stream.reset()
            self.damage.add(f"the latest at {step.time:.1f} s of its video")
            probabilities = self._nothing
        self._record(step.time)
        span = self.stream._info.clip_seconds or 0
        start = max(edge, self._edge - span) if dropped else edge
        changes = (
            self._detector.push(edge, start, self._between(probabilities)) if start > edge else []
        )
        self._latest = probabilities
        for kind, event in changes + self._detector.push(start, self._edge, probabilities):
            reports.append(self._begin(event, step) if kind == "start" else self._end(event))
        if self._clips and step.ring:
            step.ring.forget(self._edge - self._doubt - self._clips.pre_roll)
        return reports

    def lose(self, outage: Outage) -> list[Report]:
        reports, at = self.finish(), self._time if outage.is_final else time()
        if self._is_online is not False:
            reports.append(self._report("offline", at, reason=outage.reason))
        else:
            notify(f"{self.name} is still offline: {outage.reason}")
        self._is_online, self.outage, self._edge = False, outage, 0.0
        self._latest = self._nothing
        self.stream.reset()
        return reports

    def finish(self) -> list[Report]:
        """Ends the events that are open."""
        self._record(math.inf)
        return [self._end(event) for _, event in self._detector.finish()]

    def _between(self, probabilities: np.ndarray) -> np.ndarray:
        """For dropped steps: what holds before and after them goes on, and is not told twice."""
        if self._detector._exclusive and self._latest.argmax() != probabilities.argmax():
            return self._nothing  # or a runner-up of both might win
        return np.minimum(self._latest, probabilities)

    def _record(self, until: float) -> None:
        for _, _, take in self._open.values():
            if self._clips and take:
                self._clips.extend(take, until)

    def _begin(self, event: Event, step: Step) -> Report:
        name, take = new_id(), None
        if self._clips and step.ring:
            self._clips.extend(take := self._clips.begin(name, step.ring, event.start), step.time)
        self._open[event.label] = _Open(name, self._origin, take)
        return self._report("start", self._origin + event.start, **self._facts(name, event))

    def _end(self, event: Event) -> Report:
        name, origin, take = self._open.pop(event.label)
        facts = self._facts(name, event) | {"start": round(origin + event.start, 3)}
        if self._clips:
            facts["clip"] = None
            if take:
                self._clips.end(take)
        return self._report("end", origin + event.end, **facts)._replace(take=take)

    def _facts(self, name: str, event: Event) -> Line:
        return {"id": name, "label": self._classes[event.label], "confidence": event.confidence}

    def _report(self, kind: str, at: float, **facts: Any) -> Report:
        line = {"version": VERSION, "source": self.name, "type": kind, "time": round(at, 3)}
        return Report(line | facts)
