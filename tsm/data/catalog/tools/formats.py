"""Tells by its content which tool wrote a file."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipFile

from defusedxml import DefusedXmlException, ElementTree

from tsm.data.catalog.intervals import Length
from tsm.data.catalog.table import find_table
from tsm.data.catalog.text import read_json, read_text
from tsm.data.catalog.tools import (
    activitynet,
    boris,
    charades,
    cvat,
    elan,
    frames,
    label_studio,
    via,
)
from tsm.data.catalog.tools.recording import Recording
from tsm.data.catalog.tools.videos import Videos
from tsm.errors import TSMError

DOCUMENT_SUFFIXES = (".boris", ".eaf", ".json", ".xml")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
EXPORT_SUFFIXES = (*DOCUMENT_SUFFIXES, *TEXT_SUFFIXES, ".zip")
ZIPPED_FILE = "annotations.xml"
MAX_UNZIPPED_BYTES = 2**30
BEFORE_CONTENT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte-order marks and space


class Tool(NamedTuple):
    name: str
    wrote: Callable[[Path, Any], object]
    """Is given a file and its content: an XML element, what its JSON holds, or its text."""
    read: Callable[[Path, Any, Videos], Iterable[Recording]]
    choose: Callable[[list[Recording], str | None], list[Recording]] | None = None
    """Keeps the intervals that `data.labels_from` asks for."""
    to_seconds: Callable[[frames.Named, Mapping[str, Length], float | None], None] | None = None


TOOLS = (
    Tool("ELAN", elan.wrote, elan.read, elan.choose),
    Tool("CVAT", cvat.wrote, cvat.read, cvat.choose, frames.by_own_frames),
    Tool("BORIS", boris.wrote, boris.read),
    Tool("VIA 3", via.wrote, via.read, via.choose),
    Tool(
        "Label Studio",
        label_studio.wrote,
        label_studio.read,
        label_studio.choose,
        partial(frames.by_set_rate, default=label_studio.DEFAULT_RATE),
    ),
    Tool("ActivityNet or THUMOS", activitynet.wrote, activitynet.read),
    Tool("Charades", charades.wrote, charades.read),
)


def content_of(file: Path) -> Any:
    """None if it cannot be a tool's."""
    suffix = file.suffix.lower()
    try:
        if suffix == ".zip":
            return _unzipped(file)
        if suffix in DOCUMENT_SUFFIXES:
            with file.open("rb") as stream:
                head = stream.read(4096).lstrip(BEFORE_CONTENT)
                stream.seek(0)
                if head.startswith(b"<") or suffix == ".eaf":
                    return _parse_xml(file, stream)
            is_json = head.startswith(b"[") or b"{" in head or suffix == ".boris"
            return read_json(file) if is_json else None
    except OSError as error:
        raise TSMError(f"cannot read {file}: {error.strerror}") from None
    return _foreign_text(file) if suffix in TEXT_SUFFIXES else None


def tool_of(file: Path, content: Any) -> Tool | None:
    return next((tool for tool in TOOLS if tool.wrote(file, content)), None)


def is_exported_table(file: Path) -> bool:
    return file.suffix.lower() in TEXT_SUFFIXES and bool(tool_of(file, content_of(file)))


def _foreign_text(file: Path) -> str | None:
    """An export that was given the columns path and label has become the user's own table."""
    try:
        text = read_text(file)
    except TSMError:  # for the reader of tables to explain
        return None
    return None if find_table(file, ["path"], ["label"], text=text) else text


def _unzipped(file: Path) -> Element | None:
    try:
        with ZipFile(file) as archive:
            if ZIPPED_FILE not in archive.namelist():
                return None
            if archive.getinfo(ZIPPED_FILE).file_size > MAX_UNZIPPED_BYTES:
                raise TSMError(f"{file} unpacks to over 1 GiB; export its tasks one by one")
            with archive.open(ZIPPED_FILE) as stream:
                return _parse_xml(file, stream)
    except (BadZipFile, EOFError, RuntimeError, zlib.error) as error:
        raise TSMError(f"{file} is cut short or damaged: {error}") from None


def _parse_xml(file: Path, stream: IO[bytes]) -> Element | None:
    try:
        return ElementTree.parse(stream).getroot()
    except DefusedXmlException:
        raise TSMError(f"{file} defines XML entities, which no labelling tool does") from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise TSMError(f"{file}: the XML is cut short or damaged ({error})") from None
