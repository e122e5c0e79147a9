"""A first run on made-up videos that only a model with a sense of time can tell apart."""

from pathlib import Path

import av
import numpy as np

from tsm.csv_text import as_csv
from tsm.distributed import new_folder
from tsm.evaluation.calibration import calibrate
from tsm.evaluation.evaluate import evaluate
from tsm.evaluation.metrics import describe_events, describe_scores
from tsm.files import write_file
from tsm.inference import load
from tsm.inference.timeline_files import clock
from tsm.progress import say
from tsm.training import run_folder, train

SIDE, RATE = 48, 8
# Every class shows the same eight pictures of a disc, numbered from left to right.
FRAME_ORDERS = {
    "leftward": [7, 6, 5, 4, 3, 2, 1, 0],
    "rightward": [0, 1, 2, 3, 4, 5, 6, 7],
    "there_and_back": [0, 2, 4, 6, 7, 5, 3, 1],
}
SCENES = {"train": 64, "test": 20}
PATHS = {"falling": (0.15, 0.85), "rising": (0.85, 0.15), "hovering": (0.5, 0.5)}
RECORDINGS = {"train": 8, "val": 2, "test": 2}


def run_demo(out: Path | None = None) -> None:
    """Writes the videos, trains, scores the model and labels a video of each class."""
    out = out or run_folder.unused_folder("demo")
    videos = out / "videos"
    with new_folder(out):
        say(f"Writing videos to {videos}. Their classes differ only in the order of the frames.")
        write_videos(videos)
    run = train(videos, out / "run", config="demo")
    scores = evaluate(run, videos, "test", config="demo")
    print(f"test: {describe_scores(scores)} (chance is {1 / len(FRAME_ORDERS):.1%})")
    recognizer = load(run)
    for video in sorted(videos.glob("test/*/00.mp4")):
        ((label, probability),) = recognizer.predict(video, top_k=1)
        print(f"{video}: {label} {probability:.1%}")


def run_event_demo(out: Path | None = None) -> None:
    """From a table of events in long recordings to calibrated alarms."""
    out = out or run_folder.unused_folder("demo")
    labels, alarms = out / "recordings/events.csv", out / "alarms.safetensors"
    with new_folder(out):
        say(f"Writing recordings and {labels}. The events happen at the right edge of the frame.")
        write_recordings(labels)
    run = train(labels, out / "run", config="demo_events")
    calibrate(run, labels, alarms, false_alarms_per_hour=60, config="demo_events")
    for live in False, True:
        scores = evaluate(alarms, labels, "test", events=True, live=live, config="demo_events")
        print(f"test: {describe_events(scores['events'])}")
    video = labels.with_name("test-0.mp4")
    for segment in load(alarms).timeline(video, out=out / "timeline.png"):
        print(video, clock(segment.start), clock(segment.end), segment.caption, sep="  ")


def write_recordings(table: Path) -> None:
    """A disc at the edge rises or falls now and then. It also hovers, which is no event."""
    rng, rows = np.random.default_rng(0), [["video", "split", "label", "start", "end"]]
    for split, count in RECORDINGS.items():
        for name in (f"{split}-{number}.mp4" for number in range(count)):
            heights: list[float] = []
            for label in rng.permutation([*PATHS] * 4).tolist():
                heights += [np.nan] * rng.integers(RATE, 2 * RATE)
                start = len(heights) / RATE
                heights += np.linspace(*PATHS[label], rng.integers(12, 21)).tolist()
                if label != "hovering":
                    rows.append([name, split, label, f"{start:g}", f"{len(heights) / RATE:g}"])
            _encode(table.with_name(name), _draw_edge(np.array(heights + [np.nan] * RATE), rng))
    write_file(table, as_csv(rows))


def _draw_edge(heights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Frames twice as wide as high, with a disc at each height that is not NaN."""
    rows, columns = np.mgrid[:SIDE, : 2 * SIDE] / SIDE
    return _paint(np.hypot(columns - 1.8, rows - heights[:, None, None]) < 0.16, rng)


def _paint(inside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    disc, ground = rng.integers(150, 256, size=3), rng.integers(0, 80, size=3)
    return np.where(inside[..., None], disc, ground).astype(np.uint8)


def write_videos(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, scenes in SCENES.items():
        for scene in range(scenes):
            pictures = _draw_scene(rng)
            for label, order in FRAME_ORDERS.items():
                _encode(folder / split / label / f"{scene:02}.mp4", pictures[order])


def _draw_scene(rng: np.random.Generator) -> np.ndarray:
    """uint8 [8, SIDE, SIDE, 3]: a bright disc at eight places along a line, on a dark ground."""
    rows, columns = np.mgrid[:SIDE, :SIDE] / SIDE
    x = np.linspace(rng.uniform(0.15, 0.25), rng.uniform(0.75, 0.85), 8)[:, None, None]
    y = np.linspace(rng.uniform(0.3, 0.7), rng.uniform(0.3, 0.7), 8)[:, None, None]
    return _paint(np.hypot(columns - x, rows - y) < rng.uniform(0.1, 0.15), rng)


def _encode(path: Path, frames: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        # Key frames only, so that compression leaves no trace of the order within a frame.
        stream = container.add_stream("mpeg4", RATE, options={"g": "1", "qmin": "2", "qmax": "2"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
