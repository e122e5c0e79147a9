"""The scores of a split, and how they are put in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from tsm.progress import some

Scores = dict[str, Any]


def describe_scores(scores: Mapping[str, Any], absent_classes: Sequence[str] = ()) -> str:
    noun = "window" if scores.get("windows") else "video"
    skipped = f", without {scores['skipped']} that could not be read" if scores["skipped"] else ""
    absent = f"; classes with no {noun} here: {some(absent_classes)}" if absent_classes else ""
    figures = (
        "top-1 {top1:.1%}, top-5 {top5:.1%}, mean class accuracy {mean_class_accuracy:.1%}"
        if "top1" in scores
        else "mean average precision {mean_average_precision:.1%}, F1 {f1:.1%}"
    )
    if scores.keys() >= {"top1", "mean_average_precision"}:
        figures = (
            "top-1 {top1:.1%}, the events' mean average precision {mean_average_precision:.1%}"
        )
    return f"{figures.format_map(scores)} on {scores['videos']} {noun}s{skipped}{absent}"


def describe_events(scores: Mapping[str, Any]) -> str:
    delay = "" if scores["delay"] is None else "; an alarm takes {delay:.1f} s"
    return (
        "{mode} events at IoU {iou:g}: F1 {f1:.2f}, precision {precision:.2f}, recall {recall:.2f} "
        "({hits} of {events}); {false_alarms} false alarm(s) in {hours:.3g} h, which is "
        "{false_alarms_per_hour:.3g} an hour and with 95% confidence under "
        "{false_alarms_per_hour_at_most:.3g}" + delay
    ).format_map(scores)
