"""Compares trained models, a table row for each: python -m benchmarks.backbones RUN...

Top-1 is from the run's metrics. The speed is the network's alone, as the commands run it: on a GPU
in batches of 16 clips, and on a CPU a clip at a time, with OMP_NUM_THREADS threads.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import torch

import tsm

BATCHES = {"cuda": 16, "cpu": 1}
WARM_UP, ROUNDS = 3, 7


def clips_a_second(run: Path, device: str) -> float:
    recognizer = tsm.load(run, device)
    engine, steps = recognizer._engine(), recognizer._steps
    shape = BATCHES[device], steps.num_segments, steps.size, steps.size, len(steps.mean)
    clips, times = torch.randn(shape, device=device).movedim(-1, 2), []
    for _ in range(WARM_UP + ROUNDS):
        start = time.perf_counter()
        engine(clips).cpu()
        times.append(time.perf_counter() - start)
    return len(clips) / median(times[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--devices", nargs="+", choices=BATCHES, default=[*BATCHES])
    arguments = parser.parse_args()
    speeds = [f"Clips a second, {device}" for device in arguments.devices]
    print("| Run", "Top-1", *speeds, "File, MB |", sep=" | ")
    print("|---|" + "--:|" * (len(speeds) + 2))
    for run in arguments.runs:
        metrics = json.loads((run / "metrics.json").read_bytes())
        split = next((split for split in ("test", "val") if metrics.get(split)), None)
        top1 = f"{100 * metrics[split]['top1']:.1f} ({split})" if split else ""
        speeds = [f"{clips_a_second(run, device):.1f}" for device in arguments.devices]
        megabytes = (run / "model.safetensors").stat().st_size / 1e6
        print(f"| {run.name}", top1, *speeds, f"{megabytes:.0f} |", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
