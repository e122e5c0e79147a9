"""A picture of labelled intervals: a row a recording, a colour a class."""

from collections import Counter
from pathlib import Path

from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.typing import ColorType

from tsm.data.catalog.text import escaped
from tsm.data.interval_report import Timeline, extent_of, worth_drawing
from tsm.files import writing
from tsm.fonts import font_families

MAX_ROWS = 60
MAX_LETTERS = 40
HEIGHT = 0.8  # of a row
# The strong shades of tab20 and then the pale ones, without the greys.
COLOURS = [colormaps["tab20"](n + pale) for pale in (0, 1) for n in range(0, 20, 2) if n != 14]
RECORDING, OTHER = "0.92", "0.45"


def save_interval_plot(path: Path, timelines: list[Timeline]) -> None:
    drawn = worth_drawing(timelines, MAX_ROWS)
    counts = Counter(label for timeline in drawn for _, _, label in timeline["intervals"])
    commonest = sorted(label for label, _ in counts.most_common(len(COLOURS)))
    colours: dict[str, ColorType] = dict(zip(commonest, COLOURS, strict=False))
    longest = max(map(extent_of, drawn)) or 1
    unit = 60 if longest > 600 else 1

    boxes = []
    fills: list[ColorType] = []
    for row, timeline in enumerate(drawn):
        seconds, top = extent_of(timeline), row - HEIGHT / 2
        boxes.append(_box(0, seconds / unit, top, HEIGHT))
        fills.append(RECORDING)
        intervals = sorted((a, b or seconds or longest, c) for a, b, c in timeline["intervals"])
        lanes = _lanes([(start, end) for start, end, _ in intervals])
        height = HEIGHT / (max(lanes, default=0) + 1)
        for (start, end, label), lane in zip(intervals, lanes, strict=True):
            boxes.append(_box(start / unit, end / unit, top + lane * height, height))
            fills.append(colours.get(label, OTHER))
    legend = [(name[:MAX_LETTERS], colour) for name, colour in colours.items()]
    legend += [(f"({len(counts) - len(colours)} others)", OTHER)] * (len(counts) > len(colours))

    figure = Figure((11, 1.4 + 0.25 * max(len(drawn), len(legend))), layout="constrained")
    axes = figure.subplots()
    # An edge keeps a short event in a long recording visible.
    axes.add_collection(PolyCollection(boxes, facecolors=fills, edgecolors=fills, linewidths=0.5))
    axes.set(xlim=(0, longest / unit), ylim=(len(drawn) - 0.5, -0.5))
    axes.set_xlabel("minutes" if unit == 60 else "seconds")
    axes.set_title(f"{len(drawn)} of {len(timelines)} recordings")
    names = [escaped(timeline["video"])[-MAX_LETTERS:] for timeline in drawn]
    with font_families("".join([*names, *colours])) as family, writing(path) as file:
        axes.set_yticks(range(len(names)), names, parse_math=False, family=family, fontsize=8)
        # The names go in afterwards, as matplotlib drops one that starts with an underscore.
        patches = [Patch(color=colour, label="class") for _, colour in legend]
        texts = figure.legend(handles=patches, loc="outside right upper").texts if legend else []
        for text, (name, _) in zip(texts, legend, strict=True):
            text.set(text=name, parse_math=False, family=family, fontsize=8)
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _lanes(spans: list[tuple[float, float]]) -> list[int]:
    """For spans in order of their start, lanes in which none hides another."""
    ends: dict[int, float] = {}
    lanes = []
    for start, end in spans:
        lanes.append(next((lane for lane, busy in ends.items() if busy <= start), len(ends)))
        ends[lanes[-1]] = end
    return lanes


def _box(start: float, end: float, top: float, height: float) -> list[tuple[float, float]]:
    return [(start, top), (end, top), (end, top + height), (start, top + height)]
