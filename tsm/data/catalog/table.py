"""Comma-, semicolon- and tab-separated files with a header, as spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterator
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
        self.columns = _column_names(lines[header_line - 1], delimiter)

    def column(self, names: Collection[str], preferred: str | None = None) -> int | None:
        """Where the one column with any of `names` is."""
        names = [preferred] if preferred and preferred in self.columns else names
        found = [place for place, name in enumerate(self.columns) if name in names]
        if len(found) > 1:
            twins = " and ".join(repr(self.columns[place]) for place in found)
            raise bad_line(
                self.file, self.header_line, f"the columns {twins} mean the same; keep one"
            )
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


def find_table(file: Path, *wanted: Collection[str]) -> Table | None:
    """The table whose header has a column from each of the `wanted` sets of names."""
    lines = read_text(file).split("\n")
    for (number, line), delimiter in product(enumerate(lines[:LINES_BEFORE_HEADER], 1), DELIMITERS):
        columns = _column_names(line, delimiter)
        if all(any(column in names for column in columns) for names in wanted):
            return Table(file, lines, number, delimiter)
    return None


def _column_names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a line too long to be a header
        return []
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
