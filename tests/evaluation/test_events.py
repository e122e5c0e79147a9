import math
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, precision_recall_curve

from tsm.checkpoints.model_file import ModelInfo
from tsm.checkpoints.thresholds import Rule
from tsm.data.catalog.listing import Example
from tsm.data.preprocessing import Preprocessing
from tsm.data.recordings import Recording
from tsm.evaluation.calibration import choose_rules
from tsm.evaluation.events import Detections, mean_average_precision, poisson_bound
from tsm.evaluation.segments import edit_score, segment_f1
from tsm.evaluation.tracks import Track, Verdict, match
from tsm.inference.events import Event
from tsm.inference.series import Series

INFO = ModelInfo(
    architecture=None,
    classes=["a", "b", "no action"],
    preprocessing=Preprocessing(num_segments=2, size=8, crop_scale=1, mean=[0] * 3, std=[1] * 3),
    clip_seconds=2.0,
    thresholds={"recorded": [Rule(start=0.5, end=0.5)] * 3},
)
SPANS = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8)), max_size=8)


def track(truths, peaks, seconds=100):
    """Slots of a second. `peaks` has a class, a start, an end and a probability."""
    probabilities = np.zeros((seconds, 3))
    for label, start, end, probability in peaks:
        probabilities[start:end, "ab".index(label)] = probability
    recording = Recording("v", Path("v"), 0, seconds, [Example("v", *truth) for truth in truths])
    return Track(recording, Series(np.arange(seconds + 1.0), probabilities, lag=0.5))


def test_a_case_worked_by_hand():
    truths = [("a", 10, 20), ("a", 30, 40), ("a", 50, 60), ("b", 70, 80)]
    peaks = [
        ("a", 10, 14, 0.9),  # IoU 0.4
        ("a", 15, 20, 0.7),  # IoU 0.5, but the surer one has taken the event
        ("a", 32, 40, 0.6),  # IoU 0.8
        ("a", 58, 60, 0.8),  # IoU 0.2
        ("b", 50, 55, 0.9),  # the wrong class
    ]
    scores = Detections([track(truths, peaks)], INFO, "recorded", 0.3).scores()
    expected = {"events": 4, "hits": 2, "false_alarms": 3, "precision": 2 / 5, "recall": 2 / 4}
    expected |= {"f1": 4 / 9, "false_alarms_per_hour": 108, "delay": (1.5 + 3.5) / 2}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["classes"]["a"]["f1"] == pytest.approx(4 / 7)
    # By falling confidence `a` has hit, miss, miss, hit; at 0.5 miss, miss, hit, hit. `b` has none.
    by_iou = {"0.3": 1 + 2 / 4, "0.4": 1 + 2 / 4, "0.5": 2 / 4 + 2 / 4, "0.6": 1 / 4, "0.7": 1 / 4}
    by_iou = {iou: total / 3 / 2 for iou, total in by_iou.items()}
    assert scores["map"] == pytest.approx(by_iou | {"mean": sum(by_iou.values()) / 5})
    assert scores["frame_accuracy"] == pytest.approx((60 + 4 + 5 + 8 + 2) / 100)
    assert scores["segment_f1"] == pytest.approx({"0.1": 6 / 9, "0.25": 4 / 9, "0.5": 4 / 9})
    assert scores["edit"] == pytest.approx(1 - 1 / 5)  # aaab against aaaba


def test_damaged_time_is_no_time_without_a_false_alarm():
    scores = Detections(
        [track([], [("a", 0, 50, np.nan), ("a", 60, 61, 1)])], INFO, "recorded", 0.3
    )
    assert scores.scores()["false_alarms_per_hour"] == pytest.approx(72)


@pytest.mark.parametrize("seen", [0, 1, 10])
def test_the_bound_leaves_five_percent_to_so_few(seen):
    rate = poisson_bound(seen)
    chance = sum(math.exp(-rate) * rate**n / math.factorial(n) for n in range(seen + 1))
    assert chance == pytest.approx(0.05)


