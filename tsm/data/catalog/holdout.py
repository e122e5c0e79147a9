"""Sets videos aside for validation, and keeps related videos on one side of a split."""

import logging
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tsm.data.catalog.listing import Example, Splits, ordered
from tsm.data.catalog.locator import stem_of
from tsm.errors import ArgumentError

log = logging.getLogger(__name__)

Grouping = str | Mapping[str, str] | None
"""A pattern on the file name, or each video's group. Without one, a video is its own group."""

# As in _c01, -part2, " (3)" and _000010_000020.
CLIP_NUMBER = re.compile(r"(_\d{6}_\d{6}|[ _.-]*\(\d+\)|[ _.-]+[^\W\d_]*\d+)$")
MANY_SOURCES = 5


def hold_out(examples: Sequence[Example], fraction: float, group: Grouping, seed: int) -> Splits:
    """Moves about `fraction` of every class to "val", in whole groups, and leaves some to train on.

    Clips of one recording are in one group. There is no "val" if `fraction` is 0 or no class can
    spare a group.
    """
    keys = [_group_of(example.name, group) for example in examples]
    members = defaultdict(list)
    for key, example in zip(keys, examples, strict=True):
        members[key].append(example.label)
    groups = list(members)
    np.random.default_rng(seed).shuffle(groups)

    remaining = Counter(example.label for example in examples)
    wanted = {label: max(1, round(fraction * count)) for label, count in remaining.items()}
    held: set[str | tuple[str, ...]] = set()
    for key in groups if fraction else []:
        labels = members[key]
        if held and max(map(wanted.__getitem__, labels)) <= 0:
            continue
        counts = Counter(labels)
        if any(count == remaining[label] for label, count in counts.items()):
            continue
        gain = sum(abs(wanted[label]) - abs(wanted[label] - n) for label, n in counts.items())
        if gain > 0 or not held:
            held.add(key)
            for label, count in counts.items():
                remaining[label] -= count
                wanted[label] -= count

    if held:
        splits: Splits = {"train": [], "val": []}
        for key, example in zip(keys, examples, strict=True):
            splits["val" if key in held else "train"].append(example)
        return splits
    if fraction and group:
        raise ArgumentError(
            f"{_setting(group)} makes {len(groups)} group(s), and holding out any would leave a "
            "class with nothing to train on; change it or set --data.val_fraction 0"
        )
    return {"train": list(examples)}


def hold_out_by_time(examples: Sequence[Example], fraction: float) -> Splits:
    """The last events of each recording, for when no whole recording can be spared."""
    starts = defaultdict(set)
    for example in examples:
        starts[example.name].add(example.start)
    cuts = {
        name: sorted(times)[-min(max(round(fraction * len(times)), 1), len(times) - 1)]
        for name, times in starts.items()
        if len(times) > 1
    }
    splits: Splits = {"train": [], "val": []}
    for example in examples:
        splits["val" if example.start >= cuts.get(example.name, math.inf) else "train"].append(
            example
        )
    return ordered(splits)


def folds_of(examples: Sequence[Example], count: int, group: Grouping, seed: int) -> list[Splits]:
    """Each example is in one fold's "test". Classes are spread as evenly as the groups allow."""
    from sklearn.model_selection import StratifiedGroupKFold  # slow to import

    keys = [str(_group_of(example.name, group)) for example in examples]
    labels = [example.label for example in examples]
    if (most := min(len({*keys}), max(Counter(labels).values()))) < count:
        raise ArgumentError(
            f"{len({*keys})} group(s) of videos with {len(labels)} labels make at most {most} "
            f"fold(s), not {count}; lower --folds"
        )
    dealer = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings(action="ignore"):  # of rare classes, which each run names
        tests = [set(test.tolist()) for _, test in dealer.split(keys, labels, keys)]
    if not all(tests):
        raise ArgumentError(f"the groups are too uneven for {count} folds; lower --folds")
    return [
        {
            "train": [e for at, e in enumerate(examples) if at not in test],
            "test": [e for at, e in enumerate(examples) if at in test],
        }
        for test in tests
    ]


def check_groups_apart(splits: Splits, group: Grouping) -> None:
    trained = {_group_of(name, group): name for name, *_ in splits["train"]}
    for name, *_ in splits.get("val", []) + splits.get("test", []):
        if twin := trained.get(_group_of(name, group)):
            raise ArgumentError(
                f"{_setting(group)} puts {twin} and {name} in one group, but the data has them "
                "in different splits; move one, or drop the setting"
            )


def warn_of_shared_sources(splits: Splits) -> None:
    """Names that differ only in a last number are often clips of one recording.

    But fight_001 and IMG_0042 are merely counted: a source is rarer than that, and has a number of
    its own or is one of many.
    """
    videos = {(e.name, e.label) for examples in splits.values() for e in examples}
    sizes = Counter(label for _, label in videos)
    shares = Counter((_source_of(name), label) for name, label in videos)
    common = {source for (source, label), n in shares.items() if 2 * n > sizes[label]}
    sources = {source for source, _ in shares} - common - {""}
    if len(sources) < MANY_SOURCES:
        sources = {source for source in sources if re.search(r"\d", source)}
    trained = {_source_of(e.name): e.name for e in splits["train"]}
    for split in sorted(splits.keys() - {"train"}):
        names = sorted({example.name for example in splits[split]})
        pairs = [
            (name, trained.get(_source_of(name))) for name in names if _source_of(name) in sources
        ]
        if pairs := [(name, twin) for name, twin in pairs if twin not in (name, None)]:
            log.warning(
                "By their names, %d of %d %s videos share a source with training videos, as %s "
                "does with %s. That flatters the scores; --data.group or --data.group_by keeps a "
                "source on one side.",
                *(len(pairs), len(names), split, *pairs[0]),
            )


def _source_of(name: str) -> str:
    number = CLIP_NUMBER.search(stem := stem_of(name.rpartition("/")[2]))
    return stem[: number.start()] if number else ""


def _setting(group: Grouping) -> str:
    return f"data.group {group!r}" if isinstance(group, str) else "data.group_by"


def _group_of(name: str, group: Grouping) -> str | tuple[str, ...]:
    if not group:
        return name
    if not isinstance(group, str):
        return group.get(name, name)
    match = re.search(group, name.rpartition("/")[2])
    if match is None:
        raise ArgumentError(f"data.group {group!r} does not match the name of {name}")
    return match.groups() or match.group()
