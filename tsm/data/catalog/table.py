"""Comma-, semicolon- and tab-separated files with a header, as spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from pathlib import Path

from tsm.data.catalog.text import bad_line, read_text

DELIMITERS = ",;\t|"
LINES_BEFORE_HEADER = 30


class Table:
    """`columns` are the header's cells in lower case and without punctuation: `videopath`."""

    def __init__(self, file: Path, lines: list[str], header_line: int, delimiter: str) -> None:
        self.file, self.header_line = file, header_line
        self._lines, self._delimiter = lines, delimiter
        self.header = [cell.strip() for cell in _cells(lines[header_line - 1], delimiter)]
        self.columns = [*map(column_name, self.header)]
        self.roles: dict[str, int] = {}

    def assign(self, roles: Mapping[str, str]) -> None:
        """Takes the user's word for which column is the path, the label and so on."""
        self.roles = {role: self.place_of(name) for role, name in roles.items()}

    def place_of(self, name: str) -> int:
        if self.header.count(name) == 1:
            return self.header.index(name)
        if (place := self._only({column_name(name)} - {""})) is None:
            cause = f"there is no column {name!r}; the header has {self.listed()}"
            raise bad_line(self.file, self.header_line, cause)
        return place

    def listed(self) -> str:
        return ", ".join(map(repr, filter(None, self.header)))

    def column(self, names: Collection[str], role: str) -> int | None:
        """Where the column for `role` is: one of that very name, or else with any of `names`."""
        if role in self.roles:
            return self.roles[role]
        taken = self.roles.values()
        place = self._only([role], taken)
        return self._only(names, taken) if place is None else place

    def _only(self, names: Collection[str], taken: Collection[int] = ()) -> int | None:
        found = [at for at, name in enumerate(self.columns) if name in names and at not in taken]
        if len(found) > 1:
            twins = " and ".join(repr(self.columns[place]) for place in found)
            cause = f"the columns {twins} mean the same; keep one, or choose with --data.columns"
            raise bad_line(self.file, self.header_line, cause)
        return found[0] if found else None

    def others(self, *used: int | None) -> dict[int, str]:
        """By their place, the columns that have a name and are not among `used`."""
        return {at: name for at, name in enumerate(self.columns) if name and at not in used}

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and a stripped cell for each column."""
        body = (f"{line}\n" for line in self._lines[self.header_line :])
        # Not strict, which would refuse a space after a closing quote.
        reader = csv.reader(body, delimiter=self._delimiter, skipinitialspace=True)
        width, header = len(self.columns), self._lines[self.header_line - 1].strip()
        following = self.header_line + 1
        try:
            for cells in reader:
                number, following = following, self.header_line + reader.line_num + 1
                if following > number + 1 or (cells and "\n" in cells[-1]):
                    self._check_quotes(number, following)
                cells = [cell.strip() for cell in cells]
                if any(cells[width:]):
                    cause = f"there are {len(cells)} cells under {width} columns"
                    raise bad_line(
                        self.file, number, f"{cause}; quote text with {self._delimiter!r}"
                    )
                # Files that were joined repeat their header.
                if any(cells) and self._lines[number - 1].strip("\ufeff \t") != header:
                    yield number, cells + [""] * (width - len(cells))
        except csv.Error as error:
            raise bad_line(self.file, following, f"{error}; is a quote left open?") from None

    def _check_quotes(self, first: int, stop: int) -> None:
        """A cell may span lines, but a stray quote must not swallow the rows after it."""
        lines = self._lines[first - 1 : stop - 1]
        try:
            list(csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise bad_line(self.file, first, "a quote is left open") from None


def find_table(file: Path, *wanted: Collection[str], text: str | None = None) -> Table | None:
    """The table whose header has a column from each of the `wanted` sets of names."""
    for table in _possible_tables(file, text):
        if all(any(column in names for column in table.columns) for names in wanted):
            return table
    return None


def likeliest_table(file: Path, *hints: Collection[str]) -> Table:
    """The header has the most of the first `hints`, then of the next, and then the most cells."""

    def merit(table: Table) -> list[int]:
        named = set(table.columns) - {""}
        return [*(len(named.intersection(names)) for names in hints), len(named)]

    return max(_possible_tables(file, None), key=merit)


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", cell).casefold())


def _possible_tables(file: Path, text: str | None) -> Iterator[Table]:
    lines = (read_text(file) if text is None else text).split("\n")
    for number, delimiter in product(range(min(len(lines), LINES_BEFORE_HEADER)), DELIMITERS):
        yield Table(file, lines, number + 1, delimiter)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a line too long to be a header
        return []
