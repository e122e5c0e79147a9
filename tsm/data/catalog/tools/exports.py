"""Makes a catalog of the files of one labelling tool."""

import logging
import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsm.config import DataConfig
from tsm.data.catalog.groups import add_to_group, group_column
from tsm.data.catalog.intervals import (
    Length,
    by_reason,
    fit_to_videos,
    measure,
    warn_of_losses,
    with_background,
)
from tsm.data.catalog.listing import (
    SPLIT_NAMES,
    UNSPLIT,
    Catalog,
    Example,
    Splits,
    Tally,
    in_class_order,
    labels_to_learn,
    ordered,
)
from tsm.data.catalog.table import column_name
from tsm.data.catalog.text import clean_label, escaped
from tsm.data.catalog.tools.formats import TOOLS, Tool, content_of, tool_of
from tsm.data.catalog.tools.frames import Named, by_own_frames
from tsm.data.catalog.tools.recording import Recording
from tsm.data.catalog.tools.videos import Videos
from tsm.errors import ArgumentError, TSMError

log = logging.getLogger(__name__)

SPLIT_STEM = re.compile(rf"(?:.*[_-])?({'|'.join(SPLIT_NAMES)})", re.IGNORECASE)
NO_CLASS = "videos without a label"


def read_exports(data: Path, files: list[Path], root: Path, config: DataConfig) -> Catalog | None:
    """None if no tool wrote any of the `files`, which are `data` or lie in it."""
    videos = Videos(files[0].parent, root, config)
    if not (found := _read_files(data, files, videos)):
        return None
    if not root.is_dir():
        raise TSMError(f"data.root {root} is not a folder")
    tool, recordings = found
    if tool.choose:
        try:
            recordings = tool.choose(recordings, config.labels_from)
        except ArgumentError as error:
            raise ArgumentError(f"{data}: {error}") from None
    elif config.labels_from:
        log.warning("--data.labels_from has no effect: %s has one kind of label.", data)

    names = videos.names(recording.paths for recording in recordings if recording.paths)
    events = [i for r in recordings for i in r.intervals if not r.fault]
    are_clips = config.window is None and {i.end for i in events} == {math.inf}
    if are_clips and not config.multi_label:
        recordings = [
            r if r.intervals else replace(r, fault=r.fault or NO_CLASS) for r in recordings
        ]
    tally = _tally(recordings, len({*names.values()}))
    if not (named := [(names[r.paths], r) for r in recordings if not r.fault]):
        reasons = f"; left out: {by_reason(tally.left_out)}" if tally.left_out else ""
        raise TSMError(f"{data} lists no labelled videos{reasons}")

    splits = _splits_of(named)
    catalog = Catalog(root, [], _rows(named, splits, config), groups=_groups(named, config))
    if are_clips:
        warn_of_losses(tally)
        catalog = replace(catalog, classes=_classes(catalog.splits, None), tally=tally)
        return with_background(catalog, config.background) if config.multi_label else catalog
    lengths = measure(catalog, config, with_times=tool.to_seconds is by_own_frames)
    if tool.to_seconds:
        tool.to_seconds(named, lengths, config.frame_rate)
    rows = _rows(named, splits, config)
    _warn_of_listings(named, rows, config)
    classes = _classes(rows, config.background)
    catalog = replace(catalog, classes=classes, splits=rows, tally=tally)
    stated = {name: Length(r.seconds) for name, r in named if r.seconds}
    return fit_to_videos(catalog, config, stated | lengths)


def _read_files(
    data: Path, files: list[Path], videos: Videos
) -> tuple[Tool, list[Recording]] | None:
    tools: dict[Tool, Path] = {}
    recordings, others = {}, []
    for file in files:
        content = content_of(file)
        if tool := tool_of(file, content):
            tools.setdefault(tool, file)
            recordings[file] = _read_file(tool, file, content, videos)
        elif file == data and (
            file.suffix.lower() == ".zip" or not isinstance(content, str | None)
        ):
            raise TSMError(
                f"{file} is not a file of labels that tsm knows. It reads tables, and the video "
                f"labels of {', '.join(tool.name for tool in TOOLS)}"
            )
        elif file.suffix.lower() != ".txt":
            others.append(file.name)
    if not tools:
        return None
    if len(tools) > 1:
        kinds = " and ".join(f"{tool.name} ({file.name})" for tool, file in tools.items())
        raise TSMError(f"{data} has files of {kinds}; give one as DATA, or keep one kind there")
    if others:
        log.warning("Ignoring %d other file(s) in %s, such as %s.", len(others), data, others[0])
    # One video's file may be called a_test.eaf, so names are splits only if all of them are.
    named = {file: match[1] for file in recordings if (match := SPLIT_STEM.fullmatch(file.stem))}
    if data.is_dir() and len(named) == len(recordings):
        for file, found in recordings.items():
            for recording in found:
                recording.subset = recording.subset or named[file]
    return next(iter(tools)), [recording for found in recordings.values() for recording in found]


