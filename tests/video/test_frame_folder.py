import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.video.numbered_videos import assert_shows, picture
from tsm.data.flow import read_inputs
from tsm.errors import VideoError
from tsm.video.readers import open_video


def write_frames(folder, names):
    for number, name in enumerate(names):
        Image.fromarray(picture(number)).save(folder / name, quality=95)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("pattern", ["{}.png", "img_{:05}.jpg", "take 2.{}.JPEG", "{}_cam1.jpg"])
def test_numeric_order(pattern, first, tmp_path):
    write_frames(tmp_path, [pattern.format(first + number) for number in range(12)])
    video = open_video(tmp_path)
    assert (len(video), video.duration) == (12, None)
    assert_shows(video.read(range(12)), range(12))


@pytest.mark.parametrize(
    "stems",
    [
        "0.0 0.25 0.5 0.75 1.0 1.25 9.5 10.0 10.25",
        "0 0.04 0.08 0.12 0.16 0.2 1",
        "10.0 10.25 10.5 10.75",
        "t0,5s t0,75s t1s",
        "take2.5 take2.10 take2.15",
        "take2.1 take2.6 take2.11",
        "-10 -2 -1",
        "t_-1.5 t_-1.25 t_-0.5 t_0.0 t_0.5",
        "frame--2 frame--1 frame-0 frame-1",
        "clip_-001 clip_-002",
        "1700000000.9 1700000000.95 1700000001.0",
        "2024-01-31T23.59.59 2024-01-31T23.59.59.5 2024-02-01T00.00.00",
        "2024-01-31_23-59-59 2024-01-31_23-59-59.25 2024-01-31_23-59-59.5 2024-02-01_00-00-00",
        "0h00m59.5s 0h00m59.75s 0h01m00s",
        "31-01-2024_09-59-59 31-01-2024_10-00-00",
    ],
)
def test_names_that_are_times(stems, tmp_path):
    write_frames(tmp_path, [f"{stem}.png" for stem in stems.split()])
    video = open_video(tmp_path)
    assert_shows(video.read(range(len(video))), range(len(stems.split())))


@pytest.mark.parametrize(
    "others",
    [
        "flow_x_{} flow_y_{}",
        "x_{} y_{}",
        "u{} v{}",
        "flowX_{} flowY_{}",
        "{}_u {}_v",
        "flow_x_{} flow_y_{} flow_i_{}",
    ],
)
def test_rgb_frames_beside_their_flow(others, tmp_path):
    for level, pattern in enumerate(others.split(), 1):
        for number in range(3):
            Image.new("L", (64, 48), 10 * level).save(tmp_path / f"{pattern.format(number)}.png")
    assert open_video(tmp_path).is_flow
    write_frames(tmp_path, [f"img_{number}.jpg" for number in range(4)])
    video = open_video(tmp_path)
    assert not video.is_flow
    assert_shows(video.read(range(len(video))), range(4))
    assert read_inputs(video, range(4), 5, lambda _: [0])[:, 0, 0, :2].tolist() == [[10, 20]] * 5


def test_litter_is_ignored(tmp_path):
    write_frames(tmp_path, ["1.jpg", "2.jpg", "cover.jpg"])
    for name in ["._1.jpg", ".DS_Store", "Thumbs.db", "3.txt"]:
        (tmp_path / name).touch()
    (tmp_path / "4.jpg").mkdir()
    assert len(open_video(tmp_path)) == 2


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "no numbered"),
        (["img_1.jpg", "flow_x_1.jpg"], "different series"),
        (["img_1.jpg", "flower_1.jpg"], "different series"),
        (["31-01-2024_23-59.jpg", "01-02-2024_00-00.jpg"], "do not sort by time"),
        (["12.59.59 PM.jpg", "1.00.00 PM.jpg"], "do not sort by time"),
        (["1.jpg", "01.png"], "same number"),
    ],
)
def test_folder_that_is_no_video(names, cause, tmp_path):
    write_frames(tmp_path, names)
    with pytest.raises(VideoError, match=f"{tmp_path.name}: .*{cause}"):
        open_video(tmp_path)


@pytest.mark.parametrize(
    "pixels",
    [
        np.full((4, 6), 200, np.uint8),
        np.full((4, 6), 200 * 257, np.uint16),
        np.full((4, 6, 4), 200, np.uint8),
    ],
    ids=["gray", "16 bits", "alpha"],
)
def test_any_png_becomes_8_bit_rgb(pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "1.png")
    frames = open_video(tmp_path).read([0]).numpy()
    np.testing.assert_array_equal(frames, np.full((1, 4, 6, 3), 200, np.uint8), strict=True)


def test_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(picture(5))).save(tmp_path / "1.jpg", exif=exif, quality=95)
    assert_shows(open_video(tmp_path).read([0]), [5])


@pytest.mark.parametrize("name", ["1.jpg", "1.png"])
@pytest.mark.parametrize("share", [0, 0.1, 0.8])
def test_cut_image_is_named(name, share, tmp_path):
    write_frames(tmp_path, [name])
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(share * len(data))])
    with pytest.raises(VideoError, match=name):
        open_video(tmp_path).read([0])


def test_frames_of_different_sizes(tmp_path):
    write_frames(tmp_path, ["1.png"])
    Image.fromarray(picture(1, 96, 96)).save(tmp_path / "2.png")
    with pytest.raises(VideoError, match=r"1\.png and 2\.png differ in size"):
        open_video(tmp_path).read([0, 1])
