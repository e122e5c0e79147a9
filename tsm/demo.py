"""A first run on made-up videos that only a model with a sense of time can tell apart."""

from pathlib import Path

import av
import numpy as np

from tsm.distributed import new_folder
from tsm.evaluation.evaluate import evaluate
from tsm.evaluation.metrics import describe_scores
from tsm.inference import load
from tsm.progress import say
from tsm.training import run_folder, train

SIDE = 48
# Every class shows the same eight pictures of a disc, numbered from left to right.
FRAME_ORDERS = {
    "leftward": [7, 6, 5, 4, 3, 2, 1, 0],
    "rightward": [0, 1, 2, 3, 4, 5, 6, 7],
    "there_and_back": [0, 2, 4, 6, 7, 5, 3, 1],
}
SCENES = {"train": 64, "test": 20}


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
    inside = np.hypot(columns - x, rows - y) < rng.uniform(0.1, 0.15)
    disc, ground = rng.integers(150, 256, size=3), rng.integers(0, 80, size=3)
    return np.where(inside[..., None], disc, ground).astype(np.uint8)


def _encode(path: Path, frames: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        # Key frames only, so that compression leaves no trace of the order within a frame.
        stream = container.add_stream("mpeg4", rate=8, options={"g": "1", "qmin": "2", "qmax": "2"})
        stream.codec_context.width = stream.codec_context.height = SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
