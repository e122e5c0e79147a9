"""Tells which form a `DATA` has, and reads it."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path

from tsm.config import DataConfig
from tsm.data.catalog import official
from tsm.data.catalog.class_folders import has_class_folders, read_class_folders
from tsm.data.catalog.class_list import classes_beside
from tsm.data.catalog.clip_table import (
    CUTTING,
    find_clip_table,
    read_clips,
    read_groups,
    several_labels,
)
from tsm.data.catalog.groups import group_column, with_groups
from tsm.data.catalog.intervals import fit_to_videos, measure, with_background
from tsm.data.catalog.list_file import read_list
from tsm.data.catalog.listing import (
    SPLIT_NAMES,
    UNSPLIT,
    Catalog,
    Example,
    Splits,
    in_class_order,
    labels_to_learn,
    list_folder,
    ordered,
)
from tsm.data.catalog.locator import Locator
from tsm.data.catalog.manifest import MANIFEST, read_manifest
from tsm.data.catalog.overruns import warn_of_overruns
from tsm.data.catalog.tools.exports import read_exports
from tsm.data.catalog.tools.formats import EXPORT_SUFFIXES, is_exported_table
from tsm.errors import ArgumentTypeError, TSMError
from tsm.video.video import has_video_suffix

log = logging.getLogger(__name__)

# As in train.csv, kinetics-400_val.csv, train_videofolder.txt and ucf101_val_split_1_videos.txt.
SPLIT_FILE = re.compile(
    rf"(?:.*[_-])?({'|'.join(SPLIT_NAMES)})"
    r"(?:[_-]?(?:list|split|videofolder|videos|rawframes).*)?\.(?:csv|tsv|txt|list)",
    re.IGNORECASE,
)
TABLE_SUFFIXES = (".csv", ".json", ".list", ".tsv", ".txt")
FOLD = re.compile(r"(?:split_?|list0)(\d+)")
# As in walk;talk, walk,talk, ['walk', 'talk'] and 1 3.
LIST_OF_LABELS = re.compile(r".*([;|]|[^\d ],\S).*|\[.*,.*\]|\d+([ ,]+\d+)+")
JOINT = re.compile(r" *[,+/&] *")
ONE_CLASS = "a model learns one class for each clip, unless --data.multi_label is true"


def read_catalog(data: str | PathLike[str], config: DataConfig | None = None) -> Catalog:
    if not isinstance(data, str | PathLike):
        raise ArgumentTypeError(
            f"data must be the path of one folder or annotation file, not a {type(data).__name__}; "
            "to choose videos, list them in a CSV file with the columns path and label"
        )
    data, config = Path(data), config or DataConfig()
    if data.is_file() and data.name == MANIFEST:
        data = data.parent
    if not (data.is_dir() or (data.is_file() and not has_video_suffix(data.name))):
        raise TSMError(f"{data} is not a folder or an annotation file")
    catalog = with_groups(_read(data, config), config)
    if catalog.tally is None:  # or else every interval has been checked
        warn_of_overruns(catalog, config.decoder)
    return catalog


def _read(data: Path, config: DataConfig) -> Catalog:
    prepared, files = (data / MANIFEST).exists(), {data: UNSPLIT}
    exported = None if prepared else _read_exports(data, config)
    if data.is_dir():
        files = {} if prepared or exported else _annotation_files(data, config.fold)
    if config.fold != 1 and not any(FOLD.search(file.name) for file in files.keys() - {data}):
        log.warning("--data.fold %d has no effect: %s has no folds to choose.", config.fold, data)
    if exported:
        return exported
    if prepared:
        catalog = _read_prepared(data, config)
    else:
        if config.labels_from:
            log.warning("--data.labels_from has no effect: %s is no labelling tool's file.", data)
        catalog = _read_annotations(data, files, config) if files else read_class_folders(data)
    has_times = any(e.end < math.inf for rows in catalog.splits.values() for e in rows)
    if catalog.has_intervals or (has_times and config.window is not None):
        return fit_to_videos(catalog, config, measure(catalog, config))
    if config.window is not None or config.multi_label:
        return with_background(catalog, config.background)
    return catalog


def _read_exports(data: Path, config: DataConfig) -> Catalog | None:
    """In a folder, lists of a split come before a labelling tool's files, as do class folders."""
    if data.is_file():
        if official.official_reader(data):
            return None
        return read_exports(data, [data], _root(data.parent, config), config)
    paths = [data / name for name in sorted(list_folder(data)) if name[0] != "."]
    lists = [path for path in paths if official.official_reader(path) or _split_by_name(path)]
    paths = [path for path in paths if path.suffix.lower() in EXPORT_SUFFIXES and path.is_file()]
    if not paths or not all(map(is_exported_table, lists)):
        return None
    if not lists and config.window is None and has_class_folders(data):
        if ignored := [path for path in paths if path.suffix.lower() in (".boris", ".eaf", ".xml")]:
            log.warning(
                "Taking the folders in %s for classes, and ignoring %d file(s) such as %s. "
                "If those hold the labels, add --data.window auto.",
                *(data, len(ignored), ignored[0].name),
            )
        return None
    return read_exports(data, paths, _root(data, config), config)


