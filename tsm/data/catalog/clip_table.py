"""A CSV or TSV of paths and labels, and optionally of splits and of times within the videos."""

import functools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from pathlib import Path

from tsm.config import DataConfig
from tsm.data.catalog.groups import add_to_group
from tsm.data.catalog.listing import SPLIT_NAMES, UNSPLIT, Example
from tsm.data.catalog.locator import Locator
from tsm.data.catalog.table import Table, column_name, find_table, likeliest_table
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
NAMING = "--data.columns '{label: NAME, start: NAME, end: NAME}' takes columns of any name"
NO_LABEL = "with --data.window, such a row lists a recording in which nothing happens"
# As in start_ms, Start (msec) and startMs, but not in ss.msec.
MILLISECONDS = re.compile(r"(?i:(?<![a-z])(?<!s[.:])(ms(?![a-z])|msec|milli))|[a-z]M(s|illis)\b")
LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;|][^,;|]*)""")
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


def find_clip_table(
    file: Path, is_test: bool, columns: Mapping[str, str] | None = None
) -> Table | None:
    """A table without labels is a test file, or has no column that could be a misnamed label."""
    if roles := {role: name for role, name in (columns or {}).items() if role != "group"}:
        table = _table_with(file, roles, is_test)
    else:
        table = find_table(file, PATH, LABEL) or find_table(file, PATH)
    if table and not is_test and table.column(LABEL, "label") is None:
        used = table.column(PATH, "path"), table.column(SPLIT, "split"), *_time_columns(table)
        if others := ", ".join(table.others(*used).values()):
            remedy = f"name one of {others} label, or if there are no labels name the file test.csv"
            cause = f"expected a header with path and label columns; {remedy}. {NAMING}"
            raise bad_line(file, table.header_line, cause)
    return table


def _table_with(file: Path, roles: dict[str, str], is_test: bool) -> Table | None:
    table = likeliest_table(file, {*map(column_name, roles.values())} | PATH | LABEL)
    if not table.listed():
        return None
    if is_test and column_name(roles.get("label", "")) not in table.columns:
        roles.pop("label", None)
    table.assign(roles)
    if table.column(PATH, "path") is None:
        cause = (
            f"which of {table.listed()} holds the videos? Say so: --data.columns '{{path: NAME}}'"
        )
        raise bad_line(file, table.header_line, cause)
    return table


def read_clips(
    table: Table, split: str, locator: Locator, config: DataConfig, labels: bool = True
) -> Iterator[tuple[int, str, Example]]:
    """Each row's line, its split, which is `split` unless a column says, and its examples."""
    path_at, label_at = table.column(PATH, "path"), table.column(LABEL, "label")
    split_at, (start_at, end_at) = table.column(SPLIT, "split"), _time_columns(table)
    if start_at is None:
        _warn_of_times(table, table.others(path_at, label_at, split_at))
    if not labels:
        label_at = split_at = None
    has_events = config.window is not None
    may_be_empty = label_at is not None and (has_events or config.multi_label)
    if split == UNSPLIT and not may_be_empty:
        is_labelled = label_at is not None and any(cells[label_at] for _, cells in table.rows())
        split = UNSPLIT if is_labelled else "test"
    assert path_at is not None
    span_of = _span_reader(table, start_at, end_at, config)
    spellings: dict[str, str] = {}

    @functools.cache
    def labels_of(text: str) -> list[str]:
        found = [*map(_label, several_labels(text) if config.multi_label else [text])]
        for label in found:
            if (other := spellings.setdefault(label.casefold(), label)) != label:
                raise ValueError(f"the label {label!r} was spelt {other!r} before; choose one")
        return list(dict.fromkeys(filter(None, found)))

    has_labels: dict[str, tuple[bool, int]] = {}
    for number, cells in table.rows():
        try:
            if split_at is not None:
                split = split_named(cells[split_at])
            found = [] if label_at is None else labels_of(cells[label_at])
            start, end = span_of(cells)
            if may_be_empty and not found:
                # An event without a label is an oversight, which is counted when it is left out.
                found = [config.background if config.multi_label or end == math.inf else ""]
            labelled, first = has_labels.setdefault(split, (bool(found), number))
            if not found and (labelled or split != "test"):
                raise ValueError(f"the label is missing; {NO_LABEL}")
            if found and not labelled:
                cause = f"this test row has a label, but that of line {first} has none"
                raise ValueError(f"{cause}; {NO_LABEL}")
            if TOTAL.fullmatch(name := locator.find(cells[path_at])) and not locator.has(name):
                raise ValueError(f"there is no video {name!r}; remove the row of totals")
            examples = [Example(name, label, start, end) for label in found]
            for example in examples or [Example(name, None, start, end)]:
                yield number, split, example
        except ValueError as error:
            raise bad_line(table.file, number, error) from None


