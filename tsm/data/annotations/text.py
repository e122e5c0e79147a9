"""What all annotation files have in common: lines, labels, and errors that point to a line."""

import functools
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tsm.errors import TSMError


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
