"""Senders of video on this machine's loopback address, each on a free port."""

import re
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import av
import numpy as np
import pytest
import yaml

HOST = "127.0.0.1"
USER, PASSWORD = "viewer", "hunter2"
GREY = 90


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH; conda-forge has it")


def in_thread(work, *arguments):
    (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
    return thread


def self_signed(path, host="localhost"):
    """Writes a certificate, and its key beside it."""
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=camera"
    files = "-out", path, "-keyout", path.with_suffix(".key")
    name = "-addext", f"subjectAltName=DNS:{host}"
    subprocess.run([program("openssl"), *command.split(), *files, *name], check=True)
    return path


@contextmanager
def sending(content, hang=False, scheme="tcp"):
    """The URL of a server that sends `content` once."""
    done = threading.Event()

    def serve():
        with server.accept()[0] as connection:
            if scheme == "http":
                connection.recv(4096)
            connection.sendall(content)
            done.wait(None if hang else 0)

    with socket.create_server((HOST, 0)) as server:
        in_thread(serve)
        yield f"{scheme}://{HOST}:{server.getsockname()[1]}"
        done.set()


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if "/moved/" not in self.path:
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.replace("/moved/", "/new/"))
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, certificate=None):
    """The URL of a web server, which takes no range requests and redirects /moved to /new."""
    with ThreadingHTTPServer((HOST, 0), partial(_Handler, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        in_thread(server.serve_forever, 0.01)
        try:
            yield f"{'https://localhost' if certificate else f'http://{HOST}'}:{server.server_port}"
        finally:
            server.shutdown()


def _free_port(kind=socket.SOCK_STREAM, width=1):
    """The first of `width` free ports, which for RTP must be even."""
    while True:
        with suppress(OSError), ExitStack() as probes:
            first, *others = (probes.enter_context(socket.socket(type=kind)) for _ in range(width))
            first.bind((HOST, 0))
            port = first.getsockname()[1]
            for offset, probe in enumerate(others, start=1):
                probe.bind((HOST, port + offset))
            if port % width == 0:
                return port


class RTSPServer:
    """mediamtx with RTSP alone. Anyone may publish, and reading takes the password."""

    def __init__(self, folder, transports, certificate=None, port=None):
        self.port, self.secure_port = port or _free_port(), _free_port()
        rtp, srtp = (_free_port(socket.SOCK_DGRAM, 2) for _ in range(2))
        ports = {"rtsp": self.port, "rtsps": self.secure_port}
        ports |= {"rtp": rtp, "rtcp": rtp + 1, "srtp": srtp, "srtcp": srtp + 1}
        others = "api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt"
        settings = {
            **dict.fromkeys(others, False),
            **{f"{name}Address": f"{HOST}:{port}" for name, port in ports.items()},
            "rtspTransports": transports,
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": None},
        }
        if certificate:
            settings["rtspEncryption"], settings["rtspServerCert"] = "optional", str(certificate)
            settings["rtspServerKey"] = str(certificate.with_suffix(".key"))
        (folder / "mediamtx.yml").write_text(yaml.safe_dump(settings))
        command = [program("mediamtx"), "mediamtx.yml"]
        self._process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        self.wait_for(r"\[RTSPS\]" if certificate else r"\[RTSP\]")

    def wait_for(self, pattern):
        """The next line of the log that matches."""
        lines = []
        for line in self._process.stdout:
            if re.search(pattern, line):
                return line
            lines.append(line)
        raise RuntimeError(f"mediamtx ended: {lines}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    @contextmanager
    def publishing(self, name, transport="tcp"):
        """Sends grey frames until the block ends or the function that it yields is called."""
        stop = threading.Event()

        def send():
            for number in count():
                if stop.wait(0.01):
                    return container.close()
                frame.pts = number
                container.mux(stream.encode(frame))

        url = f"rtsp://{HOST}:{self.port}/{name}"
        container = av.open(url, "w", "rtsp", container_options={"rtsp_transport": transport})
        stream = container.add_stream("h264", 25, {"tune": "zerolatency", "g": "5"})
        stream.codec_context.width = stream.codec_context.height = 32
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), GREY, np.uint8), "rgb24")
        container.start_encoding()
        thread = in_thread(send)
        try:
            yield stop.set
        finally:
            stop.set()
            thread.join()


@contextmanager
def between(port, *, garbles_tcp=False):
    """A port that passes RTSP on to `port`, but has the server's UDP sent where nobody reads it.

    With `garbles_tcp` it lets UDP be, and answers a request for TCP as if UDP had been asked for.
    """

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(re.sub(*change, data))
            target.shutdown(socket.SHUT_WR)

    def serve():
        for _ in range(1 + garbles_tcp):
            with entrance.accept()[0] as client, socket.create_connection((HOST, port)) as server:
                in_thread(copy, client, server)
                copy(server, client)

    with ExitStack() as sockets:
        entrance = sockets.enter_context(socket.create_server((HOST, 0)))
        sinks = (first := _free_port(socket.SOCK_DGRAM, 2)), first + 1
        for sink in sinks:
            sockets.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((HOST, sink))
        change = rb"client_port=\d+-\d+", b"client_port=%d-%d" % sinks
        if garbles_tcp:
            change = rb"(?s)^(RTSP/1.0 200.*RTP/AVP)/TCP", rb"\1"
        in_thread(serve)
        yield entrance.getsockname()[1]
