"""What all annotation files have in common: lines, labels, and errors that point to a line."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tsm.errors import TSMError

CLASS_FILES = ("category.txt", "classes.txt", "label_map*.txt")
NUMBERED = re.compile(r"([0-9]{1,9})(?: ?[,;:] ?|\.? )(.+)")


def bad_line(file: Path, number: int, cause: object) -> TSMError:
    return TSMError(f"{file}, line {number}: {cause}")


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TSMError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise bad_line(file, number, "this is not UTF-8 text; save the file as UTF-8") from None


def numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped."""
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line := line.strip():
            yield number, line


@functools.lru_cache(maxsize=2**16)
def clean_label(text: str) -> str:
    # macOS and Linux may spell one accented name with different code points.
    return unicodedata.normalize("NFC", " ".join(text.split()))


def read_classes(file: Path) -> list[str]:
    """A name a line, with or without its number first."""
    # A spreadsheet leaves a separator for each empty cell, and quotes a cell that holds one.
    cells = {
        n: text for n, line in numbered_lines(file) if (text := clean_label(line).strip(",; "))
    }
    if not cells:
        raise TSMError(f"{file} names no classes")
    lines: dict[str, int] = {}
    for number, text in _by_own_numbers(cells).items():
        name = text[1:-1].replace('""', '"') if re.fullmatch(r'".+"', text) else text
        if (first := lines.setdefault(name, number)) != number:
            raise bad_line(file, number, f"{name!r} repeats line {first}")
    return list(lines)


def _by_own_numbers(lines: dict[int, str]) -> dict[int, str]:
    """Numbers that count the lines from 0 or 1 give their order. Others belong to the names."""
    matches = {n: match for n, text in lines.items() if (match := NUMBERED.fullmatch(text))}
    entries = sorted((int(match[1]), n, match[2]) for n, match in matches.items())
    places = [place for place, _, _ in entries]
    if places not in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return lines
    return {number: name for _, number, name in entries}


def classes_beside(file: Path) -> list[str] | None:
    found = sorted(path for pattern in CLASS_FILES for path in file.parent.glob(pattern))
    if len(found) > 1:
        raise TSMError(f"both {found[0]} and {found[1]} could name the classes; keep one")
    return read_classes(found[0]) if found else None
