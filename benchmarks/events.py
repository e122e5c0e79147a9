"""Scores events on recordings joined from UTD-MHAD: python -m benchmarks.events DATA OUT [FLAG ...]

Ten actions are events. The other 17 lie between them without a label, and every clip plays at a
speed of its own. Subjects 1, 3 and 5 train, 7 validates, and the even ones test. Flags go to
`tsm train`; with --tune the test subjects are left out. Exits with 1 if the target is missed.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np

import tsm
from tsm.cli import main as run_command
from tsm.csv_text import as_csv
from tsm.data import open_video

EVENT_CLASSES, RATE, SPEEDS = 10, 30, (0.7, 1.4)
SPLITS = {"1": "train", "3": "train", "5": "train", "7": "val"}
TARGET_F1, ASKED_RATES = 0.75, (15, 60)

Row = tuple[str, float, float]


def join(path: Path, clips: list[Path], seed: int) -> list[Row]:
    """Each clip's class, start and end."""
    rng, rows, count = np.random.default_rng(seed), [], 0
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", RATE, {"crf": "18", "preset": "veryfast", "g": "30"})
        codec = stream.codec_context
        codec.height, codec.width = open_video(clips[0]).read([0]).shape[1:3]
        for clip in (clips[at] for at in rng.permutation(len(clips))):
            video, speed = open_video(clip), np.exp(rng.uniform(*np.log(SPEEDS)))
            frames = video.read(np.arange(0, len(video) - 1e-6, speed).astype(int)).numpy()
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            rows.append((clip.parent.name, count / RATE, (count := count + len(frames)) / RATE))
        container.mux(stream.encode())
    return rows


def write_recordings(data: Path, folder: Path) -> None:
    """One for each subject and trial, and tables of the events with and without the test split."""
    takes, classes = defaultdict(list), sorted(path.name for path in data.glob("train/*"))
    for clip in sorted(data.glob("*/*/*.mp4"), key=lambda clip: clip.name):
        takes[re.sub(r"^a\d+_", "", clip.name)].append(clip)
    events = set(np.random.default_rng(0).permutation(classes)[:EVENT_CLASSES])
    folder.mkdir(parents=True)
    with ProcessPoolExecutor() as pool:
        joined = pool.map(join, map(folder.joinpath, takes), takes.values(), range(len(takes)))
        rows = [
            (name, SPLITS.get(name[1], "test"), *row)
            for name, own in zip(takes, joined, strict=True)
            for row in own
            if row[0] in events
        ]
    header = "video", "split", "label", "start", "end"
    (folder / "tune.csv").write_bytes(as_csv([header, *(row for row in rows if row[1] != "test")]))
    (folder / "events.csv").write_bytes(as_csv([header, *rows]))


def show(name: str, scores: dict[str, Any]) -> None:
    figures = "{f1:.3f} | {precision:.2f} | {recall:.2f} | {false_alarms_per_hour:.0f}"
    print(f"| {name} | {figures.format_map(scores)} | {scores['map']['mean']:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="UTD-MHAD, as {train,test}/CLASS/aA_sS_tT.mp4")
    parser.add_argument("out", type=Path, help="A new folder for the runs.")
    parser.add_argument("--recordings", type=Path, help="Where they are kept; by default in OUT.")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--config", default="utd_mhad_events", help="'' for the default recipe.")
    args, flags = parser.parse_known_args()
    flags += ["--config", args.config] if args.config else []
    if not (folder := args.recordings or args.out / "recordings").exists():
        write_recordings(args.data, folder)
    labels = folder / ("tune.csv" if args.tune else "events.csv")

    def train(name: str, *more: str) -> Path:
        command = ["train", str(labels), "--out", str(args.out / name), *flags, *more]
        assert run_command(command) == 0
        return args.out / name

    def events(model: Path, live: bool = False) -> dict[str, Any]:
        return tsm.evaluate(model, labels, events=True, live=live)["events"]

    run = train("windows", "--data.window", "auto")
    metrics = json.loads((run / "metrics.json").read_bytes())
    print("| Model | F1 | Precision | Recall | False alarms an hour | mAP |")
    print("|---|--:|--:|--:|--:|--:|")
    show("Windows", metrics["events"])
    show("Windows, live", metrics["live_events"])
    if args.tune:
        return
    for rate in ASKED_RATES:
        tsm.calibrate(
            run, labels, model := args.out / f"{rate}.safetensors", false_alarms_per_hour=rate
        )
        show(f"Windows, {rate} an hour asked for", events(model))
    show("A row a clip", events(rows := train("rows")))
    tsm.calibrate(rows, labels, model := args.out / "rows.safetensors")
    show("A row a clip, calibrated", events(model))
    sys.exit(metrics["events"]["f1"] < TARGET_F1)


if __name__ == "__main__":
    main()
