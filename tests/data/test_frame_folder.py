import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.data.numbered_videos import assert_shows, picture
from tsm.data.readers import open_video
from tsm.errors import VideoError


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
