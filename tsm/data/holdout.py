"""Sets videos aside for validation, and keeps related videos on one side of a split."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tsm.data.splits import Example, Splits
from tsm.errors import ArgumentError


def hold_out(examples: Sequence[Example], fraction: float, group: str | None, seed: int) -> Splits:
    """Moves about `fraction` of every class to "val", in whole groups, and leaves some to train on.

    There is no "val" if `fraction` is 0 or every class has a single video.
    """
    members = defaultdict(list)
    for example in examples:
        members[_group_of(example.path, group)].append(example)
    groups = list(members.values())
    np.random.default_rng(seed).shuffle(groups)

    remaining = Counter(example.label for example in examples)
    wanted = {label: max(1, round(fraction * count)) for label, count in remaining.items()}
    held: set[Example] = set()
    for candidates in groups if fraction else []:
        counts = Counter(example.label for example in candidates)
        if any(count == remaining[label] for label, count in counts.items()):
            continue
        gain = sum(abs(wanted[label]) - abs(wanted[label] - n) for label, n in counts.items())
        if gain > 0 or not held:
            held.update(candidates)
            for label, count in counts.items():
                remaining[label] -= count
                wanted[label] -= count

    if held:
        return {
            "train": [example for example in examples if example not in held],
            "val": [example for example in examples if example in held],
        }
    if fraction and group:
        raise ArgumentError(
            f"data.group {group!r} makes {len(groups)} group(s), and holding out any would leave a "
            "class with nothing to train on; change the pattern or set --data.val_fraction 0"
        )
    return {"train": list(examples)}


def check_groups_apart(splits: Splits, group: str) -> None:
    trained = {_group_of(path, group): path for path, _ in splits["train"]}
    for path, _ in splits.get("val", []) + splits.get("test", []):
        if twin := trained.get(_group_of(path, group)):
            raise ArgumentError(
                f"data.group {group!r} puts {twin} and {path} in one group, but their folders "
                "put them in different splits; move one, or drop the setting"
            )


def _group_of(path: Path, pattern: str | None) -> tuple[str, ...]:
    if not pattern:
        return (str(path),)
    match = re.search(pattern, path.name)
    if match is None:
        raise ArgumentError(f"data.group {pattern!r} does not match the name of {path}")
    return match.groups() or (match.group(),)
