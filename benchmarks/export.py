"""Times and scores a model's exports on a CPU: python -m benchmarks.export MODEL DATA

The step is `predict` on one clip's decoded frames, with its preprocessing. int8 is calibrated on
the training split, and top-1 is that of the test split. OMP_NUM_THREADS sets the threads of both
runtimes. Exits with 1 unless an export is twice as fast as PyTorch, within a point of its top-1.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch

import tsm

TARGET_SPEEDUP, TARGET_LOSS = 2, 0.01
FRAME, ROUNDS = (240, 320, 3), 9


def step_times(files: dict[str, Path]) -> dict[str, tuple[float, ...]]:
    """Median wall and CPU seconds. The files take turns, so that a busy moment slows them alike."""
    recognizers = {name: tsm.load(file, "cpu") for name, file in files.items()}
    length = recognizers["PyTorch"]._steps.num_segments
    frames = np.random.default_rng(0).integers(256, size=(length, *FRAME), dtype=np.uint8)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in files}
    for _ in range(ROUNDS + 1):
        for name, recognizer in recognizers.items():
            wall, cpu = time.perf_counter(), time.process_time()
            recognizer.predict(frames)
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    return {name: tuple(map(median, zip(*rows[1:], strict=True))) for name, rows in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data")
    parser.add_argument("--int8_only", action="store_true", help="Leave out the float32 export.")
    arguments = parser.parse_args()
    forms: dict[str, Any] = {} if arguments.int8_only else {"--preprocessing": None}
    forms["--preprocessing --int8"] = arguments.data

    with tempfile.TemporaryDirectory() as folder:
        files = {"PyTorch": arguments.model}
        for name, data in forms.items():
            files[name] = Path(folder) / f"{len(files)}.onnx"
            tsm.export(arguments.model, files[name], preprocessing=True, int8=data)
        times = step_times(files)
        scores = {
            name: tsm.evaluate(file, arguments.data, "test", config={"device": "cpu"})
            for name, file in files.items()
        }

    print(
        f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}, "
        f"{torch.get_num_threads()} thread(s), {scores['PyTorch']['videos']} test videos\n\n"
        "| Form | Step, ms | CPU time, ms | Speed-up | Test top-1 |\n|---|--:|--:|--:|--:|"
    )
    is_met = False
    for name, (wall, cpu) in times.items():
        speedup, top1 = times["PyTorch"][0] / wall, scores[name]["top1"]
        print(f"| {name} | {1e3 * wall:.0f} | {1e3 * cpu:.0f} | {speedup:.1f} | {100 * top1:.1f} |")
        is_met |= speedup >= TARGET_SPEEDUP and scores["PyTorch"]["top1"] - top1 <= TARGET_LOSS
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
