"""A file of class names, as the datasets and the peers ship them."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from tsm.data.catalog.text import (
    WHOLE_NUMBER,
    bad_line,
    clean_label,
    numbered_lines,
    read_text,
    typed_label,
    whole_number,
)
from tsm.errors import TSMError

CLASS_FILES = ("category.txt", "classes.txt", "label_map*.txt")
_NUMBERED = re.compile(rf'("?)(?P<number>{WHOLE_NUMBER})\1(?: ?[,;:] ?|\.? )(?P<name>.+)')


class _Entry(NamedTuple):
    number: int
    name: str
    place: str
    """For messages."""


def classes_beside(file: Path) -> list[str] | None:
    found = sorted(path for pattern in CLASS_FILES for path in file.parent.glob(pattern))
    if len(found) > 1:
        raise TSMError(f"both {found[0]} and {found[1]} could name the classes; keep one")
    return read_class_list(found[0]) if found else None


def read_class_list(path: Path) -> list[str]:
    """A name a line, with or without its number first; or JSON: a list, or names to numbers."""
    entries = _from_json(path) if path.suffix.lower() == ".json" else _from_lines(path)
    if not entries:
        raise TSMError(f"{path} names no classes")
    entries.sort()
    names: dict[str, None] = {}
    for expected, (number, name, place) in enumerate(entries, min(entries[0].number, 1)):
        if number != expected:
            raise TSMError(f"{place}: {name!r} has the number {number}, where {expected} is next")
        try:
            name = typed_label(name)
        except ValueError as error:
            raise TSMError(f"{place}: {error}") from None
        if name in names:
            raise TSMError(f"{place}: {name!r} is listed twice")
        names[name] = None
    return list(names)


def _from_lines(path: Path) -> list[_Entry]:
    """Numbers count the lines if most have one, from 0 or 1. Others belong to the names."""
    # A spreadsheet leaves a separator for each empty cell.
    cells = {
        n: cell for n, line in numbered_lines(path) if (cell := clean_label(line).strip(",; "))
    }
    matches = {n: match for n, cell in cells.items() if (match := _NUMBERED.fullmatch(cell))}
    rows = [(int(float(match["number"])), match["name"], n) for n, match in matches.items()]
    if len(rows) <= len(cells) / 2 or min(rows)[0] > 1:
        rows = [(number, cell, n) for number, (n, cell) in enumerate(cells.items())]
    elif odd := min(cells.keys() - matches.keys(), default=None):
        remedy = "remove or number it, or put names that start with a number in double quotes"
        raise bad_line(path, odd, f"unlike most lines, {cells[odd]!r} has no number; {remedy}")
    return [_Entry(number, _unquoted(name), f"{path}, line {n}") for number, name, n in rows]


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a cell that holds a comma."""
    return name[1:-1].replace('""', '"') if re.fullmatch(r'".+"', name) else name


def _from_json(path: Path) -> list[_Entry]:
    try:
        content = json.loads(read_text(path), object_pairs_hook=tuple)  # a dict hides repeats
    except (RecursionError, ValueError) as error:
        raise TSMError(f"{path} is not JSON: {error}") from None
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return [_Entry(number, name, str(path)) for number, name in enumerate(content)]
    if isinstance(content, tuple) and all(whole_number(str(n)) is not None for _, n in content):
        return [_Entry(int(float(number)), name, str(path)) for name, number in content]
    raise TSMError(f"{path} must hold a list of names, or map each name to its number")
