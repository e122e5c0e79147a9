"""Opens a camera or a stream URL with FFmpeg."""

import errno
import re
import ssl
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import av
from av.container import InputContainer

from tsm.errors import ArgumentError, VideoError
from tsm.video.video_file import ANY_METADATA

SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "srt", "tcp", "udp")
# Not "file": a playlist on a server must not get to name local files.
_PROTOCOLS = ",".join([*SCHEMES, "crypto", "httpproxy", "tls"])
# PyAV's wheels look only where Red Hat keeps them.
_DEBIAN_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")
TIMEOUT_SECONDS = 10
# FFmpeg ends a URL's host at the first / ? or #, even if that is in the middle of a password.
_SOUND_URL = re.compile(
    r"\w+://([^/?#]*@)?(?=[^/#])(\[[^/?#@]+\]|[^/?#@:\s]*)(:\d*)?([/?].*|#[^@]*)?"
)

# Any URL may lead on to TLS, so each is given its options.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)


class Interrupted(Exception):
    """Carries Ctrl-C or an exit, as its cause, out of a callback in which PyAV would swallow it."""


def scheme_of(source: str) -> str | None:
    return url[1].lower() if (url := re.match(r"(\w+)://", source)) else None


def camera_of(source: str) -> dict[str, Any] | None:
    """What `av.open` needs for a camera."""
    if sys.platform == "win32" and source.startswith("video="):
        return {"file": source, "format": "dshow"}
    if sys.platform == "darwin" and source.isdecimal():
        return {"file": source, "format": "avfoundation", "options": {"framerate": "30"}}
    if source.isdecimal() or source.startswith(("/dev/video", "/dev/v4l/")):
        return {"file": f"/dev/video{source}" if source.isdecimal() else source, "format": "v4l2"}
    return None


def is_remote(source: str) -> bool:
    """Whether it is a URL or a camera, and no file."""
    return bool(scheme_of(source) or camera_of(source)) and not Path(source).is_file()


def check_url(source: str, ca_file: str | PathLike[str] | None) -> None:
    """Finds the mistakes that no further attempt would cure."""
    if (scheme := scheme_of(source)) and not _is_available(scheme):
        schemes = ", ".join(filter(_is_available, SCHEMES))
        raise VideoError(f"{source}: with this build of PyAV, a URL must start with {schemes}")
    if scheme and not (_SOUND_URL.fullmatch(source) and source.isprintable()):
        raise VideoError(  # not quoted, as there is no telling where its password ends
            "a URL must be one line with a host, and a number for its port; "
            "in a password, write / ? and # as %2F %3F and %23"
        )
    if ca_file:
        _trust(ca_file, False)


def connect(
    source: str, ca_file: str | PathLike[str] | None, insecure: bool, is_guarded: bool = False
) -> InputContainer:
    """With `is_guarded`, the caller notices by itself when no packet comes."""
    if not (scheme := scheme_of(source)):
        return _open(**camera_of(source) or {})
    check_url(source, ca_file)
    url = scheme + source[len(scheme) :]
    options = {"protocol_whitelist": _PROTOCOLS, "tls_verify": "0" if insecure else "1"}
    system = ssl.get_default_verify_paths().cafile or _DEBIAN_CERTIFICATES
    if Path(ca_file or system).is_file():
        options["ca_file"] = str(ca_file or system)
    opened = partial(_open, url)
    if is_guarded and scheme.startswith("rtsp"):
        # PyAV's time-out takes the interpreter's lock at each read of the socket, many a frame.
        options["timeout"] = str(round(TIMEOUT_SECONDS * 1e6))
        opened = partial(opened, timeout=(TIMEOUT_SECONDS, None))
    try:
        if scheme.startswith("http") and ".m3u" in url.lower():
            return _open_playlist(url, options, _trust(ca_file, insecure))
        if scheme == "rtsp":
            # TCP passes a firewall and loses nothing. FFmpeg's own retreat from a silent UDP is
            # slow, and servers such as mediamtx refuse it.
            with suppress(av.InvalidDataError):  # some cameras answer with UDP all the same
                return opened(container_options=options | {"rtsp_flags": "prefer_tcp"})
        return opened(container_options=options)
    except av.FFmpegError as error:
        if error.errno != errno.EIO or not scheme.endswith("s") or insecure:
            raise
    raise VideoError(
        f"{source}: the secure connection failed, most likely as the server's certificate is not "
        "trusted or names another host; give it with --ca_file, or skip the check with --insecure"
    )


def _open(file: str, **arguments: Any) -> InputContainer:
    arguments.setdefault("timeout", TIMEOUT_SECONDS)
    return av.open(file, "r", **ANY_METADATA, **arguments)


def _is_available(scheme: str) -> bool:
    """FFmpeg looks a protocol up before it finds it forbidden, so nothing is connected to."""
    if scheme in SCHEMES:
        with suppress(av.ProtocolNotFoundError):
            with suppress(av.ArgumentError):
                _open(f"{scheme}://localhost:1", container_options={"protocol_whitelist": "none"})
            return True
    return False


def _trust(ca_file: str | PathLike[str] | None, insecure: bool) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise ArgumentError(f"ca_file must be a PEM file of certificates, got {ca_file}") from None
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _open_playlist(url: str, options: dict[str, str], trust: ssl.SSLContext) -> InputContainer:
    """FFmpeg forgets the TLS options for the parts of HLS, so each is opened here with them."""
    with suppress(OSError, HTTPException, ValueError):  # FFmpeg will meet and name the same fault
        response = urlopen(url, timeout=TIMEOUT_SECONDS, context=trust)
        response.close()
        url = response.url  # after a redirection, the parts are named from there
    if url.startswith("http:"):
        return _open(url, container_options=options)
    apart = {"http_persistent": "0", "http_multiple": "0"}
    return _open(url, container_options=options | apart, io_open=partial(_Download, options))


@contextmanager
def _carrying_interruptions() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as interruption:
        raise Interrupted from interruption


class _Download:
    """The bytes at a URL, as a file for FFmpeg to read."""

    @_carrying_interruptions()
    def __init__(self, ours: dict[str, str], url: str, _: int, given: dict[str, str]) -> None:
        container = _open(url, format="data", container_options=given | ours)
        self.close, self._packets, self._rest = container.close, container.demux(), b""

    @_carrying_interruptions()
    def read(self, size: int) -> bytes:
        data = self._rest or bytes(next(self._packets, b""))
        self._rest = data[size:]
        return data[:size]