def _read_prepared(folder: Path, config: DataConfig) -> Catalog:
    """Its labels follow today's settings, as those of its source would."""
    catalog = read_manifest(folder)
    if catalog.has_intervals:
        return catalog
    if config.multi_label:
        splits = {
            split: [row._replace(label=label) for row in rows for label in _each_label(row.label)]
            for split, rows in catalog.splits.items()
        }
        if splits != catalog.splits:
            classes = in_class_order(labels_to_learn(splits) - {catalog.background})
            return replace(catalog, classes=classes, splits=splits)
    elif catalog.background and config.window is None:
        log.warning("%s has clips with several labels or none; %s.", folder, ONE_CLASS)
        if catalog.background in labels_to_learn(catalog.splits):
            catalog = replace(catalog, classes=[*catalog.classes, catalog.background])
        return replace(catalog, background=None)
    return catalog


def _each_label(label: str | None) -> Iterable[str | None]:
    return dict.fromkeys(several_labels(label or "")) or [label]


def _root(folder: Path, config: DataConfig) -> Path:
    return folder if config.root is None else Path(config.root).expanduser()


def _read_annotations(data: Path, files: dict[Path, str], config: DataConfig) -> Catalog:
    if not (root := _root(next(iter(files)).parent, config)).is_dir():
        raise TSMError(f"data.root {root} is not a folder")
    try:
        catalog = _read_official(files, root, config) or _read_own(files, root, config)
    except TSMError as error:
        if data in files or not any(entry.is_dir() for entry in data.glob("[!._]*")):
            raise
        hint = f"If class folders give the labels, move the lists out of {data}."
        raise TSMError(f"{error}\n{hint}") from None
    for split, examples in catalog.splits.items():
        if len({example.label is None for example in examples}) > 1:
            raise TSMError(f"{data}: only some videos of the {split} split have a label")
    labels = labels_to_learn(catalog.splits)
    if labels and (unused := [name for name in catalog.classes if name not in labels]):
        log.warning(
            "%d of %d classes, such as %r, have no video. Labels count from 0, and every line of "
            "a file of classes is a class.",
            *(len(unused), len(catalog.classes), unused[0]),
        )
    return catalog


def _annotation_files(folder: Path, fold: int) -> dict[Path, str]:
    """Each file, with the split that its name gives. Official files know their own."""
    paths = [folder / name for name in sorted(list_folder(folder)) if _may_annotate(name)]
    # Answers are read along with their test file.
    paths = [path for path in paths if not _answers_one_of(path, paths)]
    if not (files := {path: UNSPLIT for path in paths if official.official_reader(path)}):
        for path in paths:
            if split := _split_by_name(path):
                files[path] = split
            elif path.suffix.lower() in (".csv", ".tsv"):
                log.warning("Ignoring %s: give it as DATA, or name it as in train.csv.", path)
    chosen = {
        path: split
        for path, split in files.items()
        if not (match := FOLD.search(path.name)) or int(match[1]) == fold
    }
    if files and not chosen:
        raise TSMError(f"{folder} has no files for --data.fold {fold}")
    owners: dict[str, Path] = {}
    for path, split in chosen.items():
        if split != UNSPLIT and owners.setdefault(split, path) != path:
            raise TSMError(f"{owners[split]} and {path} are both the {split} split; keep one")
    return chosen


