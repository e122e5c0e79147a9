import struct
import zlib

import pytest

from tests.video.numbered_videos import FIXTURES, remux
from tsm.data import open_video
from tsm.errors import VideoError
from tsm.video import packet_index


def test_a_video_of_huge_frames(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W16000 H9000 F25:1 C420\nFRAME\n")
    with pytest.raises(VideoError, match="16000 x 9000 is over the limit"):
        open_video(tmp_path / "a.y4m")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_image(tmp_path, side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(VideoError, match=r"1\.png: .*over the limit"):
        open_video(tmp_path).read([0])


def test_a_video_of_too_many_hours(tmp_path):
    def slow_down(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.pts * 10**6
        return packets

    with pytest.raises(VideoError, match="over the limit of 100 hours"):
        open_video(remux(FIXTURES / "mjpeg.avi", tmp_path / "a.mkv", slow_down))


@pytest.mark.parametrize("name", ["bt601.mp4", "h264.ts"])
def test_a_video_of_too_many_frames(name, monkeypatch):
    frames = len(open_video(FIXTURES / name))
    monkeypatch.setattr(packet_index, "MAX_FRAMES", frames)
    open_video(FIXTURES / name)
    monkeypatch.setattr(packet_index, "MAX_FRAMES", frames - 1)
    with pytest.raises(VideoError, match="over the limit"):
        open_video(FIXTURES / name)
