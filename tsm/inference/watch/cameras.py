"""Which sources to watch, and with what settings: those given, and those of a cameras file."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tsm.checkpoints.model_file import ModelInfo
from tsm.checkpoints.thresholds import Rule
from tsm.config import read_yaml, require, require_within
from tsm.data.preprocessing import Preprocessing, are_numbers
from tsm.errors import ArgumentError, TSMError, VideoError, masked
from tsm.inference.events import Detector
from tsm.progress import some
from tsm.video.connection import check_url, is_remote
from tsm.video.video import require_file

VERSION = 1
MAX_CAMERAS = 1000
EXAMPLE = "'cameras: {door: {source: rtsp://camera.local/live}}'"
NEITHER = "is no file, nor a URL such as rtsp://..."  # and is not quoted, as it may be a secret
SETTINGS = "source", "region", "threshold", "thresholds", "ca_file", "insecure"

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NEAR_VARIABLE = re.compile(r"\$(?:\{(?!\w+\})|([A-Za-z]\w+))")
_URL_PATH = re.compile(r"(://[^/\s]*)(\S*)")
_TOKEN = re.compile(r"[A-Za-z0-9]{16,}")
_BROKEN_URL = re.compile(r"[@?]|\w\w:")
_LOGIN = re.compile(r"[^/]*://[^/]*@")

File = str | PathLike[str]


@dataclass(frozen=True)
class Camera:
    name: str
    source: str = field(repr=False)
    steps: Preprocessing
    detector: Detector
    ca_file: File | None
    insecure: bool


def read_cameras(
    sources: File | int | Iterable[File | int],
    file: File | Mapping[str, Any] | None,
    info: ModelInfo,
    threshold: float,
    ca_file: File | None,
    insecure: bool,
) -> tuple[list[Camera], str | None]:
    """The cameras, and the webhook that the file names. Its settings win over the arguments."""
    found: dict[str, Camera] = {}

    def camera(name: str, source: str) -> Camera:
        detector = Detector.of(info, "live", threshold)
        return Camera(name, source, info.preprocessing, detector, ca_file, insecure)

    def keep(camera: Camera) -> None:
        _check_source(camera)
        names = (_hidden(camera.name) + (f" #{n}" if n > 1 else "") for n in count(1))
        name = next(name for name in names if name not in found)
        found[name] = replace(camera, name=name)

    given = [*sources] if isinstance(sources, Iterable) and type(sources) is not str else [sources]
    origin, folder, content = _open(file)
    named = content.get("cameras") or {}
    require_within("the number of sources", len(given) + len(named), 0, MAX_CAMERAS)
    for name, entry in named.items():
        try:
            keep(_described(camera(name, ""), entry, folder, info.classes))
        except TSMError as error:
            raise ArgumentError(_hidden(f"{origin}: camera {name}: {error}")) from None
    for source in map(_text, given):
        keep(camera(source, source))
    if not found:
        raise ArgumentError("there is nothing to watch: give a source, or a file with --cameras")
    webhook = content.get("webhook")
    return [*found.values()], None if webhook is None else _filled(str(webhook))


def _open(file: File | Mapping[str, Any] | None) -> tuple[str, Path, Mapping[str, Any]]:
    """What to call it, where its paths start, and what it holds."""
    if file is None:
        return "", Path(), {}
    if isinstance(file, str | PathLike):
        origin, folder, content = str(file), Path(file).parent, _read(Path(file))
    else:
        origin, folder, content = "cameras", Path(), file
    if isinstance(content, Mapping) and str(content.get("version", VERSION)) != str(VERSION):
        version = f"has format version {content['version']!r}; this tsm reads {VERSION}"
        raise ArgumentError(f"{origin} {version}. Upgrade tsm.")
    if not (isinstance(content, Mapping) and isinstance(content.get("cameras"), Mapping)):
        raise ArgumentError(f"{origin} must hold cameras by name, such as {EXAMPLE}")
    _check_keys(content, ("version", "cameras", "webhook"), f"{origin}: there is no setting")
    for name in content["cameras"]:
        is_name = isinstance(name, str) and bool(name.strip()) and name.isprintable()
        require(is_name, f"{origin}: a camera's name", name, "printable text")
        if name in ("version", "webhook"):  # it would pass for a camera, and post no line
            raise ArgumentError(f"{origin}: {name} is among the cameras; remove its indentation")
    return origin, folder, content


def _read(file: Path) -> Any:
    try:
        return read_yaml(file, str(file))
    except ArgumentError as error:  # PyYAML quotes a piece of the line, which may be a password
        raise ArgumentError(_hidden(re.sub(r":\n    .*\n +\^", "", str(error)))) from None


def _described(camera: Camera, entry: Any, folder: Path, classes: list[str]) -> Camera:
    settings = entry if isinstance(entry, Mapping) else {"source": entry}
    _check_keys(settings, SETTINGS, "there is no setting")
    for name in SETTINGS:
        if settings.get(name, None if name == "source" else "") is None:
            raise ArgumentError(f"{name} has no value")
    source, detector = _filled(_text(settings["source"])), camera.detector
    if source != str(settings["source"]) and not (is_remote(source) or (folder / source).exists()):
        raise ArgumentError(f"with its variables' values, the source {NEITHER}")
    if "threshold" in settings:
        detector = detector.at(_probability("threshold", settings["threshold"]))
    insecure, ca_file = settings.get("insecure", camera.insecure), settings.get("ca_file")
    require(isinstance(insecure, bool), "insecure", insecure, "true or false")
    return replace(
        camera,
        source=source if is_remote(source) else str(folder / source),
        steps=replace(camera.steps, region=settings.get("region", camera.steps.region)),
        detector=detector.with_rules(_rules(settings.get("thresholds", {}), detector, classes)),
        ca_file=folder / str(ca_file) if ca_file else camera.ca_file,
        insecure=insecure,
    )


def _rules(thresholds: Any, detector: Detector, classes: list[str]) -> dict[int, Rule]:
    require(isinstance(thresholds, Mapping), "thresholds", thresholds, "by class, as {fall: 0.6}")
    labels, rules = {classes[label]: label for label in detector.rules}, {}
    _check_keys(thresholds, labels, "the model has no events of the class")
    for name, given in thresholds.items():
        parts = given if isinstance(given, Mapping) else {"start": given}
        _check_keys(parts, [part.name for part in fields(Rule)], f"{name} has no setting")
        rule = detector.rules[labels[name]]
        if "start" in parts:
            rule = rule.at(_probability(f"the threshold of {name}", parts["start"]))
        rules[labels[name]] = replace(rule, **parts)
    return rules


def _probability(name: str, value: Any) -> float:
    holds = are_numbers([value]) and not isinstance(value, bool) and 0 < value <= 1
    require(holds, name, value, "a number above 0 and at most 1")
    return value


def _check_keys(given: Mapping[Any, Any], known: Collection[str], complaint: str) -> None:
    for key in given:
        if key not in known:
            close = get_close_matches(str(key), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {some([*known])}"
            raise ArgumentError(f"{complaint} {_hidden(str(key))}; {hint}")


def _text(source: object) -> str:
    if type(source) not in (str, int) and not isinstance(source, PathLike):
        kind = type(source).__name__
        raise ArgumentError(f"a source must be a URL, a file or a camera's number, not a {kind}")
    return str(source)


def _filled(text: str) -> str:
    """With each ${NAME} from the environment. Within a login, any character stays the value's."""
    for near in _NEAR_VARIABLE.finditer(text):  # or the camera would be sent it as its password
        if not near[1] or near[1] in os.environ:
            raise ArgumentError("write a variable as ${NAME}, and any other $ in a URL as %24")
    login_end = login.end() if (login := _LOGIN.match(text)) else -1

    def value(variable: re.Match[str]) -> str:
        if not (found := os.environ.get(variable[1])):
            raise ArgumentError(f"the environment variable {variable[1]} is empty or not set")
        return quote(os.fsencode(found), safe="") if variable.start() < login_end else found

    return _VARIABLE.sub(value, text)


def _hidden(text: str) -> str:
    """Also without what looks like a token in a URL's path, which is all the login of some."""
    return _URL_PATH.sub(lambda url: url[1] + _TOKEN.sub("***", url[2]), masked(text))


def _check_source(camera: Camera) -> None:
    source = camera.source
    if is_remote(source):
        try:
            check_url(source, camera.ca_file)
        except VideoError as error:
            raise VideoError(str(error).removeprefix(f"{masked(source)}: ")) from None
    elif _BROKEN_URL.search(source) and not Path(source).exists():
        raise ArgumentError(f"a source with an @, a ? or a colon {NEITHER}")
    else:
        require_file(Path(source))
