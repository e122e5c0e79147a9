import json
import tracemalloc

import av
import numpy as np
import pytest
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from hypothesis import given
from hypothesis import strategies as st

from tests.video.numbered_videos import (
    FIXTURES,
    MANIFEST,
    PLAYABLE,
    assert_shows,
    decode_in_order,
    picture,
    remux,
    write_video,
)
from tsm.errors import VideoError
from tsm.video import pyav_video
from tsm.video.images import encode_jpeg
from tsm.video.readers import open_video
from tsm.video.video import has_video_suffix

OPEN_GOP = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}
B_FRAMES = {"bf": "2"}


def assert_reads_exactly(path, numbers):
    video = open_video(path)
    assert len(video) == len(numbers)
    frames = video.read(range(len(video)))
    assert_shows(frames, numbers)
    for index in range(len(video)):
        assert video.read([index])[0].equal(frames[index]), index


@pytest.fixture
def decoded(monkeypatch):
    """For each packet that a read gives to the decoder, the number of frames that came out."""
    calls, decode = [], pyav_video.decode

    def counting(stream, packet, number=0):
        frames = decode(stream, packet, number)
        calls.append(len(frames))
        return frames

    monkeypatch.setattr(pyav_video, "decode", counting)
    return calls


@pytest.mark.parametrize("name", PLAYABLE)
def test_odd_file(name):
    entry, video = MANIFEST[name], open_video(FIXTURES / name)
    size = (entry["stored_height"], entry["stored_width"])
    frames = video.read(range(len(video)))
    assert frames.shape == (entry["frames"], *(size[::-1] if entry["rotation"] % 180 else size), 3)
    assert frames.is_contiguous()
    assert_shows(frames, entry["indices"], entry["gray"])
    for index in range(len(video) - 1, -1, -7):
        assert video.read([index])[0].equal(frames[index]), index


@pytest.mark.parametrize("name", PLAYABLE)
def test_any_set_of_frames_equals_the_same_of_a_whole_read(name):
    video, random = open_video(FIXTURES / name), np.random.default_rng(0)
    whole = video.read(range(len(video)))
    near_keys = (video._index.keys["frame"][:, None] + np.arange(-2, 6)).ravel() % len(video)
    for pool in [np.arange(len(video)), near_keys] * 4:
        indices = random.choice(pool, size=random.integers(2, 12))
        assert video.read(indices).equal(whole[indices]), indices


