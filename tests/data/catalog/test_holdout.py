from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsm import TSMError
from tsm.data.catalog.holdout import check_groups_apart, hold_out, warn_of_shared_sources
from tsm.data.catalog.listing import Example

PERSON = r"_s(\d+)_"


def recordings(people, classes="abc", takes=2):
    return [
        Example(f"{label}/{label}_s{person}_t{take}.mp4", label)
        for label in classes
        for person in range(people)
        for take in range(takes)
    ]


def people(examples):
    return {example.name.split("_")[1] for example in examples}


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.floats(0.01, 0.99))
def test_every_class_gives_its_share_and_keeps_a_video(counts, fraction):
    examples = [
        e for label, n in zip("abcde", counts, strict=False) for e in recordings(n, label, 1)
    ]
    splits = hold_out(examples, fraction, None, seed=0)
    assert sorted(splits["train"] + splits.get("val", [])) == sorted(examples)
    held = Counter(example.label for example in splits.get("val", []))
    for label, count in zip("abcde", counts, strict=False):
        assert held[label] == min(count - 1, max(1, round(fraction * count)))


def test_the_seed_decides():
    first, again, other = (hold_out(recordings(9), 0.2, None, seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(("total", "held"), [(2, 1), (4, 1), (10, 2)])
def test_a_person_stays_on_one_side(total, held):
    splits = hold_out(recordings(total), 0.2, PERSON, seed=0)
    assert len(people(splits["val"])) == held
    assert not people(splits["val"]) & people(splits["train"])


def test_clips_of_a_recording_stay_on_one_side():
    clips = [Example(f"{n}.mp4", "ab"[t % 2], t, t + 1) for t in range(6) for n in range(10)]
    train, val = ({e.name for e in rows} for rows in hold_out(clips, 0.2, None, seed=0).values())
    assert (len(train), len(val), train & val) == (8, 2, set())


def test_a_fraction_of_zero_holds_nothing_out():
    assert hold_out(recordings(4), 0, PERSON, seed=0) == {"train": recordings(4)}


@pytest.mark.parametrize(
    ("pattern", "message"), [("person", "does not match.*a_s0_t0"), ("^.", "makes 3 group")]
)
def test_a_useless_pattern_is_an_error(pattern, message):
    with pytest.raises(TSMError, match=message):
        hold_out(recordings(4), 0.2, pattern, seed=0)


def test_split_folders_that_divide_a_group_are_an_error():
    first, second = recordings(1, "a")
    with pytest.raises(TSMError, match=r"a_s0_t0.*a_s0_t1.*one group"):
        check_groups_apart({"train": [first], "test": [second]}, PERSON)


def test_named_groups_stay_on_one_side():
    examples = recordings(6)
    rooms = {example.name: str(int(example.name.split("_")[1][1:]) // 2) for example in examples}
    train, val = (
        {rooms[e.name] for e in rows} for rows in hold_out(examples, 0.3, rooms, 0).values()
    )
    assert (len(train), len(val), train & val) == (2, 1, set())


@pytest.mark.parametrize(
    ("pattern", "is_suspect"),
    [
        ("cam{source}_{number}.avi", True),
        ("v_fight_g0{source}_c0{number}.avi", True),
        ("x{source}yz_00000{number}_000020.mp4", True),
        ("day {source} ({number}).mp4", True),
        ("fight_{source}{number}.mp4", False),
        ("{source}{number}.mp4", False),
        ("IMG_{source}00{number}.MOV", False),
    ],
)
def test_names_that_suggest_one_source_on_both_sides(pattern, is_suspect, caplog):
    def clips(numbers):
        names = (pattern.format(source=s, number=n) for s in range(4) for n in numbers)
        return [Example(f"fight/{name}", "fight") for name in names]

    warn_of_shared_sources({"train": clips([1, 2]), "val": clips([3])})
    assert ("4 of 4 val videos share a source" in caplog.text) == is_suspect
