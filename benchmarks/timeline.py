"""Checks timelines and streams on a video that is joined from labelled clips.

    python -m benchmarks.timeline accuracy MODEL CLASS_FOLDERS [--clips 20] [--seed 0]
    python -m benchmarks.timeline memory MODEL CLASS_FOLDERS

The clips must have one size and one frame rate.
"""

import argparse
import random
from fractions import Fraction
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

import tsm
from tsm.data import open_video
from tsm.video.live import read_source
from tsm.video.pace import Pace


def join(clips: list[Path], path: Path) -> np.ndarray:
    """Returns the times at which the clips start, and the end."""
    videos = [open_video(clip) for clip in clips]
    rate = Fraction(len(videos[0]) / (videos[0].duration or 1)).limit_denominator(1001)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", rate, {"crf": "16", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = videos[0].read([0]).shape[1:3]
        for video in videos:
            for pixels in video.read(range(len(video))).numpy():
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return np.cumsum([0, *map(len, videos)]) / float(rate)


def loop(source: Path, path: Path, seconds: float) -> None:
    with av.open(source) as reader, av.open(path, "w") as writer:
        stream = reader.streams.video[0]
        assert stream.duration and stream.time_base
        copy = writer.add_stream_from_template(stream)
        for offset in range(0, round(seconds / stream.time_base), stream.duration):
            reader.seek(0)
            for packet in reader.demux(stream):
                if packet.pts is not None and packet.dts is not None:
                    if (packet.dts + offset) * stream.time_base >= seconds:
                        return
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = copy
                    writer.mux(packet)


def accuracy(model: str, clips: list[Path], joined: Path, edges: np.ndarray) -> None:
    recognizer = tsm.load(model)
    middles, segments = (edges[:-1] + edges[1:]) / 2, recognizer.timeline(joined)
    stream = recognizer.stream()
    answers = {
        frame.time: stream.push(frame.pixels)[0][0]
        for frame in read_source(str(joined), Pace(stream.interval).admits)
        if frame.pixels is not None
    }

    def streamed(times: np.ndarray) -> list[str]:
        return [answers[max(t for t in answers if t <= time)] for time in times]

    # A stream sees only the past, so its clip centres on the middle half a clip later.
    delay = stream.interval * recognizer._steps.num_segments / 2
    results = {
        "predict, on the separate clips": [recognizer.predict(clip)[0][0] for clip in clips],
        "timeline, at the middle": [
            next(s.label for s in segments if s.start <= time < s.end) for time in middles
        ],
        f"{stream.mode} stream, at the middle": streamed(middles),
        f"{stream.mode} stream, {delay:.1f} s after the middle": streamed(middles + delay),
    }
    for name, labels in results.items():
        right = sum(label == clip.parent.name for label, clip in zip(labels, clips, strict=True))
        print(f"{name}: {right} of {len(clips)}")


def peak_of_timeline(model: str, video: str) -> float:
    """In MiB. `getrusage` would also count the parent's memory, from before the exec."""
    tsm.load(model).timeline(video)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def memory(model: str, joined: Path) -> None:
    peaks = []
    for minutes in 6, 60:
        video = joined.with_name(f"{minutes}.mp4")
        loop(joined, video, 60 * minutes)
        with get_context("spawn").Pool(1) as process:
            peaks.append(process.apply(peak_of_timeline, (model, str(video))))
        print(f"{open_video(video).duration:.0f} s: a peak of {peaks[-1]:.0f} MiB", flush=True)
    print(f"ratio {peaks[1] / peaks[0]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["accuracy", "memory"])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--clips", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    clips = random.Random(arguments.seed).sample(
        sorted(arguments.data.glob("*/*")), arguments.clips
    )
    with TemporaryDirectory() as folder:
        joined = Path(folder, "joined.mp4")
        edges = join(clips, joined)
        if arguments.check == "accuracy":
            accuracy(arguments.model, clips, joined, edges)
        else:
            memory(arguments.model, joined)


if __name__ == "__main__":
    main()
