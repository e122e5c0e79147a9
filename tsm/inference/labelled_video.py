"""Copies a video with its timeline's labels and a heat map of what the model looked at."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby, repeat
from pathlib import Path

import av
import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from tsm.data.augmentation import View
from tsm.errors import TSMError
from tsm.files import writing
from tsm.fonts import fonts_for
from tsm.inference.timeline import Segment
from tsm.inference.windows import Windows
from tsm.models.activations import class_activations
from tsm.models.network import TSM
from tsm.models.twin import evaluating
from tsm.video.video import MAX_PIXELS

TICK = Fraction(1, 90_000)
HEAT_OPACITY = 0.55
BT601 = 6  # what RGB is converted with; unless told, players assume BT.709 for large frames


def write_labelled_video(
    path: Path, windows: Windows, segments: list[Segment], model: TSM, classes: list[str]
) -> None:
    """H.264 without sound, each frame at its original time. Damaged frames are left out."""
    if not isinstance(model, TSM):
        raise TSMError(f"cannot write {path}: only a tsm.TSM has a heat map")
    shown: list[Segment | None] = [None] * (len(windows.edges) - 1)
    for segment in sorted(segments, key=lambda s: s.confidence):  # of several, the surest shows
        first, stop = np.searchsorted(windows.edges, [segment.start, segment.end])
        shown[first:stop] = [segment] * (stop - first)
    labels = [None if segment is None else classes.index(segment.label) for segment in shown]
    heat_maps, slot, pts = _heat_maps(windows, labels, evaluating(model)), -1, -1
    fonts = fonts_for("".join({segment.caption for segment in segments}))

    try:
        # A buffered write runs signal handlers, and PyAV would swallow what they raise.
        with writing(path) as file, av.open(file.raw, "w", "mp4") as container:
            rate = Fraction(len(windows.times) / windows.edges[-1]).limit_denominator(1001)
            stream = container.add_stream("h264", rate, {"preset": "veryfast"}, time_base=TICK)
            codec = stream.codec_context
            codec.colorspace = BT601
            numbers = list(range(len(windows.times)))
            for number, picture in windows.video.pictures(numbers, MAX_PIXELS, skip_damage=True):
                if picture is None:
                    continue
                time = windows.times[number]
                height, width = picture.shape[:2]
                if slot < 0:
                    codec.width, codec.height = width + width % 2, height + height % 2
                while time >= windows.edges[slot + 1]:
                    slot, heat, overlay = slot + 1, next(heat_maps), None
                image, current = Image.fromarray(picture), shown[slot]
                if current:
                    if overlay is None:
                        overlay = _overlay(image.size, heat, windows.steps.seen(height, width))
                        draw_caption(overlay, current.caption, fonts)
                    image.paste(overlay, mask=overlay)
                frame = av.VideoFrame.from_image(image)
                pts = max(pts + 1, round(time / TICK))  # two frames may share a time
                frame.pts, frame.time_base = pts, TICK
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise TSMError(f"cannot write {path}: {error.strerror}") from None


def _heat_maps(windows: Windows, labels: list[int | None], model: TSM) -> Iterator[np.ndarray]:
    """For each slot, from 0 to 1, how much each place speaks for the slot's label."""
    done, cold = 0, torch.zeros(1, 1, 1)
    for first, frames in windows.slide(windows.length):
        yield from [cold[0].numpy()] * (first - done)  # next to damage
        wanted = labels[first : first + windows.length]
        shown = {label for label in wanted if label is not None}
        maps = class_activations(model, torch.cat(frames)[None], shown)
        for offset in range(max(done - first, 0), windows.length):
            label = wanted[offset]
            heat = cold if label is None else maps[label]
            yield heat[offset * len(heat) // windows.length].numpy()
        done = first + windows.length
    yield from repeat(cold[0].numpy())


def _overlay(size: tuple[int, int], heat: np.ndarray, view: View) -> Image.Image:
    smooth = Image.fromarray(heat).resize((view.width, view.height), Image.Resampling.BICUBIC)
    strength = np.asarray(smooth).clip(0, 1)
    colours = colormaps["turbo"](strength, alpha=HEAT_OPACITY * strength, bytes=True)
    overlay = Image.new("RGBA", size)
    overlay.paste(Image.fromarray(colours), (view.left, view.top))
    return overlay


def draw_caption(image: Image.Image, text: str, fonts: dict[str, str]) -> None:
    """At the top left, and small enough to fit. `fonts` has a file for each character."""
    runs = [(file, "".join(run)) for file, run in groupby(text, fonts.__getitem__)]
    ems = sum(ImageFont.truetype(file, 100).getlength(run) for file, run in runs) / 100
    points = max(8, min(image.height // 16, int(image.width / (ems + 1))))
    draw, left = ImageDraw.Draw(image), points / 2
    for file, run in runs:
        font, place = ImageFont.truetype(file, points), (left, 1.5 * points)
        draw.text(place, run, "white", font, anchor="ls", stroke_width=2, stroke_fill="black")
        left += font.getlength(run)
