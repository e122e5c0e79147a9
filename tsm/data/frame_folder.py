"""A folder of numbered images, read as a video. Pairs of x and y images are optical flow."""

import hashlib
import re
from pathlib import Path

from PIL import Image

from tsm.data.images import decode_image, shrunk_pixels
from tsm.data.video import Pictures, Video, file_digest, image_names
from tsm.errors import VideoError

NUMBER = re.compile(r"\d+")
# As in flow_x_00001.jpg, x_00001.jpg and 000042-x_00001.jpg.
AXIS = re.compile(r"(?<![A-Za-z])[xy](?=_\d+\.\w+$)")


class FrameFolder(Video):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        names = list(image_names(path))
        axes = [[n for n in names if (axis := AXIS.search(n)) and axis[0] == a] for a in "xy"]
        self.is_flow = all(axes) and sum(map(len, axes)) == len(list(filter(NUMBER.search, names)))
        series = [_frame_names(path, group) for group in (axes if self.is_flow else [names])]
        if self.is_flow and [AXIS.sub("y", name) for name in series[0]] != series[1]:
            raise VideoError(f"{path}: the x and y images of the flow do not pair up")
        self._frames = list(zip(*series, strict=True))

    def __len__(self) -> int:
        return len(self._frames)

    def digest(self) -> bytes:
        digests = (file_digest(self.path / name) for names in self._frames for name in names)
        return hashlib.sha256(b"".join(digests)).digest()

    def _pictures(self, indices: list[int], short_side: int) -> Pictures:
        names: dict[tuple[int, int], str] = {}
        for index in indices:
            images = []
            try:
                for name in self._frames[index]:
                    images.append(decode_image(self.path / name, self.path / name))
                    names.setdefault(images[-1].size, name)
            except VideoError as error:
                yield index, error
                continue
            if len(names) > 1:
                raise VideoError(f"{self.path}: {' and '.join(names.values())} differ in size")
            yield index, shrunk_pixels(_field(*images) if self.is_flow else images[0], short_side)


def _field(x: Image.Image, y: Image.Image) -> Image.Image:
    return Image.merge("RGB", (x.getchannel(0), y.getchannel(0), Image.new("L", x.size, 128)))


def _frame_names(folder: Path, images: list[str]) -> list[str]:
    """The numbered images in order. One without a number, such as cover.jpg, is no frame."""
    names: dict[tuple[int, ...], str] = {}
    series: dict[str, str] = {}
    for name in images:
        stem = name.rpartition(".")[0]
        numbers = tuple(map(int, NUMBER.findall(stem)))
        if not numbers:
            continue
        series.setdefault(NUMBER.sub("0", stem), name)
        if len(series) > 1:
            first, second = sorted(series.values())
            raise VideoError(
                f"{folder}: {first} and {second} belong to different series of images; "
                "keep one series in a folder"
            )
        if names.setdefault(numbers, name) != name:
            raise VideoError(f"{folder}: {names[numbers]} and {name} have the same number")
    if not names:
        raise VideoError(f"{folder}: the folder holds no numbered JPEG or PNG images")
    return [names[numbers] for numbers in sorted(names)]
