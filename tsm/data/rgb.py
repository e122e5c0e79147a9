"""From a decoded frame to the upright 8-bit RGB that a player shows on an ordinary screen."""

from functools import cache

import av
import numpy as np
from av.codec.context import Flags
from av.video.reformatter import (
    ColorPrimaries,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)
from av.video.stream import VideoStream
from PIL import Image, ImageFilter

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
# FFmpeg's scaler refuses any other colour matrix of H.273.
KNOWN_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
YCGCO, BT2020_CONSTANT_LUMINANCE = 8, 10

WHITE_NITS, PEAK_NITS = 203, 1000  # of paper and of highlights, by ITU-R BT.2408
KNEE = 0.3  # the share of white up to which light is left as it is
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
TABLE_SIDE = 52  # every fifth of the 256 levels


def crop_exactly(stream: VideoStream) -> None:
    """Call before decoding, or FFmpeg keeps a left margin that is awkward to cut."""
    stream.codec_context.flags |= Flags.unaligned


def to_rgb(
    frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int] | None = None
) -> np.ndarray:
    """[H, W, 3]. `size` is a width and height before any turn. Keep one `reformatter` a stream."""
    width, height = size or (frame.width, frame.height)
    method = Interpolation.BICUBIC if width < frame.width else Interpolation.BILINEAR
    if is_hdr := frame.color_trc in HDR_TRANSFERS:  # whose steep curve magnifies rounding
        method |= Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    picture = reformatter.reformat(
        frame, width, height, "rgb24", _stand_in_matrix(frame), interpolation=method, threads=1
    ).to_ndarray()
    if is_hdr:
        table = _tone_table(frame.color_trc, frame.color_primaries != ColorPrimaries.BT709)
        picture = np.array(Image.fromarray(picture).filter(table))
    return _upright(picture, frame)


def display_matrix(frame: av.VideoFrame) -> list[int]:
    """[a, b, c, d], such that the stored pixel (x, y) is shown at (a x + c y, b x + d y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return [1, 0, 0, 1]
    return np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].tolist()


def _stand_in_matrix(frame: av.VideoFrame) -> Colorspace | None:
    if frame.colorspace in KNOWN_MATRICES:
        return None
    if frame.colorspace == YCGCO:  # mostly a wrong tag, which players pass over
        return Colorspace.ITU601
    if frame.colorspace == BT2020_CONSTANT_LUMINANCE:
        return Colorspace.BT2020
    by_primaries = {1: Colorspace.ITU709, 9: Colorspace.BT2020}
    return by_primaries.get(frame.color_primaries, Colorspace.ITU601)


def _upright(picture: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Turn and mirror `picture` as the frame's display matrix says, to the nearest quarter turn."""
    a, b, c, d = display_matrix(frame)
    if a > abs(b) and d > 0:
        return picture
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    picture = picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    # NumPy copies a turned picture four times as fast by channels as by pixels.
    turned = np.empty(picture.shape, np.uint8)
    for channel in range(3):
        turned[..., channel] = picture[..., channel]
    return turned


@cache
def _tone_table(transfer: int, is_wide_gamut: bool) -> ImageFilter.Color3DLUT:
    """HDR to BT.709, along the curve of FFmpeg's `tonemap=mobius`."""
    levels = np.linspace(0, 1, TABLE_SIDE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], axis=-1)
    light = _nits(signal, transfer) / WHITE_NITS
    light = (light @ BT2020_TO_BT709.T if is_wide_gamut else light).clip(0)
    # Past the knee, a hyperbola that starts with a slope of 1 and reaches 1 at the peak.
    brightest = light.max(axis=-1, keepdims=True).clip(KNEE)
    excess, bend = brightest - KNEE, 1 / (1 - KNEE) - 1 / (PEAK_NITS / WHITE_NITS - KNEE)
    light *= (KNEE + excess / (1 + bend * excess)) / brightest
    return ImageFilter.Color3DLUT(TABLE_SIDE, (light.clip(0, 1) ** (1 / 2.4)).astype(np.float32))


def _nits(signal: np.ndarray, transfer: int) -> np.ndarray:
    """The light that a screen gives for an R'G'B' signal, by ITU-R BT.2100."""
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        return 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** 6.277395
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return PEAK_NITS * scene * (scene @ BT2020_LUMINANCE)[..., None] ** 0.2
