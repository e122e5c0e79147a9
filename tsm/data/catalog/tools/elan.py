"""ELAN's .eaf files, read and written."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tsm.data.catalog.text import escaped
from tsm.data.catalog.tools import choice
from tsm.data.catalog.tools.recording import OTHER_VIEWS, Interval, Recording, number
from tsm.data.catalog.tools.videos import Videos, spellings
from tsm.video.video import has_video_suffix

UNITS_A_SECOND = {"milliseconds": 1000, "PAL-frames": 25, "NTSC-frames": 30000 / 1001}
TIER_NAME = "tier_name"
NO_TIMES = "annotations without times"
NO_TIER = "files without the chosen tiers"
MIME_TYPES = {".mov": "video/quicktime", ".mp4": "video/mp4", ".mpg": "video/mpeg"}
SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
Span = tuple[float, float]


def wrote(_: Path, content: Any) -> bool:
    return isinstance(content, Element) and content.tag == "ANNOTATION_DOCUMENT"


def read(file: Path, document: Element, _: Videos) -> Iterator[Recording]:
    header = next(document.iter("HEADER"), document)
    if (unit := header.get("TIME_UNITS", "milliseconds")) not in UNITS_A_SECOND:
        raise ValueError(f"TIME_UNITS is {unit!r}")
    media = header.findall("MEDIA_DESCRIPTOR")
    if videos := [each for each in media if _is_video(each)]:
        paths = videos[0].get("RELATIVE_MEDIA_URL", ""), videos[0].get("MEDIA_URL", "")
    else:  # a video may still go by the name of the sound or of this file
        sound = media[0].get("EXTRACTED_FROM") or media[0].get("MEDIA_URL", "") if media else ""
        paths = PurePosixPath(spellings(sound or header.get("MEDIA_FILE", ""))[-1]).stem, file.stem
    origin = number((videos or media or [header])[0].get("TIME_ORIGIN") or 0)

    spans, intervals = _spans(document), []
    for tier in document.iter("TIER"):
        for annotation in tier.iterfind("ANNOTATION/*"):
            span = spans.get(annotation.attrib["ANNOTATION_ID"])
            start, end = ((time + origin) / UNITS_A_SECOND[unit] for time in span or [math.nan] * 2)
            value, name = annotation.findtext("ANNOTATION_VALUE", ""), tier.attrib["TIER_ID"]
            intervals.append(Interval(start, end, value, name, fault="" if span else NO_TIMES))
    tiers = frozenset(escaped(tier.attrib["TIER_ID"]) for tier in document.iter("TIER"))
    yield Recording(paths, intervals, tiers=tiers, passed_over=[OTHER_VIEWS] * len(videos[1:]))


def _is_video(medium: Element) -> bool:
    kind = medium.get("MIME_TYPE", "").partition("/")[0]
    return kind == "video" or (kind != "audio" and has_video_suffix(medium.get("MEDIA_URL", "")))


def _spans(document: Element) -> dict[str, Span]:
    """Annotations without times of their own share out their parent's evenly, as ELAN shows."""
    slots = document.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
    times = {slot.attrib["TIME_SLOT_ID"]: number(slot.get("TIME_VALUE")) for slot in slots}
    ends: dict[str, tuple[str, str]] = {}
    children: dict[str, dict[Element, list[str]]] = defaultdict(lambda: defaultdict(list))
    for tier in document.iter("TIER"):
        own = {
            a.attrib["ANNOTATION_ID"]: (a.attrib["TIME_SLOT_REF1"], a.attrib["TIME_SLOT_REF2"])
            for a in tier.iter("ALIGNABLE_ANNOTATION")
        }
        _fill_in(times, dict(own.values()))
        ends |= own
        for child in tier.iter("REF_ANNOTATION"):
            children[child.attrib["ANNOTATION_REF"]][tier].append(child.attrib["ANNOTATION_ID"])
    spans = {key: (times[a], times[b]) for key, (a, b) in ends.items() if a in times and b in times}
    parents = list(spans)
    while parents:
        start, end = spans[parent := parents.pop()]
        for siblings in children.pop(parent, {}).values():
            edges = itertools.pairwise(_evenly(start, end, len(siblings)))
            spans |= zip(siblings, edges, strict=True)
            parents += siblings
    return spans