def _may_annotate(name: str) -> bool:
    return name[0] != "." and name.lower().endswith(TABLE_SUFFIXES)


def _answers_one_of(file: Path, files: list[Path]) -> bool:
    return file.stem.endswith("-answers") and file.with_stem(file.stem[:-8]) in files


def _split_by_name(file: Path) -> str | None:
    return SPLIT_NAMES[match[1].lower()] if (match := SPLIT_FILE.fullmatch(file.name)) else None


def _read_official(files: dict[Path, str], root: Path, config: DataConfig) -> Catalog | None:
    listings = {
        file: read()
        if (read := official.official_reader(file))
        else official.read_kinetics(file, split, group_column(config))
        for file, split in files.items()
    }
    if not any(listings.values()):
        return None
    if other := next((file for file, listing in listings.items() if not listing), None):
        raise TSMError(f"{other} lacks the header of the Kinetics files beside it")
    if empty := next((file for file, found in listings.items() if found and not found.rows), None):
        raise TSMError(f"{empty} lists no videos")
    return official.locate(list(filter(None, listings.values())), root)


def _read_own(files: dict[Path, str], root: Path, config: DataConfig) -> Catalog:
    splits: Splits = defaultdict(list)
    locator, names, numbered = Locator(root), None, False
    groups: dict[str, str] = {}
    for file, split in files.items():
        if table := find_clip_table(file, _split_by_name(file) == "test", config.columns):
            rows = read_clips(table, split, locator, config)
            if column := group_column(config):
                read_groups(table, locator, column, groups)
        else:
            names, numbered = classes_beside(file), True
            rows = ((line, split, example) for line, example in read_list(file, names, locator))
        listed = sum(map(len, splits.values()))
        for _, row_split, example in rows if config.multi_label else _one_label_each(file, rows):
            splits[row_split].append(example)
        if sum(map(len, splits.values())) == listed:
            raise TSMError(f"{file} lists no videos")
    splits = ordered(splits)
    _warn_of_joined_labels({e.label for rows in splits.values() for e in rows if e.label}, config)
    labels = labels_to_learn(splits) - {""}
    if config.window is not None or config.multi_label:
        labels.discard(config.background)
    if names is None and numbered and labels and all(map(str.isdecimal, labels)):
        # In a list, a label's number is its place among the model's outputs.
        labels = set(map(str, range(max(map(int, labels)) + 1)))
    return Catalog(root, names or in_class_order(labels), splits, groups=groups)


def _one_label_each(
    file: Path, rows: Iterable[tuple[int, str, Example]]
) -> Iterator[tuple[int, str, Example]]:
    """Passes the rows on, and warns of clips that are listed under two labels."""
    labels: dict[tuple[str, float, float], str] = {}
    found = []
    for line, split, example in rows:
        name, label, start, end = example
        if label and (before := labels.setdefault((name, start, end), label)) != label:
            found.append((line, example, before))
        yield line, split, example
    if found:
        line, (name, label, start, end), before = found[0]
        is_whole = end == math.inf
        log.warning(
            "%s, line %d: %s had another label before, %r and not %r, as in %d row(s) in all; %s.",
            *(file, line, name if is_whole else f"{name} from {start:g} to {end:g} s"),
            *(before, label, len(found), f"{ONE_CLASS}; {CUTTING}" if is_whole else ONE_CLASS),
        )


def _warn_of_joined_labels(labels: set[str], config: DataConfig) -> None:
    joined = [
        label
        for label in sorted(labels)
        if LIST_OF_LABELS.fullmatch(label) or labels.intersection(JOINT.split(label)) - {label}
    ]
    if joined:
        remedy = "a semicolon parts labels" if config.multi_label else ONE_CLASS
        log.warning(
            "%d label(s) look like several in one, as %s, but each is a class of its own; %s.",
            *(len(joined), ", ".join(map(repr, joined[:5])), remedy),
        )
