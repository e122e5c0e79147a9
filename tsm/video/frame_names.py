"""What the names of a folder's images tell: which belong together, and in what order."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from tsm.errors import VideoError

# A minus right after a letter or a digit is a hyphen.
NUMBER = re.compile(r"((?<![^\W_])-)?(\d+)(?:[.,](\d+))?")
# As in flow_x_00001.jpg, flowx1.jpg, u_00001.jpg and 000042-x_00001.jpg.
FIRST_AXIS = re.compile(r"(?:(?<![a-z])|(?<=flow))[xu](?![a-z])", re.IGNORECASE)
SECOND_AXIS = str.maketrans("xuXU", "yvYV")
# A picture of the flow, as in flow_00001.jpg and flow_i_00001.jpg, but not one of its axes.
FLOW_PICTURE = re.compile(r"flow(?![a-z]|[\W_][xyuv](?![a-z]))", re.IGNORECASE)
YEAR_LAST = re.compile(r"(?<!\d)(\d\d)[-_.](\d\d)[-_.](?:19|20)\d\d(?=\D+\d)")
TWELVE_HOURS = re.compile(r"(?<!\d)(\d\d?)(?:\D\d\d){2}(?:\D\d+)?\W?[AP]M(?![a-z])", re.IGNORECASE)


def split_series(folder: Path, names: Iterable[str]) -> tuple[list[str], list[list[str]]]:
    """The RGB frames, and the x and y images of any flow. An image without a number is neither."""
    series = defaultdict(list)
    for name in names:
        pattern, numbers = NUMBER.subn("0", _stem(name))
        if numbers:
            series[pattern].append(name)
    if not series:
        raise VideoError(f"{folder}: the folder holds no numbered JPEG or PNG images")
    twins = (
        (x, x[: axis.start()] + axis[0].translate(SECOND_AXIS) + x[axis.end() :])
        for x in sorted(series)
        for axis in FIRST_AXIS.finditer(x)
    )
    axes = [series.pop(axis) for axis in next((pair for pair in twins if pair[1] in series), ())]
    rest = [names for pattern, names in series.items() if not FLOW_PICTURE.search(pattern)]
    if not rest and (not axes or "flow" not in axes[0][0].lower()):
        rest = list(series.values())
    if len(rest) > 1:
        first, second, *_ = sorted(map(min, rest))
        raise VideoError(
            f"{folder}: {first} and {second} belong to different series of images; "
            "keep one series in a folder"
        )
    return rest[0] if rest else [], axes


def flow_pairs(folder: Path, x: list[str], y: list[str]) -> Sequence[tuple[str, ...]]:
    x, y = in_order(folder, x), in_order(folder, y)
    if [NUMBER.findall(_stem(name)) for name in x] != [NUMBER.findall(_stem(name)) for name in y]:
        raise VideoError(f"{folder}: the x and y images of the flow do not pair up")
    return list(zip(x, y, strict=True))


def in_order(folder: Path, names: list[str]) -> list[str]:
    """One series, by its numbers from left to right."""
    _refuse_unordered_times(folder, names)
    columns = zip(*(NUMBER.findall(_stem(name)) for name in names), strict=True)
    values = (_values(c, i == 0 and names[0][0] == "-") for i, c in enumerate(columns))
    ordered = sorted(zip(zip(*values, strict=True), names, strict=True))
    for (number, name), (next_number, next_name) in pairwise(ordered):
        if number == next_number:
            raise VideoError(f"{folder}: {name} and {next_name} have the same number")
    return [name for _, name in ordered]


def _values(column: Sequence[tuple[str, str, str]], starts_with_minus: bool) -> Sequence[object]:
    """The numbers at one place in the names. It takes them all to tell what - and . mean."""
    signs, wholes, fractions = map(set, zip(*column, strict=True))
    is_signed = starts_with_minus or len(signs) > 1
    if fractions == {""}:
        return [int(sign * is_signed + whole) for sign, whole, _ in column]
    # After "take 2.", a counter goes 9, 10 or rises in even steps.
    counts = sorted(int(fraction or 0) for fraction in fractions)
    is_even = (
        len(wholes) == 1 and len(counts) > 2 and len({b - a for a, b in pairwise(counts)}) == 1
    )
    is_counter = is_even or any(f[1:].endswith("0") and f[0] != "0" for f in fractions)
    if is_counter and len(set(map(len, fractions))) > 1:
        return [(int(whole), int(fraction or 0)) for _, whole, fraction in column]
    return [Decimal(f"{sign * is_signed}{whole}.{fraction}") for sign, whole, fraction in column]


def _refuse_unordered_times(folder: Path, names: list[str]) -> None:
    """Such as 31-01-2024 before 01-02-2024, or 12.59.59 PM before 1.00.00 PM."""
    if not (YEAR_LAST.search(names[0]) or TWELVE_HOURS.search(names[0])):
        return
    dates = {date.groups() for name in names if (date := YEAR_LAST.search(name))}
    hours = {time[1] for name in names if (time := TWELVE_HOURS.search(name))}
    if hours > {"12"} or min(len({a for a, _ in dates}), len({b for _, b in dates})) > 1:
        raise VideoError(
            f"{folder}: names such as {min(names)} do not sort by time; "
            "number the frames, or put the year first and use 24 hours"
        )


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
