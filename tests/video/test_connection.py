import json
import shutil
import traceback
from contextlib import closing, suppress
from pathlib import Path

import av
import numpy as np
import pytest

from tests.inference.model_files import noise, write_model, write_timed_video
from tests.video import servers
from tests.video.servers import GREY, HOST, PASSWORD, USER, RTSPServer, self_signed, serving
from tsm.cli import main
from tsm.errors import ArgumentError, VideoError, masked
from tsm.inference.stream import Stream
from tsm.video import connection
from tsm.video.live import ENDED, read_source

RECORDING = Path(__file__).parents[1] / "fixtures/videos/h264.ts"
LOGIN = f"{USER}:{PASSWORD}@"


def read(source, **options):
    return read_source(source, lambda time: True, **options)


def assert_grey(source, **options):
    with closing(read(source, **options)) as frames:
        assert next(frames).pixels == pytest.approx(GREY, abs=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("model") / "model.safetensors"))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("certificate") / "camera.pem")


@pytest.fixture
def site(tmp_path):
    (tmp_path / "new").mkdir()
    shutil.copy(RECORDING, tmp_path / "new/a.ts")
    write_playlist(tmp_path / "new/a.m3u8", "a.ts", "a.ts")
    return tmp_path


def write_playlist(path, *parts):
    entries = "".join(f"#EXTINF:2,\n{part}\n" for part in parts)
    path.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n{entries}#EXT-X-ENDLIST\n")


@pytest.mark.parametrize("transport", ["udp", "tcp"])
def test_rtsp_is_labelled_until_its_publisher_stops(
    transport, model, tmp_path, monkeypatch, capsys
):
    with RTSPServer(tmp_path, ["tcp"] if transport == "tcp" else ["udp"]) as server:
        with server.publishing("door", transport) as stop:
            push = Stream.push
            monkeypatch.setattr(Stream, "push", lambda *given: stop() or push(*given))
            assert main(["stream", model, f"rtsp://{LOGIN}{HOST}:{server.port}/door"]) == 1
        assert transport.upper() in server.wait_for("is reading")
    out, err = capsys.readouterr()
    assert json.loads(out.splitlines()[0])["predictions"]
    assert err.endswith(f"error: rtsp://***@{HOST}:{server.port}/door: {ENDED}\n")


@pytest.mark.parametrize("garbles_tcp", [False, True])
def test_rtsp_finds_the_transport_that_gets_through(garbles_tcp, tmp_path):
    with RTSPServer(tmp_path, ["udp", "tcp"]) as server, server.publishing("door"):
        with servers.between(server.port, garbles_tcp=garbles_tcp) as port:
            assert_grey(f"rtsp://{LOGIN}{HOST}:{port}/door")
        assert ("UDP" if garbles_tcp else "TCP") in server.wait_for("is reading")


def test_rtsps_needs_a_trusted_certificate_for_its_host(tmp_path, certificate):
    with RTSPServer(tmp_path, ["tcp"], certificate) as server, server.publishing("door"):
        url = f"rtsps://{LOGIN}localhost:{server.secure_port}/door"
        for source, ca_file in (url, None), (url.replace("localhost", HOST), certificate):
            with pytest.raises(VideoError, match="--ca_file"):
                next(read(source, ca_file=ca_file))
        assert_grey(url, ca_file=certificate)
        assert_grey(url, insecure=True)


@pytest.mark.parametrize("name", ["new/a.ts", "new/a.m3u8", "moved/a.m3u8"])
def test_https_needs_a_trusted_certificate(name, site, certificate):
    with serving(site, certificate) as server:
        with pytest.raises(VideoError, match="--ca_file"):
            next(read(url := f"{server}/{name}"))
        assert list(read(url, insecure=True))
        last = list(read(url, ca_file=certificate))[-1]
        assert last.number == (59 if name.endswith("ts") else 119)


def test_a_certificate_is_trusted_by_flag_or_environment(site, certificate, model, monkeypatch):
    with serving(site, certificate) as server:
        command = ["stream", model, f"{server}/new/a.ts"]
        assert main(command) == 1
        assert main([*command, "--ca_file", str(certificate)]) == 0
        assert main([*command, "--insecure"]) == 0
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert main(command) == 0


def test_the_parts_of_a_playlist_are_checked_too(site, certificate):
    with serving(site, certificate) as server, serving(site, self_signed(site / "b.pem")) as other:
        for part in f"{other}/new/a.ts", f"file:{site}/new/a.ts":
            write_playlist(site / "b.m3u8", part)
            with pytest.raises(VideoError):
                next(read(f"{server}/b.m3u8", ca_file=certificate))


