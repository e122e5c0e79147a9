"""Rows as CSV that a spreadsheet shows as it is."""

import csv
import io
import re
from collections.abc import Iterable

FORMULA = re.compile(r"\s*[=+@-]")


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode(errors="surrogateescape")


def _cell(value: object) -> object:
    if isinstance(value, str) and FORMULA.match(value):
        return f"'{value}"  # or a spreadsheet would run it
    return round(value, 6) if isinstance(value, float) else value
