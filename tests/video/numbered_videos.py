"""Videos whose frames carry their own number, in the grid of tests/fixtures/videos/README.md."""

import json
from pathlib import Path

import av
import numpy as np

from tsm.video.video_file import ANY_METADATA

FIXTURES = Path(__file__).parents[1] / "fixtures" / "videos"
MANIFEST = {
    entry["file"]: entry for entry in json.loads((FIXTURES / "manifest.json").read_text("utf-8"))
}
PLAYABLE = [name for name, entry in MANIFEST.items() if entry["expect"] == "frames"]
BROKEN = [name for name in MANIFEST if name not in PLAYABLE]

BIT_CELLS = [1, 2, 4, 7, 8, 9, 10, 11, 13]
PARITY_CELL = 14
LIGHT, MID, DARK, RED, GREEN = 224, 128, 32, (200, 40, 40), (40, 180, 60)


def grid(number, gray=False):
    cells = np.full((16, 3), DARK, np.uint8)
    cells[0], cells[3] = LIGHT, MID
    cells[5], cells[6] = (MID, MID) if gray else (RED, GREEN)
    ones = [cell for bit, cell in enumerate(BIT_CELLS) if number >> bit & 1]
    cells[ones + [PARITY_CELL] * (len(ones) % 2)] = LIGHT
    return cells.reshape(4, 4, 3)


def picture(number, height=48, width=64):
    return grid(number).repeat(height // 4, 0).repeat(width // 4, 1)


def cell_colours(frame):
    def middles(length):
        return [
            slice(round((i + 0.3) * length / 4), round((i + 0.7) * length / 4)) for i in range(4)
        ]

    frame = np.asarray(frame)
    rows, columns = map(middles, frame.shape[:2])
    return np.array([[frame[row, column].mean((0, 1)) for column in columns] for row in rows])


def assert_shows(frames, numbers, gray=False):
    """The frames carry these numbers, upright and in the right colours."""
    colours = np.array([cell_colours(frame) for frame in frames])
    bits = colours.reshape(-1, 16, 3)[:, BIT_CELLS, 0] > MID
    assert (bits @ 2 ** np.arange(len(BIT_CELLS))).tolist() == [number % 512 for number in numbers]
    assert np.abs(colours - [grid(number, gray) for number in numbers]).max() <= 8


def write_video(
    path,
    numbers,
    codec="libx264",
    *,
    options=None,
    draw=picture,
    turn=None,
    mux=None,
    pix_fmt="yuv420p",
):
    """Encode at 25 frames a second, by default with a key frame every 12 and B-frames."""
    defaults = {
        "libx264": {"x264-params": "scenecut=0:b-adapt=0", "preset": "veryfast", "qp": "15"},
        "libx265": {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"},
        "libvpx": {},
        "libvpx-vp9": {},
    }.get(codec, {"qmin": "2", "qmax": "4"})
    with av.open(f"file:{path}", "w", container_options=mux) as container:
        stream = container.add_stream(codec, 25, options={"g": "12", **defaults, **(options or {})})
        encoder = stream.codec_context
        encoder.height, encoder.width = draw(0).shape[:2]
        encoder.pix_fmt, encoder.thread_count = pix_fmt, 1
        if turn:
            degrees, mirror = turn
            stream.set_display_rotation(degrees, hflip=mirror)
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(draw(number)), "rgb24")
            container.mux(stream.encode(frame.reformat(format=pix_fmt, threads=1)))
        container.mux(stream.encode(None))
    return path


def remux(source, target, edit):
    """Copy the packets that `edit` makes of the source's, without encoding them again."""
    with av.open(source) as old, av.open(target, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in edit([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return target


def decode_in_order(path):
    with av.open(path, **ANY_METADATA) as container:
        return np.stack(
            [f.to_ndarray(format="rgb24", threads=1) for f in container.decode(video=0)]
        )


def damage(path, start, noise=bytes(400)):
    """Overwrite the file from byte `start` on."""
    with Path(path).open("r+b") as file:
        file.seek(start)
        file.write(noise)


def textured(number):
    """As `picture`, with grain that makes packets as large as a camera's."""
    grain = np.random.default_rng(number).integers(-6, 7, (48, 64, 1))
    return (picture(number) + grain).astype(np.uint8)
