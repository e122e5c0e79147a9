"""Draws a timeline: a row a class, a bar a segment."""

import io
from collections import defaultdict

from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tsm.fonts import font_families
from tsm.inference.timeline import Segment

MAX_ROWS = 30


def plot(title: str, segments: list[Segment], duration: float, kind: str) -> bytes:
    """`kind` is png, svg or pdf."""
    seconds: dict[str, float] = defaultdict(float)
    for segment in segments:
        seconds[segment.label] += segment.end - segment.start
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:MAX_ROWS]
    rows = {label: row for row, label in enumerate(name for name in seconds if name in longest)}
    others = [f"({len(seconds) - len(rows)} others)"] * (len(seconds) > len(rows))
    names, unit = [*rows, *others], 60 if duration > 600 else 1

    figure = Figure(figsize=(11, 1.6 + 0.25 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = PolyCollection(
        [_box(s.start / unit, s.end / unit, rows.get(s.label, len(rows))) for s in segments],
        array=[s.confidence for s in segments],
        norm=Normalize(0, 1),
        cmap="viridis_r",
    )
    axes.add_collection(bars)
    figure.colorbar(bars, label="confidence", format=PercentFormatter(1), pad=0.02)
    axes.set(xlim=(0, duration / unit), ylim=(max(len(names), 1) - 0.5, -0.5), axisbelow=True)
    axes.set_xlabel("minutes" if unit == 60 else "seconds")
    axes.grid(color="0.9")
    content, names = io.BytesIO(), [name[:60] for name in names]
    with font_families("".join([title, *names])) as family:
        axes.set_yticks(range(len(names)), names, parse_math=False, family=family)
        axes.set_title(title, parse_math=False, family=family)
        figure.savefig(content, format=kind, dpi=120)
    return content.getvalue()


def _box(start: float, end: float, row: int) -> list[tuple[float, float]]:
    return [(start, row - 0.4), (end, row - 0.4), (end, row + 0.4), (start, row + 0.4)]
