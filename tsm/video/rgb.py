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

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
# FFmpeg's scaler refuses any other colour matrix of H.273.
KNOWN_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
YCGCO, BT2020_CONSTANT_LUMINANCE = 8, 10

WHITE_NITS, PEAK_NITS = 203, 1000  # of paper and of highlights, by ITU-R BT.2408
KNEE = 0.3  # the share of white up to which light is left as it is
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
TONE_MAPPED_ROWS = 32  # at a time, which stay in the processor's cache


def crop_exactly(stream: VideoStream) -> None:
    """Call before decoding, or FFmpeg keeps a left margin that is awkward to cut."""
    stream.codec_context.flags |= Flags.unaligned


def to_rgb(
    frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int] | None = None
) -> np.ndarray:
    """[H, W, 3]. `size` is a width and height before any turn. Keep one `reformatter` a stream."""
    width, height = size or (frame.width, frame.height)
    method = Interpolation.BICUBIC if width < frame.width else Interpolation.BILINEAR
    is_hdr = frame.color_trc in HDR_TRANSFERS
    pixels, matrix = "rgb48le" if is_hdr else "rgb24", _stand_in_matrix(frame)
    source = frame
    if 2 * width <= frame.width:  # where a plain mean is as good, in a third of the time
        method = Interpolation.AREA
        if frame.format.name in ("yuv420p", "yuvj420p"):  # and in half of that, plane by plane
            source = reformatter.reformat(
                frame, width, height, None, matrix, matrix, method, threads=1
            )
    rgb = reformatter.reformat(
        source, width, height, pixels, matrix, interpolation=method, threads=1
    )
    picture = rgb.to_ndarray()
    if is_hdr:
        bands = np.split(picture, range(TONE_MAPPED_ROWS, height, TONE_MAPPED_ROWS))
        picture = np.concatenate([_tone_mapped(band, frame) for band in bands])
    return _upright(picture, frame)


def planar(frame: av.VideoFrame, layout: str, reformatter: VideoReformatter) -> av.VideoFrame:
    """A GPU's frame as the CPU would have decoded it. Any other layout converts differently."""
    matrix = _stand_in_matrix(frame)
    return reformatter.reformat(frame, None, None, layout, matrix, matrix, threads=1)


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


def _tone_mapped(signal: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """16 bits of HDR to 8 of BT.709, along the curve of FFmpeg's `tonemap=mobius`."""
    light = _light_of_levels(frame.color_trc).take(signal.reshape(-1, 3).T)
    # No `@`, which would start threads of its own.
    if frame.color_trc == ColorTrc.ARIB_STD_B67:  # whose screens add contrast
        light *= np.einsum("c,cn", BT2020_LUMINANCE * (WHITE_NITS / PEAK_NITS), light) ** 0.2
    if frame.color_primaries != ColorPrimaries.BT709:
        light = np.einsum("dc,cn", BT2020_TO_BT709, light)
    # Past the knee, a hyperbola that starts with a slope of 1 and reaches 1 at the peak.
    brightest = light.max(axis=0).clip(KNEE)
    excess, bend = brightest - KNEE, 1 / (1 - KNEE) - 1 / (PEAK_NITS / WHITE_NITS - KNEE)
    light *= (KNEE + excess / (1 + bend * excess)) / brightest
    levels = (255 * light.clip(1e-9, 1) ** (1 / 2.4) + 0.5).astype(np.uint8)
    return np.stack(list(levels), axis=-1).reshape(signal.shape)


@cache
def _light_of_levels(transfer: int) -> np.ndarray:
    """What each 16-bit level stands for by ITU-R BT.2100, in multiples of white."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** 6.277395
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = PEAK_NITS * np.where(signal <= 0.5, signal**2 / 3, bright)
    return (nits / WHITE_NITS).astype(np.float32)
