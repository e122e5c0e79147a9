"""A CSV or TSV of paths and labels, and optionally of splits and of times within the videos."""

import functools
import logging
import math
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from tsm.data.catalog.listing import SPLIT_NAMES, UNSPLIT, Example
from tsm.data.catalog.locator import Locator
from tsm.data.catalog.table import Table, find_table
from tsm.data.catalog.text import bad_line, typed_label, whole_number

log = logging.getLogger(__name__)

PATH = {"file", "video"} | {kind + "path" for kind in ("", "clip", "file", "video")}
PATH |= {"filename", "videofile", "videoname"}
LABEL = {"label", "class", "classname", "action", "category", "tag"}
SPLIT = {"split", "subset", "set"}
BEFORE_TIME = ("", "t", "time", "timestamp", "action", "clip", "event", "segment")
AFTER_TIME = ("", "s", "sec", "secs", "seconds", "inseconds", "mmss", "hhmmss")


def _time_names(*words: str) -> set[str]:
    return set(map("".join, product(BEFORE_TIME, words, ("", "time", "timestamp"), AFTER_TIME)))


START, END = _time_names("start", "begin", "from"), _time_names("end", "stop", "to", "finish")
ONSET, OFFSET = _time_names("onset"), _time_names("offset")

CUTTING = "to cut clips, name two columns start and end, and give seconds"
SURELY_TIME = re.compile(r"(start|begin|end|stop|onset).*|.*(start|begin)")
PERHAPS_TIME = re.compile(
    r".*(time|duration|offset|interval|span|finish|second).*|.*(end|stop|sec)"
    r"|(t|frame|mark)?(in|out|from|to|until|first|last)(point|frame|s|ms)?|t\d?|ms"
)
# As Excel, R and NumPy write a cell without a value.
NO_VALUE = re.compile(r"#[A-Z/0]+[!?]|#?N/A|n/a|NA|NaN|nan")
TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
SECONDS = re.compile(r"\+?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
# With decimals, as in 1,200.5 and 1.200,5, it is plain which mark groups the digits.
GROUPED = re.compile(r"\d{1,3}([\s,.'])\d{3}(?!\1)[.,]\d+")


def find_clip_table(file: Path, is_test: bool) -> Table | None:
    """A table without labels is a test file, or has no column that could be a misnamed label."""
    if table := find_table(file, PATH, LABEL):
        return table
    if (table := find_table(file, PATH)) and not is_test:
        used = table.column(PATH, "path"), table.column(SPLIT, "split"), *_time_columns(table)
        if others := ", ".join(table.others(*used).values()):
            remedy = f"name one of {others} label, or if there are no labels name the file test.csv"
            cause = f"expected a header with path and label columns; {remedy}"
            raise bad_line(file, table.header_line, cause)
    return table


def read_clips(
    table: Table, split: str, locator: Locator, labels: bool = True
) -> Iterator[tuple[int, str, Example]]:
    """Each row's line, its split, which is `split` unless a column says, and its example."""
    path_at, label_at = table.column(PATH, "path"), table.column(LABEL, "label")
    split_at, (start_at, end_at) = table.column(SPLIT, "split"), _time_columns(table)
    if start_at is None:
        _warn_of_times(table, table.others(path_at, label_at, split_at))
    if not labels:
        label_at = split_at = None
    if split == UNSPLIT and (label_at is None or not any(c[label_at] for _, c in table.rows())):
        split = "test"
    assert path_at is not None
    spellings: dict[str, str] = {}

    @functools.cache
    def label_of(text: str) -> str:
        label = _label(text)
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(f"the label {label!r} was spelt {other!r} before; choose one")
        return label

    has_labels: dict[str, tuple[bool, int]] = {}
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
            if TOTAL.fullmatch(name := locator.find(cells[path_at])) and not locator.has(name):
                raise ValueError(f"there is no video {name!r}; remove the row of totals")
            yield number, split, Example(name, label or None, *span)
        except ValueError as error:
            raise bad_line(table.file, number, error) from None


def _label(text: str) -> str:
    if NO_VALUE.fullmatch(label := typed_label(text)):
        raise ValueError(f"the label {label!r} marks a missing value; if it is a class, rename it")
    number = None if label.isdecimal() else whole_number(label)  # 007 stays as it is
    return label if number is None else str(number)


def split_named(text: str) -> str:
    if text.lower() not in SPLIT_NAMES:
        raise ValueError(f"the split must be train, val or test, not {text!r}")
    return SPLIT_NAMES[text.lower()]


def _time_columns(table: Table) -> tuple[int | None, int | None]:
    """Both or neither. Passing over a column of times would train on whole recordings."""
    # Only beside an onset is an offset an end.
    has_onset = START.isdisjoint(table.columns) and not ONSET.isdisjoint(table.columns)
    start_at = table.column(ONSET if has_onset else START, "start")
    end_at = table.column(END | OFFSET if has_onset else END, "end")
    suspects = [
        name
        for place, name in enumerate(table.columns)
        if place in (start_at, end_at) or SURELY_TIME.fullmatch(name)
    ]
    if suspects and None in (start_at, end_at):
        cause = f"{CUTTING}; else remove {', '.join(suspects)}"
        raise bad_line(table.file, table.header_line, cause)
    return start_at, end_at


def _warn_of_times(table: Table, unused: dict[int, str]) -> None:
    """A name in another language is given away by its first cell."""
    _, cells = next(table.rows(), (0, [""] * len(table.columns)))
    names = [n for at, n in unused.items() if PERHAPS_TIME.fullmatch(n) or CLOCK.match(cells[at])]
    if names:
        log.warning(
            "%s: ignoring the column(s) %s, so each row is a whole video; %s.",
            *(table.file, ", ".join(names), CUTTING),
        )


def _span(start_text: str, end_text: str) -> tuple[float, float]:
    if not (start_text or end_text):
        return 0.0, math.inf
    start, end = _seconds(start_text), _seconds(end_text)
    if start >= end:
        raise ValueError(f"the end, {end_text!r}, is not after the start, {start_text!r}")
    return start, end


def _seconds(text: str) -> float:
    if grouped := GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    if THOUSANDS.fullmatch(text):
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise ValueError(f"the time {text!r} is ambiguous; write {readings}")
    if SECONDS.fullmatch(text):
        return float(text.replace(",", "."))
    if not (clock := CLOCK.fullmatch(text)):
        raise ValueError(f"the time {text!r} is neither seconds nor [hours:]minutes:seconds")
    hours, minutes, seconds = clock.groups("0")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
