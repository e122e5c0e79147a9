"""The official files of UCF101, HMDB51, Kinetics, Something-Something and Jester."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tsm.data.catalog.class_list import classes_beside, read_class_list
from tsm.data.catalog.clip_table import split_named
from tsm.data.catalog.groups import add_to_group
from tsm.data.catalog.listing import UNSPLIT, Catalog, Example, Splits, ordered
from tsm.data.catalog.locator import find_by_stem, stem_of
from tsm.data.catalog.table import find_table
from tsm.data.catalog.text import (
    bad_line,
    clean_label,
    escaped,
    numbered_lines,
    read_json,
    typed_label,
    whole_number,
)
from tsm.errors import TSMError

log = logging.getLogger(__name__)

UCF101 = re.compile(r"(?P<split>train|test)list0\d\.txt")
HMDB51 = re.compile(r"(?P<label>[^.].*)_test_split\d\.txt")
FRAME_SETS = re.compile(
    r"(?P<prefix>(jester-v1-|something-something-v1-)?)"
    r"(?P<split>train|validation|test)(-answers)?\.csv"
)
SOMETHING_V2 = re.compile(
    r"(?P<prefix>(something-something-v2-)?)(?P<split>train|validation|test)\.json"
)
# A spreadsheet may have changed the semicolon and added quotes. Labels hold commas of their own.
ID_AND_LABEL = re.compile(r'"?(?P<id>[0-9]+)"? *(?:[;,\t] *"?(?P<label>.*?)"?[;,]?)?')
ANSWERS = "test-answers.csv"
HMDB51_ROLES = {"0": None, "1": "train", "2": "test"}
KINETICS_COLUMNS = ("youtubeid", "timestart", "timeend")


class Row(NamedTuple):
    split: str
    label: str | None
    name: str
    """Where the official download has the video. It is looked for anywhere, in any format."""
    other_stems: tuple[str, ...] = ()
    group: str | None = None


class Listing(NamedTuple):
    classes: list[str] | None
    rows: list[Row]


def official_reader(file: Path) -> Callable[[], Listing] | None:
    """Goes by the name. Kinetics, whose names vary, is told by its header instead."""
    if match := UCF101.fullmatch(file.name):
        return partial(_read_ucf101, file, match["split"])
    if match := HMDB51.fullmatch(file.name):
        return partial(_read_hmdb51, file, match["label"])
    match = FRAME_SETS.fullmatch(file.name)
    if match and (match["prefix"] or _is_bare_frame_set(file)):
        return partial(_read_frame_set, file, match["prefix"], split_named(match["split"]))
    match = SOMETHING_V2.fullmatch(file.name)
    if match and (match["prefix"] or file.with_name("labels.json").exists()):
        return partial(_read_something_v2, file, match["prefix"], split_named(match["split"]))
    return None


def _is_bare_frame_set(file: Path) -> bool:
    """Users' own tables have these names too, but start with a header or a path."""
    if not file.with_name("labels.csv").exists():
        return False
    match = ID_AND_LABEL.fullmatch(next((line for _, line in numbered_lines(file)), "0"))
    return match is not None and not (match["label"] or "").isdecimal()


def locate(listings: list[Listing], root: Path) -> Catalog:
    rows = [row for listing in listings for row in listing.rows]
    stems = [(stem_of(row.name.rpartition("/")[2]), *row.other_stems) for row in rows]
    found = find_by_stem(root, {stem for choices in stems for stem in choices})
    class_folders = {_folder_of(row.name) for row in rows} - {""}
    splits: Splits = defaultdict(list)
    twins: list[str] = []
    groups: dict[str, str] = {}
    for row, choices in zip(rows, stems, strict=True):
        names = next((found[stem] for stem in choices if stem in found), [])
        if own := _folder_of(row.name):
            # In a dataset of one's own in this layout, each class may have a 1.avi.
            names = [n for n in names if (at := _folder_of(n)) == own or at not in class_folders]
        if len(names) > 1:
            twins = twins or names
        splits[row.split].append(example := Example(names[0] if names else row.name, row.label))
        if row.group is not None:
            add_to_group(groups, example.name, row.group)
    if twins:
        log.warning("Taking %s, not %s, and so on; --data.root chooses a copy.", *twins[:2])
    classes = listings[0].classes or sorted({row.label for row in rows if row.label})
    return Catalog(root, classes, ordered(splits), groups=groups)


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0].rpartition("/")[2]


