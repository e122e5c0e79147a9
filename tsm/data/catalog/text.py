"""What all annotation files have in common: lines, labels, and errors that point to a line."""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsm.errors import TSMError

# 3, as pandas, NumPy and spreadsheets also write it: 3.0 and 3.00E+00.
WHOLE_NUMBER = r"\d{1,9}(?:\.0+)?|\d(?:\.\d+)?[eE]\+0[0-8]"
# Control characters, bytes of a file name that are not UTF-8, and what else XML forbids.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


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


def read_json(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')}; the JSON is cut short or damaged"
        raise bad_line(file, error.lineno, cause) from None
    except (RecursionError, ValueError) as error:
        raise TSMError(f"{file} is not JSON: {error}") from None


def numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped."""
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line := line.strip():
            yield number, line


def whole_number(text: str) -> int | None:
    is_whole = re.fullmatch(WHOLE_NUMBER, text) and float(text).is_integer()
    return int(float(text)) if is_whole else None


@functools.lru_cache(maxsize=2**16)
def clean_label(text: str) -> str:
    # macOS and Linux may spell one accented name with different code points.
    return unicodedata.normalize("NFC", " ".join(text.split()))


def typed_label(text: str) -> str:
    """A label from a file that can be corrected. What is invisible would make two of one class."""
    if escaped(label := clean_label(text)) != label or {"\u200b", "\ufeff"} & set(label):
        raise ValueError(f"the label {label!r} holds a control character; remove it")
    return label


@functools.lru_cache(maxsize=2**16)
def escaped(name: str) -> str:
    """A name that any output can hold: what is not text is spelt as Python does, as in \\x07."""
    return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], name)
