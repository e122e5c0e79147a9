"""Finds, from their names, the classes that a mirror turns into each other."""

import re
from collections.abc import Sequence

from tsm.errors import ArgumentError

_PAIRS = {
    "left": "right",
    "leftward": "rightward",
    "leftwards": "rightwards",
    "clockwise": "counterclockwise",
    "cw": "ccw",
}
_OPPOSITES = _PAIRS | {second: first for first, second in _PAIRS.items()}


def mirrored_labels(classes: Sequence[str]) -> list[int]:
    """Each class's label in a mirror. One without a counterpart keeps its own."""
    names = list(map(_words, classes))
    numbers = {words: label for label, words in enumerate(names)}
    mirrored = [tuple(_OPPOSITES.get(word, word) for word in words) for words in names]
    labels = [
        label if words == names[label] else numbers.get(words, label)
        for label, words in enumerate(mirrored)
    ]
    if labels == list(range(len(classes))):
        raise ArgumentError(
            "data.swap_directions needs classes whose names differ only in left and right, or in "
            f"clockwise and counterclockwise, but the names are like {classes[0]!r}; "
            "name the classes, or give --data.swap_directions false"
        )
    return labels


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(?:counter|anti)[\W_]?clockwise", "counterclockwise", spaced)
    return tuple(re.findall(r"[^\W_]+", spaced))
