"""Cuts windows out of recordings, and gives each the classes of the events in it."""

import math
from collections.abc import Sequence

import numpy as np

from tsm.config import DataConfig
from tsm.data.batch import Label
from tsm.data.recordings import Recording, window_of
from tsm.errors import TSMError

# A class holds if it covers this share of a window, or this share of its event lies inside. It is
# absent up to the lower share, and in doubt between the two.
SURE, ABSENT = 2 / 3, 1 / 3
MAX_WINDOWS_AN_EVENT = 8
MAX_BACKGROUND = 15  # times the events' windows, however long the recordings are
MIN_SCORED_BACKGROUND = 200
TRIES = 10
TEMPO = 1.25  # a drawn window is up to this many times longer or shorter, as people's pace differs

Window = tuple[Recording, float, float, Label]


class Labeller:
    """Of one recording's windows. `config` is settled."""

    def __init__(self, recording: Recording, classes: Sequence[str], config: DataConfig) -> None:
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        self.recording, self._classes, self._config = recording, len(classes), config
        self._background = numbers.get(config.background)
        self.labels = np.array([numbers[event.label] for event in recording.events], int)
        self.starts, self.ends = np.reshape([event[2:] for event in recording.events], (-1, 2)).T
        self.length = min(window_of(config), recording.end - recording.start)

    def label(self, start: float) -> Label | None:
        """None if it is in doubt, or is background and that is no class."""
        overlaps = (self.ends.clip(max=start + self.length) - self.starts.clip(start)).clip(0)
        inside = np.zeros(self._classes)
        np.maximum.at(inside, self.labels, overlaps / (self.ends - self.starts))
        shares = inside.clip(np.bincount(self.labels, overlaps, self._classes) / self.length)
        holds, is_absent = shares >= SURE - 1e-9, shares <= ABSENT + 1e-9
        if self._config.multi_label:
            return np.where(holds | is_absent, holds, np.nan).astype(np.float32)
        if holds.sum() > 1:  # a short event within a long one would otherwise never be seen
            holds = inside >= SURE
        if holds.sum() == 1:
            return int(holds.argmax())
        return self._background if is_absent.all() else None

    def starts_around(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """`[N, 2]`: ranges of a window's start, moved into the recording."""
        _, _, start, end, _ = self.recording
        return np.stack([first, last], 1).clip(start, max(end - self.length, start))

    def event_starts(self) -> np.ndarray:
        needed = SURE * (self.ends - self.starts).clip(max=self.length)
        return self.starts_around(self.starts + needed - self.length, self.ends - needed)

    def background_starts(self) -> np.ndarray:
        """A window may reach a little into the events on either side."""
        (_, _, start, end, _), order = self.recording, self.starts.argsort()
        reach = ABSENT * (self.ends - self.starts)[order].clip(max=self.length)
        first = np.maximum.accumulate(np.r_[start, self.ends[order] - reach])
        last = np.r_[self.starts[order] + reach, end] - self.length
        return self.starts_around(first, last)[first <= last + 1e-9]


def has_background(recordings: Sequence[Recording], config: DataConfig) -> bool:
    """Labels that cover all the time leave nothing to learn it from."""
    classes = [*{str(event.label) for recording in recordings for event in recording.events}]
    return any(len(Labeller(r, classes, config).background_starts()) for r in recordings)


def tiles(
    recordings: Sequence[Recording], classes: Sequence[str], config: DataConfig
) -> list[Window]:
    """The windows to score: half a window apart, and thinned where there is much background."""
    active: list[Window] = []
    idle: list[Window] = []
    for recording in recordings:
        labeller = Labeller(recording, classes, config)
        room, length = recording.end - recording.start - labeller.length, labeller.length
        for start in (recording.start + np.linspace(0, room, int(2 * room / length) + 1)).tolist():
            if (label := labeller.label(start)) is not None:
                is_idle = (
                    classes[label] == config.background
                    if isinstance(label, int)
                    else not np.nansum(label)
                )
                (idle if is_idle else active).append((recording, start, start + length, label))
    stride = math.ceil(len(idle) / max(2 * len(active), MIN_SCORED_BACKGROUND))
    return sorted(active + idle[:: stride or 1], key=lambda window: (window[0].name, window[1]))


class Draws:
    """An epoch's windows. Each has a fixed class, and a place that is drawn afresh.

    The classes get equal shares, and the background up to half.
    """

    def __init__(
        self, recordings: Sequence[Recording], classes: Sequence[str], config: DataConfig
    ) -> None:
        self._labellers = labellers = [Labeller(r, classes, config) for r in recordings]
        background = [*classes, config.background].index(config.background)
        parts = []  # rows of a recording's number, a class, a range of starts, and a weight
        for number, each in enumerate(labellers):
            windows = ((each.ends - each.starts) / each.length).clip(1, MAX_WINDOWS_AN_EVENT)
            parts.append(_rows(number, each.labels, each.event_starts(), windows))
        events = np.concatenate(parts)
        if not len(events):
            raise TSMError("no event lies within a training recording; times must be seconds")
        if config.multi_label or config.background in classes:
            for number, each in enumerate(labellers):
                windows = np.ptp(starts := each.background_starts(), 1) / each.length + ABSENT
                parts.append(_rows(number, background, starts, windows))
        rows = np.concatenate(parts)
        self._places = {int(label): rows[rows[:, 1] == label] for label in np.unique(rows[:, 1])}
        self._odds = {label: places[:, 4].cumsum() for label, places in self._places.items()}

        present, active = np.unique(events[:, 1]).astype(int), events[:, 4].sum()
        idle = min(rows[len(events) :, 4].sum(), MAX_BACKGROUND * active)
        total = max(active + idle, len(self._places))
        share = idle and min(max(idle / total, 1 / len(self._places)), 1 / 2)
        each_class = math.ceil(total * (1 - share) / len(present))
        self.labels = [
            *present.repeat(each_class).tolist(),
            *[background] * math.ceil(total * share),
        ]
        """For each window. In multi-label data the background comes after the last class."""

    def draw(self, index: int, rng: np.random.Generator) -> Window:
        """It tries for a place where no other event puts the class in doubt."""
        wanted = self.labels[index]
        for _ in range(TRIES):
            odds = self._odds[wanted]
            number, _, first, last, _ = self._places[wanted][
                odds.searchsorted(odds[-1] * rng.random())
            ]
            labeller, start = self._labellers[int(number)], float(rng.uniform(first, last))
            label = labeller.label(start)
            if isinstance(label, np.ndarray) or label == wanted:
                break
        label = label if isinstance(label, np.ndarray) else wanted
        recording, half = labeller.recording, labeller.length / 2
        middle, reach = start + half, half * TEMPO ** rng.uniform(-1, 1)
        reach = min(reach, middle - recording.start, recording.end - middle)
        return recording, middle - reach, middle + reach, label


def _rows(
    number: int, labels: int | np.ndarray, starts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    return np.column_stack(np.broadcast_arrays(number, labels, *starts.T, weights))
