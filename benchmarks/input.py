"""Times the way from files to a model's input: python -m benchmarks.input CLIPS [PART ...]"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import input_feed, input_scale
from benchmarks.findings import report
from benchmarks.input_feed import Setup
from benchmarks.timing import environment
from tsm.data.workers import allowed_cpus

PARTS = {
    "kernel": input_feed.kernel,
    "train": input_feed.train,
    "recipe": input_feed.recipe,
    "loader": input_feed.loader,
    "phone": input_feed.phone,
    "hour": input_scale.hour,
    "lists": input_scale.lists,
    "memory": input_scale.memory,
}
DEFAULT_PARTS = ["kernel", "train", "recipe", "loader"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, metavar="CLIPS", help="a folder of Kinetics .mp4 clips")
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(PARTS)}; by default {', '.join(DEFAULT_PARTS)}",
    )
    parser.add_argument("--device", default="cuda", help="with cpu, the model is toy-sized")
    parser.add_argument("--workers", type=int, default=max(1, min(allowed_cpus() - 1, 16)))
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    if not (clips := sorted(args.clips.glob("*.mp4"))):
        parser.error(f"{args.clips} holds no .mp4 files")

    torch.set_num_threads(1)  # The workers have the other cores.
    device = torch.device(args.device)
    machine = environment() if device.type == "cuda" else f"torch {torch.__version__}"
    print(f"{machine}; {allowed_cpus()} CPUs, {args.workers} workers", flush=True)
    missed = False
    for part in args.parts or DEFAULT_PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            setup = Setup(clips, Path(scratch), device, args.workers)
            missed |= report(part, PARTS[part](setup))
    sys.exit(missed)


if __name__ == "__main__":
    main()