def test_xvid_stub_that_is_marked_as_a_key():
    indices, numbers = [0, 4, 6, 15, 16, 19, 27], MANIFEST["xvid_packed.avi"]["indices"]
    frames = open_video(FIXTURES / "xvid_packed.avi").read(indices)
    assert_shows(frames, [numbers[index] for index in indices])


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_title_that_is_not_utf8(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    with av.open(FIXTURES / "mjpeg.avi") as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        new.metadata["title"] = stream.metadata["title"] = "cafe_"
        packet = next(old.demux(video=0))
        packet.stream = stream
        new.mux(packet)
    assert b"cafe_" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe_", "café ".encode("latin-1")))
    assert_reads_exactly(path, [0])


@pytest.mark.parametrize(
    ("name", "codec", "every"),
    [
        ("a.avi", "wmv2", 1),
        ("a.avi", "flv", 5),
        ("a.mov", "qtrle", 1),
        ("a.mp4", "libx264", 1),
        ("a.mp4", "libx264", 5),
        ("a.mkv", "libx265", 5),
        ("a.webm", "libvpx", 1),
        ("a.webm", "libvpx", 5),
    ],
)
def test_false_key_flags(name, codec, every, tmp_path):
    def mark(packets):
        for packet in packets[::every]:
            packet.is_keyframe = True
        return packets

    pixels = "rgb24" if codec == "qtrle" else "yuv420p"
    whole = write_video(tmp_path / f"whole_{name}", range(26), codec, pix_fmt=pixels)
    assert_reads_exactly(remux(whole, tmp_path / name, mark), range(26))


def test_palette_that_changes_midway(tmp_path):
    colours = np.array([[255, 200, 40, 40], [255, 40, 180, 60]], np.uint8)
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("rawvideo", 25, width=16, height=16, pix_fmt="pal8")
        for number in range(8):
            palette = colours[[number // 4] * 256]
            frame = av.VideoFrame.from_ndarray((np.zeros((16, 16), np.uint8), palette), "pal8")
            container.mux(stream.encode(frame))
    frames = open_video(tmp_path / "a.avi").read([2, 6])
    assert frames[:, 0, 0].tolist() == colours[:, 1:].tolist()


def test_codec_settings_that_change_midway(tmp_path):
    parts = [
        write_video(tmp_path / "a.flv", range(24)),
        write_video(tmp_path / "b.flv", range(24, 60), options={"coder": "cavlc"}),
    ]

    def join(packets):
        with av.open(parts[1]) as second:
            more = [packet for packet in second.demux(video=0) if packet.size]
            settings = second.streams.video[0].codec_context.extradata
        side_data = PacketSideData(
            packet_sidedata_type_from_literal("new_extradata"), len(settings)
        )
        side_data.update(settings)
        more[0].set_sidedata(side_data)
        for packet in more:
            packet.pts, packet.dts = packet.pts + 960, packet.dts + 960
        return packets + more

    assert_reads_exactly(remux(parts[0], tmp_path / "joined.flv", join), range(60))


@pytest.mark.parametrize(("codec", "editor"), [("libx264", "h264"), ("libx265", "hevc")])
@pytest.mark.parametrize("margins", [(6, 0, 0, 0), (0, 10, 0, 0), (18, 2, 14, 14)])
def test_crop_in_the_bitstream(codec, editor, margins, tmp_path):
    left, top, right, bottom = margins
    right, bottom = right + -(left + right) % 16, bottom + -(top + bottom) % 16
    padding = (top, bottom), (left, right), (0, 0)
    whole = write_video(
        tmp_path / f"whole.{editor}", range(3), codec, draw=lambda n: np.pad(picture(n), padding)
    )
    crop = f"crop_left={left}:crop_top={top}:crop_right={right}:crop_bottom={bottom}"
    with av.open(whole) as container, (tmp_path / f"a.{editor}").open("wb") as file:
        edit = av.BitStreamFilterContext(f"{editor}_metadata={crop}", container.streams.video[0])
        file.writelines(bytes(new) for old in container.demux() for new in edit.filter(old))
    frames = open_video(file.name).read(range(3)).numpy()
    inner = decode_in_order(whole)[:, top : top + 48, left : left + 64]
    assert frames.shape == inner.shape and np.abs(frames - inner.astype(int)).mean() < 1


@pytest.mark.parametrize("suffix", [".ts", ".mkv", ".mp4", ".avi", ".264"])
@pytest.mark.parametrize(("cut", "first"), [(0, 0), (5, 15), (25, 39), (37, 63)])
def test_intra_refresh(suffix, cut, first, tmp_path):
    """The key at 48 is numbered 0, so a recording that starts there is whole only with the next."""
    options = {"x264-params": "intra-refresh=1:scenecut=0:bframes=0"}
    whole = write_video(tmp_path / "whole.ts", range(76), options=options)
    video = open_video(remux(whole, tmp_path / f"cut{suffix}", lambda packets: packets[cut:]))
    expected = decode_in_order(whole)[-len(video) :]
    assert len(video) >= 76 - first
    assert np.array_equal(video.read(range(len(video))), expected)
    for index in range(0, len(video), 4):
        assert np.array_equal(video.read([index])[0], expected[index]), index


@pytest.mark.parametrize("name", ["a.mjpeg", "a.MJPG"])
@pytest.mark.parametrize("part", [b"", b"\r\n--cam\r\nContent-Type: image/jpeg\r\n\r\n"])
def test_motion_jpeg(name, part, tmp_path):
    jpegs = [part + encode_jpeg(picture(number), 95) for number in range(5)]
    (tmp_path / name).write_bytes(b"".join(jpegs).lstrip())
    assert has_video_suffix(name)
    assert_reads_exactly(tmp_path / name, range(5))


def test_a_photo_is_no_video(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(picture(0), 95))
    with pytest.raises(VideoError, match="not a video"):
        open_video(tmp_path / "a.jpg")


def test_real_files_match_decoding_in_order(external_data):
    folder, random = external_data / "videos" / "real", np.random.default_rng(0)
    for entry in json.loads((folder / "manifest.json").read_text()):
        video, expected = (
            open_video(folder / entry["file"]),
            decode_in_order(folder / entry["file"]),
        )
        assert len(video) == len(expected) == entry["frames"]
        indices = [0, *random.integers(len(video), size=8), len(video) - 1]
        assert np.array_equal(video.read(indices), expected[indices]), entry["file"]


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("audio_first.mp4", 2),
        ("clock_past_100_hours.mkv", 2),
        ("h264.mkv", 3.003),
        ("joined_midway.ts", 3),
        ("late_start.mp4", 2),
        ("one_frame.mp4", 1 / 30),
        ("variable_rate.mp4", 6),
        ("xvid_packed.avi", 2.36),
    ],
)
def test_duration(name, seconds):
    assert open_video(FIXTURES / name).duration == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("raw.h264", "libx264", None),
        ("raw_open_gop.h264", "libx264", OPEN_GOP),
        ("raw.265", "libx265", None),
        ("raw.hevc", "libx265", None),
        ("h264_b_frames.avi", "libx264", None),
        ("mpeg4_b_frames.avi", "mpeg4", B_FRAMES),
        ("mpeg4_b_frames.mp4", "mpeg4", B_FRAMES),
        ("open_gop.ts", "libx264", OPEN_GOP),
        ("intra_refresh.mp4", "libx264", {"x264-params": "intra-refresh=1:scenecut=0"}),
        ("interlaced.mts", "libx264", {"x264-params": "interlaced=1"}),
        ("layers.mp4", "libx265", {"x265-params": "log-level=none:temporal-layers=3"}),
        ("vp8.webm", "libvpx", None),
        ("h264.flv", "libx264", None),
        ("wmv2.wmv", "wmv2", None),
        ("mpeg2.vob", "mpeg2video", B_FRAMES),
        ("mpeg2.mxf", "mpeg2video", B_FRAMES),
    ],
)
def test_encoding(name, codec, options, tmp_path):
    path = write_video(tmp_path / name, range(30), codec, options=options)
    assert_reads_exactly(path, range(30))
    assert open_video(path).duration == pytest.approx(30 / 25)