def _read_ucf101(file: Path, split: str) -> Listing:
    index_file = file.with_name("classInd.txt")
    numbers: dict[str, str] = {}
    for number, line in numbered_lines(index_file):
        index, *names = line.split()
        if index != str(len(numbers) + 1) or len(names) != 1:
            raise bad_line(index_file, number, f"expected {len(numbers) + 1} and a class name")
        numbers[names[0]] = index
    rows = []
    for number, line in numbered_lines(file):
        name, *indices = line.replace("\\", "/").split()
        # File names spell one class in another case, and test lists have no numbers.
        label = name.partition("/")[0]
        if label not in numbers or indices not in ([], [numbers[label]]):
            raise bad_line(
                file, number, f"expected CLASS/VIDEO and its number in {index_file.name}"
            )
        rows.append(Row(split, escaped(label), name))
    return Listing(list(map(escaped, numbers)), rows)


def _read_hmdb51(file: Path, label: str) -> Listing:
    rows = []
    for number, line in numbered_lines(file):
        *name, role = line.rsplit(maxsplit=1)
        if not name or role not in HMDB51_ROLES:
            raise bad_line(file, number, "expected a video's name, then 0, 1 or 2")
        if split := HMDB51_ROLES[role]:
            rows.append(Row(split, escaped(label), f"{label}/{name[0]}"))
    return Listing(None, rows)


def _read_frame_set(file: Path, prefix: str, split: str) -> Listing:
    classes = read_class_list(file.with_name(f"{prefix}labels.csv"))
    answers = _answers(file.with_name(prefix + ANSWERS), classes, split)
    ids = _ids(file, classes, split)
    return Listing(classes, [Row(split, label or answers.get(id_), id_) for id_, label in ids])


def _answers(file: Path, classes: list[str], split: str) -> dict[str, str | None]:
    """The test labels, which were published later than the rest."""
    return dict(_ids(file, classes, split)) if split == "test" and file.exists() else {}


def _ids(file: Path, classes: list[str], split: str) -> Iterator[tuple[str, str | None]]:
    """Lines of ID;LABEL, or in a test file of IDs alone."""
    known = set(classes)
    for number, line in numbered_lines(file):
        if not line.strip(";,"):
            continue
        match = ID_AND_LABEL.fullmatch(line)
        if not match or not (match["label"] or split == "test"):
            raise bad_line(file, number, "expected a video's number, a semicolon and a label")
        id_, label = match["id"], clean_label(match["label"] or "")
        if label and label not in known:
            raise bad_line(file, number, f"{label!r} is not in the file of labels")
        yield id_, label or None


def _read_something_v2(file: Path, prefix: str, split: str) -> Listing:
    labels_file = file.with_name(f"{prefix}labels.json")
    try:
        numbers = {typed_label(name): int(n) for name, n in read_json(labels_file).items()}
    except (AttributeError, TypeError, ValueError):
        raise TSMError(f"{labels_file} must map each class name to its number") from None
    classes = sorted(numbers, key=numbers.__getitem__)
    answers = _answers(file.with_name(prefix + ANSWERS), classes, split)
    if not isinstance(entries := read_json(file), list):
        raise TSMError(f"{file} must hold a list of videos")
    rows = []
    for place, entry in enumerate(entries, 1):
        try:
            id_, label = str(int(entry["id"])), None
            if answers:
                label = answers[id_]
            elif split != "test":
                label = classes[numbers[clean_label(re.sub(r"[][]", "", entry["template"]))]]
        except (LookupError, TypeError, ValueError):
            cause = f"expected an id and a template from {labels_file.name}, not {entry!r:.200}"
            raise TSMError(f"{file}, entry {place}: {cause}") from None
        rows.append(Row(split, label, f"{id_}.webm"))
    return Listing(classes, rows)


def read_kinetics(file: Path, split: str, group_by: str | None) -> Listing | None:
    """None if it is another kind of file. The times only name a clip, which is already cut."""
    if not (table := find_table(file, *([name] for name in KINETICS_COLUMNS))):
        return None
    classes = classes_beside(file)
    if split == UNSPLIT and "label" not in table.columns:
        split = "test"
    known, rows = set(classes or ()), []
    group_at = None if group_by is None else table.place_of(group_by)
    for number, cells in table.rows():
        row = dict(zip(table.columns, cells, strict=False))
        try:
            id_, label = row["youtubeid"], typed_label(row.get("label", ""))
            start, end = _whole_seconds(row["timestart"]), _whole_seconds(row["timeend"])
            split = split_named(row["split"]) if "split" in row else split
            if not id_ or not (label or split == "test"):
                raise ValueError("the id or the label is missing")
            if known and label and label not in known:
                raise ValueError(f"{label!r} is not in the file of classes beside it")
        except ValueError as error:
            raise bad_line(file, number, error) from None
        name, stems = f"{id_}_{start:06}_{end:06}.mp4", (f"{id_}_{start}", id_)
        group = None if group_at is None else cells[group_at]
        rows.append(Row(split, label or None, name, stems, group))
    return Listing(classes, rows)


def _whole_seconds(text: str) -> int:
    if (seconds := whole_number(text)) is None:
        raise ValueError(f"the time {text!r} is not a whole number of seconds")
    return seconds
