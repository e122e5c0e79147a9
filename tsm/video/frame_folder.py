"""A folder of numbered images, read as a video. Pairs of x and y images are optical flow."""

import hashlib
from pathlib import Path

from PIL import Image

from tsm.errors import VideoError
from tsm.video.frame_names import flow_pairs, in_order, split_series
from tsm.video.images import decode_image, shrunk_pixels
from tsm.video.video import Pictures, Video, file_digest, image_names


class FrameFolder(Video):
    """Of RGB frames and flow side by side it reads the frames, unless it is told to take `flow`."""

    def __init__(self, path: Path, *, flow: bool = False) -> None:
        super().__init__(path)
        rgb, axes = split_series(path, image_names(path))
        self.is_flow, self._has_flow = bool(axes) and (flow or not rgb), bool(axes)
        self._frames = flow_pairs(path, *axes) if self.is_flow else [*zip(in_order(path, rgb))]

    def flow(self) -> Video | None:
        if self._has_flow and not self.is_flow:
            return FrameFolder(self.path, flow=True)
        return super().flow()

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