@pytest.mark.parametrize("suffix", [".ts", ".mkv"])
def test_recording_that_starts_in_an_open_gop(suffix, tmp_path):
    whole = write_video(tmp_path / f"whole{suffix}", range(45), options={**OPEN_GOP, "g": "15"})
    path = remux(whole, tmp_path / f"late{suffix}", lambda packets: packets[5:])
    assert_reads_exactly(path, range(15, 45))


@pytest.mark.parametrize("suffix", [".h264", ".hevc"])
def test_joined_recordings_take_the_size_of_the_first(suffix, tmp_path):
    codec = "libx265" if suffix == ".hevc" else "libx264"
    small = write_video(tmp_path / f"small{suffix}", range(20), codec)
    large = write_video(
        tmp_path / f"large{suffix}", range(20, 40), codec, draw=lambda n: picture(n, 96, 96)
    )
    path = tmp_path / f"joined{suffix}"
    path.write_bytes(small.read_bytes() + large.read_bytes())
    assert open_video(path).read([30]).shape == (1, 48, 64, 3)
    assert_reads_exactly(path, range(40))


@pytest.mark.parametrize(
    ("name", "codec", "hide"),
    [
        ("dropped_frame.avi", "mpeg4", lambda data: b"\x00\x00\x01\xb6\x52\xcf"),
        ("reference_only.webm", "libvpx", lambda data: bytes([data[0] & ~0x10]) + data[1:]),
    ],
)
def test_packet_without_a_picture_is_no_frame(name, codec, hide, tmp_path):
    def edit(packets):
        old, new = packets[11], av.Packet(hide(bytes(packets[11])))
        new.pts, new.dts, new.time_base = old.pts, old.dts, old.time_base
        return [*packets[:11], new, *packets[12:]]

    whole = write_video(tmp_path / f"whole_{name}", range(24), codec)
    assert_reads_exactly(remux(whole, tmp_path / name, edit), [*range(11), *range(12, 24)])


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix(degrees, mirror, tmp_path):
    def stored(number):
        shown = picture(number)
        return np.rot90(shown[:, ::-1] if mirror else shown, -degrees // 90)

    path = write_video(tmp_path / "a.mp4", range(2), draw=stored, turn=(degrees, mirror))
    assert_reads_exactly(path, range(2))


def test_cover_art_is_not_the_video(tmp_path):
    with av.open(tmp_path / "song.mp4", "w") as container:
        sound = container.add_stream("aac", 8000)
        cover = container.add_stream("png", width=64, height=48, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(cover.encode(av.VideoFrame.from_ndarray(picture(0))) + cover.encode(None))
        container.mux(sound.encode(silence) + sound.encode(None))
    with av.open(tmp_path / "song.mp4") as container:
        assert container.streams.video
    with pytest.raises(VideoError, match="holds no picture"):
        open_video(tmp_path / "song.mp4")


@pytest.mark.parametrize(
    "name", ["h264.mkv", "vp9.webm", "mjpeg.avi", "animation.gif", "broken_cut_midway.mp4"]
)
@pytest.mark.parametrize("inside_packet", [0, 5])
def test_cut_file(name, inside_packet, tmp_path):
    with av.open(FIXTURES / name) as container:
        end = list(container.demux(video=0))[15].pos + inside_packet
    (tmp_path / name).write_bytes((FIXTURES / name).read_bytes()[:end])
    with pytest.raises(VideoError, match=f"{name}: .*cut short"):
        open_video(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "mux"), [("a.mkv", {"live": "1"}), ("a.mp4", {"movflags": "frag_keyframe+empty_moov"})]
)
def test_live_recording_is_not_taken_for_cut(name, mux, tmp_path):
    assert_reads_exactly(write_video(tmp_path / name, range(30), mux=mux), range(30))


@pytest.mark.parametrize("packets", range(6, 12))
def test_cut_transport_stream_is_a_shorter_video(packets, tmp_path):
    with av.open(FIXTURES / "h264.ts") as container:
        end = list(container.demux(video=0))[packets].pos
    (tmp_path / "cut.ts").write_bytes((FIXTURES / "h264.ts").read_bytes()[:end])
    length = len(open_video(tmp_path / "cut.ts"))
    assert length >= packets - 2
    assert_reads_exactly(tmp_path / "cut.ts", range(length))


def test_transport_stream_with_lost_packets(tmp_path):
    data = (FIXTURES / "h264.ts").read_bytes()
    (tmp_path / "lossy.ts").write_bytes(data[: 188 * 40] + data[188 * 45 :])
    video = open_video(tmp_path / "lossy.ts")
    assert len(video) == MANIFEST["h264.ts"]["frames"]
    with pytest.raises(VideoError, match=r"lossy\.ts: .*damaged"):
        video.read(range(len(video)))


def test_damage_is_reported_and_spares_other_frames(tmp_path):
    path = write_video(tmp_path / "damaged.mp4", range(36))
    with av.open(path) as container:
        key = list(container.demux(video=0))[12]
    data = bytearray(path.read_bytes())
    data[key.pos + 20 : key.pos + key.size] = bytes(key.size - 20)
    path.write_bytes(data)
    video = open_video(path)
    assert_shows(video.read([5, 30]), [5, 30])
    with pytest.raises(VideoError, match=r"damaged\.mp4: the video is damaged at frame 14"):
        video.read([14])


@given(
    st.sampled_from(PLAYABLE), st.floats(0, 1), st.binary(min_size=1, max_size=40), st.booleans()
)
def test_any_damage_gives_frames_or_a_video_error(tmp_path_factory, name, where, noise, cut):
    data = (FIXTURES / name).read_bytes()
    start = int(where * len(data))
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(data[:start] + (b"" if cut else noise + data[start + len(noise) :]))
    try:
        video = open_video(path)
        assert len(video.read([0, len(video) // 2, len(video) - 1])) == 3
    except VideoError as error:
        assert name in str(error)


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("long") / "long.ts", range(1200), options=OPEN_GOP)


@pytest.mark.parametrize("suffix", [".ts", ".mp4", ".mkv", ".avi"])
def test_few_frames_of_a_long_video_need_few_packets(suffix, long_video, decoded, monkeypatch):
    video = open_video(remux(long_video, long_video.with_name(f"copy{suffix}"), list))
    demuxed, packets_of = [], pyav_video.packets_of

    def counting(container, stream):
        for packet in packets_of(container, stream):
            demuxed.append(packet.size)
            yield packet

    monkeypatch.setattr(pyav_video, "packets_of", counting)
    assert_shows(video.read([100, 611, 1199]), [100, 611, 1199])
    assert len(decoded) <= 3 * 18
    assert len(demuxed) <= 3 * 48


@pytest.mark.parametrize("name", ["h264_long_gop.mp4", "hevc.mp4", "mpeg2.mpg"])
def test_non_reference_frames_are_skipped(name, decoded):
    video = open_video(FIXTURES / name)
    assert_shows(video.read(range(10, 70, 12)), range(10, 70, 12))
    assert sum(decoded) < 0.75 * len(decoded)


@pytest.mark.parametrize("suffix", [".mp4", ".h264"])
def test_memory_grows_only_by_the_index(suffix, long_video, tmp_path):
    def kept_and_peak_bytes(length):
        path = remux(long_video, tmp_path / f"{length}{suffix}", lambda packets: packets[:length])
        tracemalloc.start()
        video = open_video(path)
        video.read([len(video) - 1])
        measured = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return np.array(measured)

    kept_and_peak_bytes(100)  # Fills the caches of imports and libraries.
    kept, peak = (kept_and_peak_bytes(1200) - kept_and_peak_bytes(200)) / 1000
    # In bytes a frame; a Packet object alone would take more, without its data.
    assert kept < 16
    assert peak < 100