def _fill_in(times: dict[str, float], following: dict[str, str]) -> None:
    for first in [slot for slot in following if slot in times]:
        chain = [first, following.pop(first)]
        while chain[-1] not in times and chain[-1] in following:
            chain.append(following.pop(chain[-1]))
        if chain[-1] in times:
            times |= zip(
                chain, _evenly(times[first], times[chain[-1]], len(chain) - 1), strict=True
            )


def _evenly(start: float, end: float, parts: int) -> list[float]:
    return [*(start + (end - start) * part / parts for part in range(parts)), end]


def choose(recordings: list[Recording], wanted: str | None) -> list[Recording]:
    """Nothing in the format says whether the class is an annotation's value or its tier's name."""
    sources = choice.sources_of(recordings)
    every = {tier for recording in recordings for tier in recording.tiers or ()}
    values = {label for labels in sources.values() for label in labels}
    # As `as_elan` writes them, and as they are after a correction.
    are_tiers = values <= every
    if wanted:
        names = choice.names_in(wanted, {TIER_NAME, *every}, sources)
        by_name, tiers = TIER_NAME in names, [name for name in names if name in every]
    elif len(sources) <= 1 or are_tiers or len(values) == 1:
        by_name, tiers = not values or (len(sources) > 1 and not are_tiers), []
        if sources and by_name:
            choice.announce("the tiers' names, since the annotations' values are all alike", [])
        elif sources and not are_tiers:
            choice.announce(f"the values in the tier {min(sources)}", [])
    else:
        raise choice.ambiguous("tier", sources, f"; {TIER_NAME} makes each tier a class")

    recordings = choice.keep(recordings, tiers or every)
    # In these tiers an annotation needs no value.
    classes = {tier for tier, labels in sources.items() if are_tiers or not labels}
    for recording in recordings:
        if tiers and not (recording.tiers or set()) & {*tiers}:
            recording.fault = NO_TIER
        recording.intervals = [
            i._replace(label=i.source) if by_name or (not i.label and i.source in classes) else i
            for i in recording.intervals
        ]
    return recordings


def as_elan(
    video: Path, events: Sequence[tuple[float, float, str, float]], duration: float
) -> bytes:
    """A tier a class, since the annotations of one tier cannot overlap."""
    date = datetime.now(UTC).isoformat(timespec="seconds")
    document = Element(
        "ANNOTATION_DOCUMENT", SCHEMA, AUTHOR="", DATE=date, FORMAT="3.0", VERSION="3.0"
    )
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    SubElement(
        header,
        "MEDIA_DESCRIPTOR",
        # ELAN does not quote its addresses.
        MEDIA_URL=escaped(f"file:///{video.absolute().as_posix().lstrip('/')}"),
        MIME_TYPE=MIME_TYPES.get(video.suffix.lower(), "video/*"),
    )
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(events))
    order = SubElement(document, "TIME_ORDER")
    slots: list[tuple[int, Element, str]] = []
    lanes: dict[str, dict[Element, int]] = defaultdict(dict)
    for place, (start, end, label, _) in enumerate(sorted(events), 1):
        first = round(1000 * max(start, 0))
        last, label = max(round(1000 * min(end, duration)), first + 1), escaped(label)
        tier = next((tier for tier, busy in lanes[label].items() if busy <= first), None)
        if tier is None:
            name = f"{label} ({len(lanes[label]) + 1})" if lanes[label] else label
            tier = SubElement(document, "TIER", LINGUISTIC_TYPE_REF="event", TIER_ID=name)
        lanes[label][tier] = last
        wrapper = SubElement(tier, "ANNOTATION")
        annotation = SubElement(wrapper, "ALIGNABLE_ANNOTATION", ANNOTATION_ID=f"a{place}")
        SubElement(annotation, "ANNOTATION_VALUE").text = label
        slots += [(first, annotation, "TIME_SLOT_REF1"), (last, annotation, "TIME_SLOT_REF2")]
    for place, (time, annotation, side) in enumerate(sorted(slots, key=lambda slot: slot[0]), 1):
        SubElement(order, "TIME_SLOT", TIME_SLOT_ID=f"ts{place}", TIME_VALUE=str(time))
        annotation.set(side, f"ts{place}")
    if not events:
        SubElement(document, "TIER", LINGUISTIC_TYPE_REF="event", TIER_ID="events")
    SubElement(document, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID="event", TIME_ALIGNABLE="true")
    indent(document)
    return tostring(document, "UTF-8", xml_declaration=True) + b"\n"
