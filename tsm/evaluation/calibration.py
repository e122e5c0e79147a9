"""Chooses the thresholds of events on labelled recordings."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np

from tsm.checkpoints.model_file import ModelInfo, save_model
from tsm.checkpoints.thresholds import Mode, Rule, usual_rule
from tsm.config import ConfigSource, Precision, load_config, require_within
from tsm.device import explaining_memory, explaining_small_frames
from tsm.distributed import first_only, join
from tsm.errors import ArgumentError, TSMError
from tsm.evaluation.events import Detections, poisson_bound
from tsm.evaluation.metrics import Scores
from tsm.evaluation.subject import NO_ROOM, open_subject
from tsm.evaluation.tracks import Track, detect, judge
from tsm.files import new_file
from tsm.inference.events import Detector
from tsm.inference.recognizer import File, Model, as_module
from tsm.progress import say

NEVER = 1.01
THRESHOLDS = [*(n / 40 for n in range(4, 39)), 0.96, 0.97, 0.98, 0.99, 0.995, 0.999, NEVER]
END_SHARES, SHORTEST_SHARES, GAP_SHARES = (0.5, 0.75, 1), (0, 0.25, 0.5, 0.75), (0, 0.25, 0.5)
# Fitting each class to its few events would hold on no other recording.
CLEAR_GAIN = 3
SMOOTHING = 1, 2, 3, 2, 1


def calibrate(
    model: Model,
    data: File,
    out: File,
    *,
    false_alarms_per_hour: float | None = None,
    split: str | None = None,
    config: ConfigSource = None,
    precision: Precision = "auto",
    skip_unreadable: bool = False,
) -> dict[str, Scores]:
    """Writes the model with new thresholds. Returns their scores, as `recorded` and as `live`.

    Args:
        data: Labelled recordings that the model was not trained on.
        out: A new .safetensors file.
        false_alarms_per_hour: Catch the most events within this rate; by default get the best F1.
        split: By default val. Of data without one, all that a run folder's model was not trained
            on. Never test.
    """
    rate, out, config = false_alarms_per_hour, new_file(out, ".safetensors"), load_config(config)
    require_within("false_alarms_per_hour", rate, 0)
    if split == "test":
        raise ArgumentError("thresholds that are chosen on the test split spoil its scores")
    with explaining_memory(NO_ROOM), explaining_small_frames():
        subject = open_subject(
            *(model, data, config, join(config.device), precision, split or "val"),
            skip_unreadable=skip_unreadable,
            events=True,
            or_unseen=split is None,
        )
        model = as_module(subject.model, "calibrate")
        tracks = {mode: subject.tracks(mode) for mode in get_args(Mode)}
    info = calibrated(subject.info, tracks, config.eval.iou, rate)
    first_only(lambda: save_model(out, model, info, replace=False))
    results = {mode: Detections(tracks[mode], info, mode, config.eval.iou) for mode in tracks}
    if rate and (hours := results["recorded"].hours) < (needed := poisson_bound(0) / rate):
        say(
            f"{hours:.3g} h of recordings cannot show a rate of {rate:g} an hour: even with no "
            f"false alarm that takes {needed:.3g} h. Add recordings in which nothing happens."
        )
    return {mode: detections.scores() for mode, detections in results.items()}


def calibrated(
    info: ModelInfo, tracks: dict[Mode, list[Track]], iou: float, rate: float | None = None
) -> ModelInfo:
    if not any(track.recording.events for track in tracks["recorded"]):
        raise TSMError("the recordings have no event to choose thresholds by")
    return replace(
        info, thresholds={m: choose_rules(t, info, iou, rate) for m, t in tracks.items()}
    )


def choose_rules(
    tracks: Sequence[Track], info: ModelInfo, iou: float, rate: float | None
) -> list[Rule]:
    """One rule for all classes, and then a threshold of its own for each that clearly gains."""
    labels = [n for n, name in enumerate(info.classes) if name != info.background]
    events = sum(len(track.recording.events) for track in tracks)
    allowed = math.inf if rate is None else rate * sum(track.seconds for track in tracks) / 3600
    seconds = info.clip_seconds or 0

    @functools.cache
    def tally(rule: Rule) -> np.ndarray:
        """`[classes, 2]`: hits and false alarms."""
        counts = np.zeros((len(info.classes), 2), int)
        found = detect(tracks, Detector(dict.fromkeys(labels, rule)))
        for _, label, truth, event in judge(tracks, found, info.classes, iou):
            counts[label, int(truth is None)] += event is not None
        return counts

    def merit(counts: np.ndarray) -> tuple[float, ...]:
        hits, false_alarms = counts.tolist()
        if rate is None:
            return 2 * hits / (events + hits + false_alarms), -false_alarms
        return hits if false_alarms <= allowed else -1, -false_alarms

    def best_threshold(shape: Rule, own: list[int], others: np.ndarray | int = 0) -> Rule:
        """The middle one of equals, which has a margin on both sides."""
        rules = [shape.at(threshold) for threshold in THRESHOLDS]
        merits = [merit(others + tally(rule)[own].sum(0)) for rule in rules]
        if rate is None:  # a broad hill will be there on other recordings, and a spike will not
            hills = np.convolve(np.pad([f1 for f1, _ in merits], 2, "edge"), SMOOTHING, "valid")
            merits = [(round(height, 9),) for height in hills.tolist()]
        best = [rule for rule, each in zip(rules, merits, strict=True) if each == max(merits)]
        return best[len(best) // 2]

    shared = best_threshold(usual_rule(seconds), labels)
    shapes = [
        Rule(start=shared.start, end=shared.start * end, shortest=a * seconds, gap=b * seconds)
        for end, a, b in product(END_SHARES, SHORTEST_SHARES, GAP_SHARES)
    ]
    shared = max([shared, *shapes], key=lambda rule: merit(tally(rule).sum(0)))
    shared = best_threshold(shared, labels)
    rules, counts = [shared] * len(info.classes), tally(shared).copy()
    for label in labels:
        own = best_threshold(shared, [label], counts.sum(0) - counts[label])
        hits, false_alarms = tally(own)[label] - counts[label]
        if (hits - false_alarms if rate is None else hits) >= CLEAR_GAIN:
            rules[label], counts[label] = own, tally(own)[label]
    return rules
