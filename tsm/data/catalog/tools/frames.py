"""Turns the frames that a tool counted into seconds."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tsm.data.catalog.intervals import Length
from tsm.data.catalog.tools.recording import Recording
from tsm.errors import ArgumentError

log = logging.getLogger(__name__)

ASSUMED_RATE = 30.0
SAME_RATE = 0.01  # so that 23.976 passes for 24
Named = Sequence[tuple[str, Recording]]


def by_own_frames(named: Named, lengths: Mapping[str, Length], rate: float | None) -> None:
    """For a tool that steps through the video's frames, whenever they appear."""
    absent, partly = [], []
    for name, recording in named:
        if length := lengths.get(name):
            _convert(recording, partial(_time_of, length))
            shown = recording.labelled_frames
            if shown and (length.frames - len(shown)) * length.period > 1:
                partly.append((name, shown[0], shown[-1], length.frames))
        else:
            _convert(recording, partial(_at_rate, rate or ASSUMED_RATE))
            absent += [name] * bool(recording.intervals)
    if absent and rate is None:
        log.warning(
            "Assuming %g frames a second for %d video(s) that cannot be read, such as %s; "
            "--data.frame_rate gives another rate.",
            *(ASSUMED_RATE, len(absent), absent[0]),
        )
    if partly:
        log.warning(
            "%d task(s) cover only a part of their video, as in %s with frames %d to %d of %d. "
            "What no task covers counts as time in which nothing happens.",
            *(len(partly), *partly[0]),
        )


def by_set_rate(
    named: Named, lengths: Mapping[str, Length], rate: float | None, default: float
) -> None:
    """For a tool that counts at a rate of its own, which is `default` unless it was set."""
    unsure = [n for n, r in named if not r.frame_rate and any(i.in_frames for i in r.intervals)]
    if unsure and rate is None:
        rates = {name: 1 / lengths[name].period for name in unsure if name in lengths}
        if odd := next((n for n, own in rates.items() if abs(own / default - 1) > SAME_RATE), None):
            raise ArgumentError(
                f"{odd} runs at {rates[odd]:.5g} frames a second, but the labels are counted at "
                f"{default:g} unless the labelling configuration sets frameRate, and the export "
                f"does not say. Give that rate: --data.frame_rate {default:g} if it is not set, "
                f"or such as --data.frame_rate {rates[odd]:.5g}"
            )
        log.warning(
            "Assuming that the labels are counted at %g frames a second, %s; if the labelling "
            "configuration sets frameRate, give it as --data.frame_rate.",
            *(default, "as the videos run" if rates else "which is the tool's default"),
        )
    for _, recording in named:
        _convert(recording, partial(_at_rate, rate or recording.frame_rate or default))


def _convert(recording: Recording, seconds_of: Callable[[float], float]) -> None:
    recording.intervals = [
        i._replace(start=seconds_of(i.start), end=seconds_of(i.end)) if i.in_frames else i
        for i in recording.intervals
    ]


def _at_rate(rate: float, frame: float) -> float:
    return frame / rate


def _time_of(length: Length, frame: float) -> float:
    if length.times is not None and 0 <= frame < length.frames:
        return float(length.times[int(frame)])
    return length.seconds + (frame - length.frames) * length.period