def _read_file(tool: Tool, file: Path, content: Any, videos: Videos) -> list[Recording]:
    try:
        recordings = list(tool.read(file, content, videos))
        for recording in recordings:
            recording.paths = tuple(path for path in recording.paths if path.strip())
            if not (recording.paths or recording.fault):
                raise ValueError("a video has no name")
            recording.intervals = [
                i._replace(label=escaped(clean_label(i.label)), source=escaped(i.source))
                for i in recording.intervals
            ]
        return recordings
    except TSMError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise TSMError(
            f"{file} is not as {tool.name} writes it: {cause}; export it again"
        ) from None


def _tally(recordings: list[Recording], videos: int) -> Tally:
    reasons = [reason for r in recordings for reason in (r.fault, *r.passed_over)]
    intervals = [i for r in recordings if not r.fault for i in r.intervals if not i.is_sequel]
    left_out = Counter(filter(None, reasons + [interval.fault for interval in intervals]))
    return Tally(videos, sum(not i.fault or i.start < i.end for i in intervals), left_out)


def _splits_of(named: Named) -> dict[str, str | None]:
    """The split of each subset; None for a test subset whose labels are not published."""
    subsets = {recording.subset for _, recording in named}
    splits = {subset: SPLIT_NAMES.get(subset.lower()) for subset in subsets}
    rest = "train" if any(splits.values()) else UNSPLIT
    if odd := sorted(s for s, split in splits.items() if s and not split and len(subsets) > 1):
        log.warning("The subset(s) %s are not val or test, so they are trained on.", ", ".join(odd))
    splits = {subset: split or rest for subset, split in splits.items()}
    labelled = {splits[recording.subset] for _, recording in named if recording.intervals}
    if labelled == {"val", "test"} and "train" not in splits.values():
        log.warning("There is no training subset, so the validation videos are trained on.")
        return {subset: "train" if split == "val" else split for subset, split in splits.items()}
    if "test" in splits.values() and "test" not in labelled:
        log.warning("The test subset has no interval at all, so it is taken to be unlabelled.")
        return {subset: None if split == "test" else split for subset, split in splits.items()}
    return splits


def _rows(named: Named, splits: dict[str, str | None], config: DataConfig) -> Splits:
    rows: Splits = defaultdict(list)
    for name, recording in named:
        split = splits[recording.subset]
        events = [
            Example(name, i.label, i.start, i.end) for i in recording.intervals if not i.fault
        ]
        rows[split or "test"] += events or [Example(name, split and config.background)]
    return ordered(rows)


def _classes(splits: Splits, background: str | None) -> list[str]:
    labels = {row.label for rows in splits.values() for row in rows if row.label} - {background}
    classes = in_class_order(labels)
    if unseen := sorted(labels - labels_to_learn(splits)):
        log.warning(
            "%d of %d classes, such as %r, are not in the training videos.",
            *(len(unseen), len(labels), unseen[0]),
        )
    spellings: dict[str, str] = {}
    for label in classes:
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            log.warning("%r and %r are two classes; if they are one, spell it alike.", other, label)
    return classes


def _groups(named: Named, config: DataConfig) -> dict[str, str]:
    groups: dict[str, str] = {}
    if column := group_column(config):
        for name, recording in named:
            cells = {column_name(key): cell for key, cell in recording.columns.items()}
            if column_name(column) not in cells:
                choices = ", ".join(["folder", *recording.columns])
                raise ArgumentError(f"{name} has no {column!r}; --data.group_by can be {choices}")
            add_to_group(groups, name, cells[column_name(column)])
    return groups


def _warn_of_listings(named: Named, splits: Splits, config: DataConfig) -> None:
    listings = Counter(name for name, _ in named)
    if repeated := [name for name, count in listings.items() if count > 1]:
        log.warning(
            "%d video(s), such as %s, are labelled more than once; each gets all its intervals.",
            *(len(repeated), repeated[0]),
        )
    rows = [row for examples in splits.values() for row in examples]
    eventful = {row.name for row in rows if row != Example(row.name, config.background)}
    if empty := sorted({row.name for row in rows} - eventful):
        log.warning(
            "%d video(s), such as %s, have no interval, so nothing happens in them. "
            "If they have yet to be labelled, remove them from the labels.",
            *(len(empty), empty[0]),
        )
