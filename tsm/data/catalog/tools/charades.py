"""The tables of Charades, and the file that names its classes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsm.data.catalog.clip_table import LABEL, PATH
from tsm.data.catalog.table import Table, find_table
from tsm.data.catalog.text import bad_line, numbered_lines
from tsm.data.catalog.tools.recording import Interval, Recording, if_stated, number
from tsm.data.catalog.tools.videos import Videos

CLASS_FILES = ("[!.]*classes.txt", "classes.txt")
CLASS_LINE = re.compile(r"(c\d+)\s+(.+)")


def wrote(file: Path, content: Any) -> Table | None:
    table = (
        find_table(file, ["id"], ["actions"], text=content) if isinstance(content, str) else None
    )
    return table if table and (PATH | LABEL).isdisjoint(table.columns) else None


def read(file: Path, content: Any, _: Videos) -> Iterator[Recording]:
    table, classes = wrote(file, content), _classes_beside(file)
    assert table
    for line, cells in table.rows():
        row, intervals = dict(zip(table.columns, cells, strict=False)), []
        try:
            for action in filter(str.strip, row["actions"].split(";")):
                if len(words := action.split()) != 3:
                    raise ValueError(f"expected a class, a start and an end, not {action!r}")
                if classes and words[0] not in classes:
                    raise ValueError(f"{words[0]} is not in the file of classes beside it")
                label = classes.get(words[0], words[0])
                intervals.append(Interval(number(words[1]), number(words[2]), label))
            if row.get("length") == "":
                raise ValueError("the length is missing; is the file cut short?")
            seconds = if_stated(row.get("length"))
        except ValueError as error:
            raise bad_line(file, line, error) from None
        yield Recording((row["id"],), intervals, seconds=seconds, columns=row)


def _classes_beside(file: Path) -> dict[str, str]:
    """The files of objects and verbs have other codes."""
    for path in sorted(path for pattern in CLASS_FILES for path in file.parent.glob(pattern)):
        matches = [CLASS_LINE.fullmatch(line) for _, line in numbered_lines(path)]
        if names := {match[1]: match[2] for match in matches if match}:
            return names
    return {}