def test_ctrl_c_gets_out_of_a_playlist(site, certificate, monkeypatch):
    def open_until_interrupted(url, **arguments):
        if url.endswith(".ts"):
            raise KeyboardInterrupt
        return original(url, **arguments)

    original = connection._open
    monkeypatch.setattr(connection, "_open", open_until_interrupted)
    with serving(site, certificate) as server, pytest.raises(KeyboardInterrupt):
        next(read(f"{server}/new/a.m3u8", insecure=True))


def test_a_wrong_ca_file_is_named(site):
    with serving(site) as server:
        for ca_file in site / "absent.pem", RECORDING:
            with pytest.raises(ArgumentError, match="PEM file"):
                next(read(server, ca_file=ca_file))


@pytest.mark.parametrize(
    "rest",
    [
        *(
            f"me:{password}@cam/a"
            for password in ["hun#ter", "hun/ter", "hun?ter", "1#hun", "p@s#hun"]
        ),
        *["", "me:hun@/a", "me:hun", "cam :554/a", "cam/hun\r"],
    ],
)
def test_a_url_that_ffmpeg_would_misread_is_refused_unquoted(rest):
    with pytest.raises(VideoError, match="%23") as caught:
        connection.check_url(f"rtsp://{rest}", None)
    assert "hun" not in str(caught.value)


@pytest.mark.parametrize(
    "rest",
    ["me:p@s s:%23@cam:554/a b", "[::1]:554", "cam/@me?a=b@c#d", "@:1234", "?localport=1234"],
)
def test_an_unusual_url_is_sound(rest):
    connection.check_url(f"udp://{rest}", None)


def test_only_the_protocols_of_the_build_are_offered(monkeypatch):
    def open_without_srt(url, *arguments, **options):
        assert options["container_options"] == {"protocol_whitelist": "none"}
        return original(url.replace("srt:", "absent:"), *arguments, **options)

    original = av.open
    monkeypatch.setattr(av, "open", open_without_srt)
    offered = "http, https, rtmp, rtmps, rtp, rtsp, rtsps, tcp, udp"
    with pytest.raises(VideoError, match=f"must start with {offered}$"):
        next(read(f"srt://{HOST}:9000"))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("rtsp://me:p@ss/w d#?:@cam:554/a: 401", "rtsp://***@cam:554/a: 401"),
        ("/home/RTSP:/me:pw@cam/a", "/home/RTSP:/***@cam/a"),
        ("https://token@cam/a and http://me:pw@b", "https://***@cam/a and http://***@b"),
        ("'http://cam/a?user=me&pwd=a=b&x': no", "'http://cam/a?user=***&pwd=***&x': no"),
        ("rtsp://cam/user=me_password=pw.sdp", "rtsp://cam/user=***"),
        ("rtmp://cam/a?token: no", "rtmp://cam/a?***: no"),
        *((text, text) for text in ["https://a/@me/b.mp4", r"C:\a=b\me:x@c.mp4", "a/b?c=d"]),
    ],
)
def test_secrets_in_urls_are_masked(text, shown):
    assert masked(text) == masked(shown) == str(VideoError(text)) == shown


def test_neither_a_traceback_nor_ffmpeg_tells_the_password(site, caplog, request):
    level = av.logging.get_level()
    request.addfinalizer(lambda: av.logging.set_level(level))
    av.logging.set_level(av.logging.WARNING)
    write_playlist(site / "b.m3u8", "absent.ts")
    with serving(site) as server:
        for name in "absent.mp4", "b.m3u8":
            with pytest.raises(VideoError) as caught:
                next(read(f"{server.replace('//', f'//{LOGIN}')}/{name}?key={PASSWORD}"))
            assert caught.value.__context__ is None
            assert PASSWORD not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    "command",
    [
        "predict MODEL URL",
        "predict URL MODEL",
        "timeline MODEL URL",
        "timeline MODEL v.mkv URL",
        "features MODEL v.mkv URL --out f.npz",
        "evaluate MODEL URL",
        "inspect URL",
        "inspect list.csv",
        "inspect list.csv --json",
        "prepare URL out",
        "train URL",
        "import URL m.safetensors",
        "export MODEL URL",
    ],
)
def test_a_command_for_files_keeps_a_urls_password(command, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    url = f"rtsp://{LOGIN}{HOST}/door?key={PASSWORD}"
    write_timed_video(tmp_path / "v.mkv", noise(4), range(4))
    (tmp_path / "list.csv").write_text(f"path,label\nv.mkv,a\n{url},b\n")
    with suppress(SystemExit):
        main([{"MODEL": model, "URL": url}.get(word, word) for word in command.split()])
    told = "".join(capsys.readouterr())
    assert "***" in told and PASSWORD not in told
    if "features" in command:
        assert np.load("f.npz")["videos"].tolist() == ["v.mkv", masked(url)]
