"""A CSV or TSV of paths and labels, and optionally of splits and of times within the videos."""

import functools
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path

from tsm.data.annotations.locator import Locator
from tsm.data.annotations.table import Table, find_table
from tsm.data.annotations.text import bad_line, clean_label
from tsm.data.catalog import SPLIT_NAMES, Example

log = logging.getLogger(__name__)

PATH = {"file", "video"} | {kind + "path" for kind in ("", "clip", "file", "video")}
PATH |= {"filename", "videofile", "videoname"}
LABEL = {"label", "class", "classname", "action", "category", "tag"}
SPLIT = {"split", "subset", "set"}
TIME_NAMES = ("{}", "{}time", "time{}", "{}s", "{}sec", "{}secs", "{}seconds", "{}times")
START = {name.format(word) for name in TIME_NAMES for word in ("start", "begin", "from")}
END = {name.format(word) for name in TIME_NAMES for word in ("end", "stop", "to")}

CUTTING = "to cut clips, name two columns start and end, and give seconds"
LOOKS_LIKE_TIME = re.compile(r"(start|begin|end|stop).*|.*(start|begin)")
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\u200b\ufeff]")
# As Excel, R and NumPy write a cell without a value.
NO_VALUE = re.compile(r"#[A-Z/0]+[!?]|#?N/A|n/a|NA|NaN|nan")
WHOLE_NUMBER = re.compile(r"([0-9]+)\.0+")
CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
SECONDS = re.compile(r"\+?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def find_clip_table(file: Path, split: str) -> Table | None:
    """A test file may lack labels."""
    return find_table(file, PATH, LABEL) or (find_table(file, PATH) if split == "test" else None)


def read_clips(table: Table, split: str, locator: Locator) -> Iterator[tuple[str, Example]]:
    """Each row's split, which is `split` unless a column says, and its example."""
    path_at, label_at = table.column(PATH, "path"), table.column(LABEL, "label")
    split_at, start_at, end_at = (
        table.column(SPLIT, "split"),
        table.column(START),
        table.column(END),
    )
    _check_time_columns(table, start_at, end_at)
    assert path_at is not None
    spellings: dict[str, str] = {}

    @functools.cache
    def label_of(text: str) -> str:
        label = _label(text)
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(f"the label {label!r} was spelt {other!r} before; choose one")
        return label

    has_labels: dict[str, tuple[bool, int]] = {}
    first_labels: dict[str, str] = {}
    contradicted: list[tuple[int, str]] = []
    for number, cells in table.rows():
        try:
            if split_at is not None:
                split = split_named(cells[split_at])
            label = "" if label_at is None else label_of(cells[label_at])
            labelled, first = has_labels.setdefault(split, (bool(label), number))
            if not label and (labelled or split != "test"):
                raise ValueError("the label is missing")
            if label and not labelled:
                raise ValueError(f"this test row has a label, but that of line {first} has none")
            span = (
                () if start_at is None or end_at is None else _span(cells[start_at], cells[end_at])
            )
            name = locator.find(cells[path_at])
            if not span and label and first_labels.setdefault(name, label) != label:
                contradicted.append((number, name))
            yield split, Example(name, label or None, *span)
        except ValueError as error:
            raise bad_line(table.file, number, error) from None
    if contradicted:
        # The sign of times under names that are not known.
        log.warning(
            "%s, line %d: %s had another label before, as in %d row(s) in all; %s.",
            *(table.file, *contradicted[0], len(contradicted), CUTTING),
        )


def _label(text: str) -> str:
    if CONTROL_CHARACTER.search(label := clean_label(text)):
        raise ValueError(f"the label {label!r} holds a control character")
    if NO_VALUE.fullmatch(label):
        raise ValueError(f"the label {label!r} marks a missing value; if it is a class, rename it")
    # pandas writes 3.0 for 3 in a column that had a gap.
    return whole[1] if (whole := WHOLE_NUMBER.fullmatch(label)) else label


def split_named(text: str) -> str:
    if text.lower() not in SPLIT_NAMES:
        raise ValueError(f"the split must be train, val or test, not {text!r}")
    return SPLIT_NAMES[text.lower()]


def _check_time_columns(table: Table, start_at: int | None, end_at: int | None) -> None:
    """Passing over a column of times would train on whole recordings without a word."""
    suspects = [
        name
        for place, name in enumerate(table.columns)
        if place in (start_at, end_at) or LOOKS_LIKE_TIME.fullmatch(name)
    ]
    if suspects and None in (start_at, end_at):
        cause = f"{CUTTING}; else remove {', '.join(suspects)}"
        raise bad_line(table.file, table.header_line, cause)


def _span(start_text: str, end_text: str) -> tuple[float, float]:
    if not (start_text or end_text):
        return 0.0, math.inf
    start, end = _seconds(start_text), _seconds(end_text)
    if start >= end:
        raise ValueError(f"the end, {end_text!r}, is not after the start, {start_text!r}")
    return start, end


def _seconds(text: str) -> float:
    if THOUSANDS.fullmatch(text):
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise ValueError(f"the time {text!r} is ambiguous; write {readings}")
    if SECONDS.fullmatch(text):
        return float(text.replace(",", "."))
    if not (clock := CLOCK.fullmatch(text)):
        raise ValueError(f"the time {text!r} is neither seconds nor [hours:]minutes:seconds")
    hours, minutes, seconds = clock.groups("0")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