@given(SPANS, SPANS, st.sampled_from([0.1, 0.3, 0.5, 1]))
def test_matching_is_one_to_one_and_leaves_no_pair(true_spans, found_spans, least):
    def iou(truth, event):
        first, second = ({*range(each.start, each.end)} for each in (truth, event))
        return len(first & second) / len(first | second)

    truths = [
        Example(str(n), "a", start, start + size) for n, (start, size) in enumerate(true_spans)
    ]
    found = [Event(0, s, s + size, total=n, slots=1) for n, (s, size) in enumerate(found_spans)]
    pairs = match(truths, found, least)
    assert sorted(truth for truth, _ in pairs if truth) == truths
    assert [event for _, event in pairs if event] == found[::-1]
    free = list(truths)
    for truth, event in pairs[: len(found)]:
        best = max((iou(each, event) for each in free), default=0)
        assert iou(truth, event) == best >= least if truth else best < least
        free = [each for each in free if each is not truth]


@given(st.lists(st.booleans(), min_size=1, max_size=20).filter(any), st.integers(0, 3))
def test_average_precision_is_the_area_under_scikit_learns_curve_interpolated(hits, misses):
    truth = Example("v", "a", 0, 1)
    verdicts = [Verdict(None, 0, truth, None)] * misses + [
        Verdict(None, 0, truth if hit else None, Event(0, 0, 1, total=n, slots=1))
        for n, hit in enumerate(hits)
    ]
    precision, recall, _ = precision_recall_curve(hits, range(len(hits)))
    area = -np.diff(recall) @ np.maximum.accumulate(precision[:-1])
    assert mean_average_precision(verdicts) == pytest.approx(
        area * sum(hits) / (sum(hits) + misses)
    )


@given(st.lists(st.tuples(st.integers(-1, 1), st.integers(-1, 1)), min_size=1, max_size=20))
def test_frame_accuracy_is_scikit_learns(slots):
    truths = [("ab"[label], n, n + 1) for n, (label, _) in enumerate(slots) if label >= 0]
    peaks = [("ab"[label], n, n + 1, 1) for n, (_, label) in enumerate(slots) if label >= 0]
    scores = Detections([track(truths, peaks, len(slots))], INFO, "recorded", 0.3).scores()
    assert scores["frame_accuracy"] == pytest.approx(accuracy_score(*zip(*slots, strict=True)))


@pytest.mark.parametrize(
    ("first", "second", "distance"),
    [
        ("kiten", "siting", 3),
        ("abc", "abc", 0),
        ("abc", " ", 3),
        ("a b", "ba", 2),
        ("b", "abcd", 3),
    ],
)
def test_the_edit_score_counts_runs_and_not_their_lengths(first, second, distance):
    truth, said = (np.array([-1 if c == " " else ord(c) for c in word]) for word in (first, second))
    longest = max(len(word.replace(" ", "")) for word in (first, second))
    assert edit_score(truth.repeat(3), said) == pytest.approx(1 - distance / longest)
    assert segment_f1([(truth, truth)], 0.5) == 1


def ladder(label, first, peaks, are_true):
    spans = [(label, first + 10 * n, first + 10 * n + 4) for n in range(len(peaks))]
    return spans * are_true, [(*span, peak) for span, peak in zip(spans, peaks, strict=True)]


def chosen(ladders, rate):
    tracks = [track(*([*chain(*parts)] for parts in zip(*ladders, strict=True)), seconds=3600)]
    rules = choose_rules(tracks, INFO, 0.3, rate)
    info = replace(INFO, thresholds={"recorded": rules})
    return rules, Detections(tracks, info, "recorded", 0.3).scores()


@pytest.mark.parametrize(("rate", "hits", "alarms"), [(0, 1, 0), (1.5, 2, 1), (2, 3, 2), (9, 3, 2)])
def test_calibration_catches_the_most_within_the_rate(rate, hits, alarms):
    ladders = ladder("a", 0, [0.91, 0.71, 0.51], True), ladder("a", 100, [0.81, 0.61, 0.31], False)
    _, scores = chosen(ladders, rate)
    assert (scores["hits"], scores["false_alarms"]) == (hits, alarms)


@pytest.mark.parametrize(("faint", "has_own"), [(2, False), (4, True)])
def test_a_class_gets_its_own_threshold_only_for_a_clear_gain(faint, has_own):
    ladders = [ladder("a", 0, [0.9] * 9, True), ladder("a", 200, [0.6] * 9, False)]
    (a, b, _), scores = chosen([*ladders, ladder("b", 400, [0.4] * faint, True)], None)
    assert 0.7 < a.start < 0.8 and (b != a) == has_own
    assert (scores["hits"], scores["false_alarms"]) == (9 + faint * has_own, 0)
