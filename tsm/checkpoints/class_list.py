"""A file of class names, as the datasets and the peers ship them."""

import json
import re
from collections import Counter
from pathlib import Path

from tsm.data.annotations.text import clean_label, read_text
from tsm.errors import TSMError

_NUMBERED = re.compile(r'"?(\d+)(?:\.0)?"?(?:\s*[,;:]\s*|\.?\s+)(\S.*)')


def read_class_list(path: Path) -> list[str]:
    """A name a line, with or without its number first; or JSON: a list, or names to numbers."""
    text = read_text(path)
    try:
        names = _from_json(text) if path.suffix.lower() == ".json" else _from_lines(text)
        names = [clean_label(name) for name in names]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is listed twice")
    except ValueError as error:
        raise TSMError(f"cannot read the class names in {path}: {error}") from None
    return names


def _from_lines(text: str) -> list[str]:
    # A spreadsheet leaves a separator for each empty cell.
    lines = [kept for line in text.splitlines() if (kept := clean_label(line).strip(",; "))]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    if len(numbered) == len(lines):
        return _in_order([(int(match[1]), _unquoted(match[2])) for match in numbered])
    if len(numbered) > len(lines) / 2:
        odd = next(line for line in lines if not _NUMBERED.fullmatch(line))
        raise ValueError(
            f"most lines start with a number, but {odd!r} does not; remove or number it, "
            "or, if the numbers are part of the names, give a .json list"
        )
    return [_unquoted(line) for line in lines]


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a cell that holds a comma."""
    return name[1:-1].replace('""', '"') if re.fullmatch(r'".+"', name) else name


def _from_json(text: str) -> list[str]:
    content = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a repeated name
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return content
    if isinstance(content, tuple) and all(str(number).isdecimal() for _, number in content):
        return _in_order([(int(number), name) for name, number in content])
    raise ValueError("it must hold a list of names, or map each name to its number")


def _in_order(entries: list[tuple[int, str]]) -> list[str]:
    entries.sort()
    first = int(bool(entries) and entries[0][0] > 0)
    for expected, (number, name) in enumerate(entries, first):
        if number != expected:
            raise ValueError(f"{name!r} has the number {number}, where {expected} is next")
    return [name for _, name in entries]
