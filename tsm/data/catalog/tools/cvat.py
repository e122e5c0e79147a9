"""CVAT's XML for video and for images, of a job, a task or a project."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from tsm.data.catalog.tools import choice
from tsm.data.catalog.tools.recording import Interval, Recording
from tsm.data.catalog.tools.videos import Videos

LABEL, TAG = "label", "tag"
PICTURES = "tasks of pictures"
NO_VALUE = ("", "false", "__undefined__")
STEP = re.compile(r"step\s*=\s*(\d+)")
Mark = tuple[int, int, Element, str, str]
"""The first frame and the one after the last, a shape or tag, its label, and LABEL or TAG."""


def wrote(_: Path, content: Any) -> bool:
    return isinstance(content, Element) and content.tag == "annotations"


def read(file: Path, document: Element, _: Videos) -> Iterator[Recording]:
    tasks = document.findall("meta/project/tasks/task")
    by_task = defaultdict(list)
    for element in (*document.findall("track"), *document.findall("image")):
        by_task[element.attrib["task_id"] if tasks else None].append(element)
    # In a project, frames count on through the tasks of each subset.
    offsets: dict[str, int] = defaultdict(int)
    alone = next((e for e in document.iterfind("meta/*") if e.tag in ("task", "job")), document)
    for task in tasks or [alone]:
        subset, first = task.findtext("subset", ""), int(task.findtext("start_frame") or 0)
        step = int(match[1]) if (match := STEP.search(task.findtext("frame_filter", ""))) else 1
        offset, last = offsets[subset], task.findtext("stop_frame")
        offsets[subset] += first + step * int(task.findtext("size") or 0)
        elements = by_task[task.findtext("id") if tasks else None]
        source = task.findtext("source") or (not tasks and document.findtext("meta/source"))
        pictures = [e for e in elements if not e.get("name", "frame_").startswith("frame_")]
        if not source and (pictures or task.findtext("mode") == "annotation"):
            yield Recording((), fault=PICTURES)
            continue
        images = [element for element in elements if element.tag == "image"]
        tracks = [_shapes(element, step) for element in elements if element.tag == "track"]
        intervals = [
            Interval(start - offset, end - offset, label, kind, in_frames=True)
            for marks in (*tracks, _tags_and_shapes(images, step))
            for start, end, label, kind in _runs(marks)
        ]
        own_name = file.absolute().parent.name if file.stem == "annotations" else file.stem
        name = task.findtext("name", "")
        yield Recording(
            (source,) if source else (name,) if tasks else (own_name, name),
            intervals,
            "" if subset == "default" else subset,
            labelled_frames=range(first, int(last) + step) if last else None,
            columns={"task": name, "assignee": task.findtext("assignee/username", "")},
        )


def _shapes(track: Element, step: int) -> Iterator[Mark]:
    """A shape holds until the next, which may be the first frame without the object."""
    shapes = sorted(track.iterfind("*[@frame]"), key=lambda shape: int(shape.attrib["frame"]))
    frames = [int(shape.attrib["frame"]) for shape in shapes]
    for shape, start, end in zip(shapes, frames, [*frames[1:], None], strict=False):
        # A skeleton may say so of each of its points only.
        parts = [shape] if "outside" in shape.attrib else shape.findall("*[@outside]") or [shape]
        if end != start and any(part.get("outside") != "1" for part in parts):
            yield start, start + step if end is None else end, shape, track.attrib["label"], LABEL


def _tags_and_shapes(images: list[Element], step: int) -> Iterator[Mark]:
    for frame, image in sorted(((int(i.attrib["id"]), i) for i in images), key=lambda i: i[0]):
        for mark in image.iterfind("*[@label]"):
            yield frame, frame + step, mark, mark.attrib["label"], TAG if mark.tag == TAG else LABEL


def _runs(marks: Iterable[Mark]) -> list[tuple[int, int, str, str]]:
    """Joins neighbouring frames that have the same label, or the same value of an attribute."""
    runs: list[tuple[int, int, str, str]] = []
    latest: dict[tuple[str, str, str], int] = {}
    for start, end, element, label, kind in marks:
        values = {a.attrib["name"]: (a.text or "").strip() for a in element.findall("attribute")}
        # A ticked box is a class by its name.
        values = {n: n if v == "true" else v for n, v in values.items() if v not in NO_VALUE}
        for source, value in (values | {kind: label}).items():
            place = latest.get(key := (label, source, value))
            if place is not None and runs[place][1] >= start:
                runs[place] = runs[place][0], end, value, source
            else:
                latest[key] = len(runs)
                runs.append((start, end, value, source))
    return runs


def choose(recordings: list[Recording], wanted: str | None) -> list[Recording]:
    """A label may name the object, and leave what it does to an attribute."""
    sources = choice.sources_of(recordings)
    if wanted:
        return choice.keep(recordings, choice.names_in(wanted, sources, sources))
    starts = defaultdict(set)
    for place, recording in enumerate(recordings):
        for interval in recording.intervals:
            starts[interval.source].add((place, interval.start))
    chosen = TAG if TAG in sources else LABEL
    # An attribute could hold the classes if every object has it, and it is no number or tick.
    rivals = [
        name
        for name, values in sources.items()
        if name not in (TAG, LABEL) and starts[name] >= starts[chosen]
        if values != [name] and any(character.isalpha() for character in "".join(values))
    ]
    if len(rivals) == 1 == len(sources[chosen]):
        (chosen,) = rivals
    elif rivals:
        raise choice.ambiguous("label or attribute", sources)
    if len(sources) > 1:
        choice.announce(chosen, [name for name in sources if name != chosen])
    return choice.keep(recordings, [chosen])
