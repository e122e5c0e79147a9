"""Sets videos aside for validation, and keeps related videos on one side of a split."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from tsm.data.catalog.listing import Example, Splits
from tsm.errors import ArgumentError


def hold_out(examples: Sequence[Example], fraction: float, group: str | None, seed: int) -> Splits:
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
            f"data.group {group!r} makes {len(groups)} group(s), and holding out any would leave a "
            "class with nothing to train on; change the pattern or set --data.val_fraction 0"
        )
    return {"train": list(examples)}


def check_groups_apart(splits: Splits, group: str) -> None:
    trained = {_group_of(name, group): name for name, *_ in splits["train"]}
    for name, *_ in splits.get("val", []) + splits.get("test", []):
        if twin := trained.get(_group_of(name, group)):
            raise ArgumentError(
                f"data.group {group!r} puts {twin} and {name} in one group, but the data has them "
                "in different splits; move one, or drop the setting"
            )


def _group_of(name: str, pattern: str | None) -> str | tuple[str, ...]:
    if not pattern:
        return name
    match = re.search(pattern, name.rpartition("/")[2])
    if match is None:
        raise ArgumentError(f"data.group {pattern!r} does not match the name of {name}")
    return match.groups() or match.group()
