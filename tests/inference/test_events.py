from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsm.checkpoints.thresholds import Rule
from tsm.inference.events import Detector

LEVELS = st.sampled_from([0, 0.2, 0.4, 0.6, 0.8, 1, np.nan])
SERIES = st.lists(st.tuples(LEVELS, LEVELS), min_size=1, max_size=40).map(np.array)
RULES = st.builds(
    lambda start, share, shortest, gap: Rule(
        start=start, end=start * share, shortest=shortest, gap=gap
    ),
    *map(st.sampled_from, ([0.3, 0.5, 0.7], [0.5, 1], [0, 0.2, 0.3], [0, 0.1, 0.25])),
)


def spans(column, **rule):
    events = Detector({0: Rule(**rule)}).find(np.arange(len(column) + 1.0), np.c_[column])
    return [(event.start, event.end) for event in events]


def test_each_part_of_a_rule():
    column = [0.1, 0.4, 0.9, 0.4, 0.1, 0.4, 0.1, 0.1, 0.6, 0.1]
    assert spans(column, start=0.5, end=0.5) == [(2, 3), (8, 9)]
    assert spans(column, start=0.5, end=0.3) == [(2, 4), (8, 9)]
    assert spans(column, start=0.5, end=0.3, gap=1) == [(2, 6), (8, 9)]
    assert spans(column, start=0.5, end=0.3, gap=2) == [(2, 9)]
    assert spans(column, start=0.5, end=0.3, shortest=2) == [(2, 4)]


def test_an_alarm_comes_when_it_has_lasted_and_ends_when_the_gap_is_past():
    detector = Detector({0: Rule(start=0.5, end=0.5, shortest=2, gap=1)})
    changes = [
        detector.push(n, n + 1, np.array([p])) for n, p in enumerate([1, 0.6, 0, 0, 1, 0, 0])
    ]
    assert [[kind for kind, _ in each] for each in changes] == [
        [],
        ["start"],
        [],
        ["end"],
        [],
        [],
        [],
    ]
    ((_, event),) = changes[3]
    assert (event.start, event.alarm, event.end, event.confidence) == (0, 2, 2, pytest.approx(0.8))


@given(SERIES, RULES)
def test_it_equals_the_rule_spelt_out(series, rule):
    edges, column = np.arange(len(series) + 1) / 10, series[:, 0]
    chains = []
    for slot in np.flatnonzero(column >= rule.end):
        if not chains or slot - chains[-1][-1] - 1 > 10 * rule.gap:
            chains.append([])
        chains[-1].append(slot)
    firsts = [
        next((slot for slot in chain if column[slot] >= rule.start), None) for chain in chains
    ]
    expected = [
        (edges[first], edges[chain[-1] + 1])
        for first, chain in zip(firsts, chains, strict=True)
        if first is not None and chain[-1] + 1 - first >= round(10 * rule.shortest)
    ]
    assert [(e.start, e.end) for e in Detector({0: rule}).find(edges, series)] == expected


@given(SERIES, RULES, RULES, st.booleans())
def test_slot_by_slot_gives_the_events_of_the_whole_series(series, first, second, exclusive):
    edges, detector = np.arange(len(series) + 1) / 10, Detector({0: first, 1: second}, exclusive)
    assert detector.follow(edges, series) == detector.find(edges, series)


@given(SERIES, RULES, st.integers(1, 40))
def test_an_alarm_does_not_depend_on_what_comes_later(series, rule, length):
    edges, detector = np.arange(len(series) + 1) / 10, Detector({0: rule})
    early = [(e.start, e.alarm) for e in detector.find(edges, series[:length])]
    assert early == [
        (e.start, e.alarm) for e in detector.find(edges, series) if e.alarm <= length / 10
    ]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.sampled_from([0, 0.7]))
def test_without_rules_of_its_own_an_event_is_a_run_of_one_winner(column, threshold):
    series = np.c_[column, 1 - np.array(column)]
    detector = Detector(dict.fromkeys([0, 1], Rule(start=threshold, end=threshold)), exclusive=True)
    votes = [row.argmax() if row.max() >= threshold else None for row in series]
    runs = [(vote, len([*run])) for vote, run in groupby(votes) if vote is not None]
    events = detector.find(np.arange(len(series) + 1.0), series)
    assert [(event.label, event.end - event.start) for event in events] == runs