def read_groups(table: Table, locator: Locator, column: str, groups: dict[str, str]) -> None:
    path_at, group_at = table.column(PATH, "path"), table.place_of(column)
    assert path_at is not None
    for number, cells in table.rows():
        try:
            add_to_group(groups, locator.find(cells[path_at]), cells[group_at])
        except ValueError as error:
            raise bad_line(table.file, number, error) from None


def several_labels(text: str) -> list[str]:
    """As in walk;talk, walk|talk, walk,talk, ['walk', 'talk'] and 1 3."""
    if text.startswith("[") and text.endswith("]"):
        parts = ["".join(match) for match in LIST_ITEM.findall(text[1:-1])]
    elif re.fullmatch(r"\d+([ ,]+\d+)+", text):
        parts = re.split(r"[ ,]+", text)
    else:
        parts = re.split(r"[;|]|(?<=[^\d ]),(?=\S)", text)
    return [label for part in parts if (label := part.strip())]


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
    starts = [table.columns[table.roles["start"]]] if "start" in table.roles else table.columns
    has_onset = START.isdisjoint(starts) and not ONSET.isdisjoint(starts)
    start_at = table.column(ONSET if has_onset else START, "start")
    end_at = table.column(END | OFFSET if has_onset else END, "end")
    suspects = [
        name
        for place, name in enumerate(table.columns)
        if place in (start_at, end_at)
        or (SURELY_TIME.fullmatch(name) and place not in table.roles.values())
    ]
    if suspects and None in (start_at, end_at):
        cause = f"{CUTTING}; else remove {', '.join(suspects)}. {NAMING}"
        raise bad_line(table.file, table.header_line, cause)
    return start_at, end_at


def _warn_of_times(table: Table, unused: dict[int, str]) -> None:
    """A name in another language is given away by its first cell."""
    _, cells = next(table.rows(), (0, [""] * len(table.columns)))
    names = [n for at, n in unused.items() if PERHAPS_TIME.fullmatch(n) or CLOCK.match(cells[at])]
    if names:
        log.warning(
            "%s: ignoring the column(s) %s, so each row is a whole video; %s. %s.",
            *(table.file, ", ".join(names), CUTTING, NAMING),
        )


def _span_reader(
    table: Table, start_at: int | None, end_at: int | None, config: DataConfig
) -> Callable[[list[str]], tuple[float, float]]:
    """What gives a row's start and end in seconds."""
    if start_at is None or end_at is None:
        return lambda _: (0.0, math.inf)
    start_of = _time_reader(table, start_at, config.frame_rate, is_end=False)
    end_of = _time_reader(table, end_at, config.frame_rate, is_end=True)

    def span_of(cells: list[str]) -> tuple[float, float]:
        start_text, end_text = cells[start_at], cells[end_at]
        if not (start_text or end_text):
            return 0.0, math.inf
        start, end = start_of(start_text), end_of(end_text)
        if start > end or (start == end and config.window is None):
            hint = "; --data.window leaves such point events out" * (start == end)
            raise ValueError(f"the end, {end_text!r}, is not after the start, {start_text!r}{hint}")
        return start, end

    return span_of


def _time_reader(
    table: Table, place: int, frame_rate: float | None, is_end: bool
) -> Callable[[str], float]:
    """Only a column's name can say that its numbers are not seconds. A last frame is included."""
    if "frame" in table.columns[place]:
        if frame_rate is None:
            cause = f"{table.header[place]!r} counts frames; --data.frame_rate gives their rate"
            raise bad_line(table.file, table.header_line, cause)
        rate, more = frame_rate, int(is_end)
    elif MILLISECONDS.search(table.header[place]):
        rate, more = 1000, 0
    else:
        return _seconds
    return lambda text: _seconds(text) if ":" in text else (_seconds(text) + more) / rate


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
