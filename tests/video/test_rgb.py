from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from tests.video.numbered_videos import assert_shows, cell_colours, grid, picture, write_video
from tsm.video.readers import open_video
from tsm.video.rgb import to_rgb

PQ, HLG = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67
BT709_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]


def hdr_signal(light, transfer):
    """Of BT.709 light in which 1 is the 203 nits of white, by ITU-R BT.2100."""
    nits = 203 * light @ np.transpose(BT709_TO_BT2020)
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-1 / 6)
    bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def read_as_hdr(light, transfer, path):
    signal = (hdr_signal(light, transfer) * 65535).round().astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(signal.repeat(12, 0).repeat(16, 1), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="bt2020", dst_color_range="MPEG")
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "1"}, width=64, height=48)
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p10le"
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, 9, 9
        container.mux(stream.encode(frame) + stream.encode(None))
    assert open_video(path).is_hdr
    return cell_colours(open_video(path).read([0])[0])


def ffmpeg_tonemap(light):
    graph = av.filter.Graph()
    source = graph.add_buffer(width=4, height=4, format="gbrpf32le", time_base=Fraction(1))
    curve = graph.add("tonemap", f"mobius:desat=0:peak={1000 / 203}")
    graph.link_nodes(source, curve, graph.add("buffersink")).configure()
    graph.push(av.VideoFrame.from_ndarray(light.astype(np.float32), "gbrpf32le"))
    return 255 * graph.pull().to_ndarray() ** (1 / 2.4)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_is_close_to_ffmpegs_tonemap(transfer, tmp_path):
    brightness = np.geomspace(0.02, 4, 16).reshape(4, 4, 1)
    light = brightness * np.random.default_rng(0).uniform(0.15, 1, (4, 4, 3))
    colours = read_as_hdr(light, transfer, tmp_path / "a.mp4")
    assert np.abs(colours - ffmpeg_tonemap(light)).max() < 6


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_and_sdr_of_one_scene_look_alike(transfer, tmp_path):
    colours = read_as_hdr((grid(5) / 255) ** 2.4, transfer, tmp_path / "a.mp4")
    difference = np.abs(colours - grid(5)).max(axis=-1)
    assert difference[grid(5).max(axis=-1) <= 128].max() < 3
    assert difference.max() < 0.1 * 255  # the curve keeps room above white for highlights
    assert np.abs(colours - ffmpeg_tonemap((grid(5) / 255) ** 2.4)).max() < 6


@pytest.mark.parametrize(
    ("tag", "primaries", "coded_with"),
    [
        (3, ColorPrimaries.UNSPECIFIED, "itu601"),
        (8, ColorPrimaries.BT709, "itu601"),
        (10, ColorPrimaries.UNSPECIFIED, "bt2020"),
        (12, ColorPrimaries.BT709, "itu709"),
        *((tag, ColorPrimaries.BT2020, "bt2020") for tag in (11, 12, 13, 14)),
    ],
)
def test_colour_matrix_that_ffmpeg_refuses(tag, primaries, coded_with):
    frame = av.VideoFrame.from_ndarray(picture(5))
    frame = frame.reformat(format="yuv420p", dst_colorspace=coded_with)
    frame.colorspace, frame.color_primaries = tag, primaries
    assert_shows([to_rgb(frame, VideoReformatter())], [5])


def test_yuv_that_is_tagged_as_rgb():
    frame = av.VideoFrame.from_ndarray(picture(5)).reformat(format="yuv420p")
    frame.colorspace = 0
    assert_shows([to_rgb(frame, VideoReformatter())], [5])


def test_a_shrunk_frame_is_as_bright_as_the_whole_one(tmp_path):
    video = open_video(write_video(tmp_path / "v.mp4", [5], draw=lambda n: picture(n, 360, 644)))
    ((_, small),) = video.pictures([0], 90)
    assert small.mean((0, 1)) == pytest.approx(video.read([0]).numpy().mean((0, 1, 2)), abs=0.5)
