"""The file that lists a prepared folder's classes and splits."""

import json
import math
from pathlib import Path

from tsm.data.catalog.listing import Catalog, Example, ordered
from tsm.data.catalog.text import escaped
from tsm.errors import TSMError
from tsm.files import writing

MANIFEST = "prepared.json"
VERSION = 2


class ManifestError(TSMError):
    """The list is unreadable, which says nothing of the videos beside it."""


def write_manifest(folder: Path, catalog: Catalog, *, complete: bool) -> None:
    splits = {
        split: [[*e[:3], e.end if e.end < math.inf else None] for e in examples]
        for split, examples in catalog.splits.items()
    }
    record = {"version": 1, "complete": complete, "classes": catalog.classes}
    if _is_more_than_clips(catalog):
        record |= {"version": VERSION, "has_intervals": catalog.has_intervals}
        record |= {"background": catalog.background}
        record |= {"grouped_by": catalog.grouped_by, "groups": catalog.groups}
    with writing(folder / MANIFEST, replace=True) as file:
        file.write(f"{json.dumps(record | {'splits': splits})}\n".encode())


def _is_more_than_clips(catalog: Catalog) -> bool:
    """Whether a reader of version 1, which takes each row for a sample, would misread it."""
    if catalog.has_intervals or catalog.groups:
        return True
    if catalog.background is None:
        return False
    rows = {example for examples in catalog.splits.values() for example in examples}
    has_several_labels = len({(name, start, end) for name, _, start, end in rows}) < len(rows)
    return has_several_labels or any(example.label == catalog.background for example in rows)


def read_manifest(folder: Path, *, unfinished: bool = False) -> Catalog:
    file = folder / MANIFEST
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > VERSION:
            raise TSMError(f"{file} has format version {record['version']}. Upgrade tsm.")
        if not (record["complete"] or unfinished):
            raise TSMError(f"{folder} is only partly prepared; run `tsm prepare` again to continue")
        splits = {
            split: [
                Example(str(name), label and escaped(label), float(start), float(end or math.inf))
                for name, label, start, end in rows
            ]
            for split, rows in record["splits"].items()
        }
        background, grouped_by = record.get("background"), record.get("grouped_by")
        return Catalog(
            folder,
            [*map(escaped, record["classes"])],
            ordered(splits),
            prepared=True,
            has_intervals=bool(record.get("has_intervals")),
            groups={name: str(group) for name, group in record.get("groups", {}).items()},
            grouped_by=grouped_by and escaped(grouped_by),
            background=background and escaped(background),
        )
    except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", "cut short or damaged")
        remedy = f"run `tsm prepare` into {folder} again, which keeps the finished videos"
        raise ManifestError(f"{file}: {cause}; {remedy}") from None
