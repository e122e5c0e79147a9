"""JPEG and PNG frames, through Pillow."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from tsm.errors import VideoError
from tsm.video.video import MAX_PIXELS, check_frame_size, shrunk_size

END_OF_JPEG = b"\xff\xd9"


def decode_image(source: Path | BytesIO, path: Path) -> Image.Image:
    """The upright 8-bit RGB image in `source`. Errors name `path`."""
    try:
        with Image.open(source, formats=("JPEG", "PNG")) as image:
            check_frame_size(path, *image.size)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError:
        raise VideoError(
            f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels a frame; scale it down"
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise VideoError(f"{path}: cannot read the image ({error})") from error
    if image.mode == "I;16":  # which Pillow would clip, not scale
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def shrunk_pixels(image: Image.Image, short_side: int) -> np.ndarray:
    size = shrunk_size(*image.size, short_side)
    return np.asarray(image if size == image.size else image.resize(size, Image.Resampling.BICUBIC))


def encode_jpeg(picture: np.ndarray, quality: int, in_parallel: bool = False) -> bytes:
    """Pillow lets other threads run only while it writes to a real file."""

    def through(file: IO[bytes]) -> bytes:
        Image.fromarray(picture).save(file, "JPEG", quality=quality)
        file.seek(0)
        return file.read()

    if in_parallel:
        # A full disk fails the file, or cuts it short without Pillow noticing.
        with suppress(OSError), TemporaryFile(buffering=0) as file:
            if (jpeg := through(file)).endswith(END_OF_JPEG):
                return jpeg
    return through(BytesIO())
