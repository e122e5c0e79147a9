"""The scores of a split, and how they are put in words."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from tsm.progress import some


class Scores(TypedDict):
    top1: float
    top5: float
    mean_class_accuracy: float
    videos: int
    skipped: int


def describe_scores(scores: Mapping[str, Any], absent_classes: Sequence[str] = ()) -> str:
    skipped = f", without {scores['skipped']} that could not be read" if scores["skipped"] else ""
    absent = f"; classes with no video here: {some(absent_classes)}" if absent_classes else ""
    return (
        "top-1 {top1:.1%}, top-5 {top5:.1%}, mean class accuracy {mean_class_accuracy:.1%} "
        "on {videos} videos"
    ).format_map(scores) + f"{skipped}{absent}"
