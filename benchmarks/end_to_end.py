"""Times whole commands on 1080p H.264: python -m benchmarks.end_to_end CLIP [PART ...]

CLIP is any real video, from which the recordings are made. Each figure stands beside its yardstick
from the same run. Exits with 1 if a target is missed. Linux only.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice, repeat
from pathlib import Path
from statistics import median

import av
import numpy as np

from benchmarks.findings import Findings, report
from benchmarks.timeline import loop
from tsm.csv_text import as_csv
from tsm.data.workers import allowed_cpus

RATE, KEY_SECONDS, SIZE, BITS = 30, 2, (1920, 1080), 4_000_000
SPAN_SECONDS, CLASSES = 3, 3
ONE_CONVOLUTION = (
    "import torch; d = 'cuda' if torch.cuda.is_available() else 'cpu';"
    "x = torch.ones(8, 8, 8, 8, device=d); torch.conv2d(x, x).sum().item()"
)


def encode(clip: Path, path: Path, seconds: int) -> None:
    """Grain takes up the bits that the enlarged picture leaves."""
    options = {"preset": "veryfast", "g": str(KEY_SECONDS * RATE), "sc_threshold": "0"}
    grain = np.random.default_rng(0).integers(4, size=(SIZE[1] * 3 // 2, SIZE[0]), dtype=np.uint8)
    with av.open(clip) as source, av.open(path, "w") as target:
        stream = target.add_stream("h264", RATE, options)
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate, codec.thread_type = *SIZE, BITS, "FRAME"
        for frame in islice(cycle(source.decode(video=0)), seconds * RATE):
            planes = frame.reformat(*SIZE, "yuv420p").to_ndarray().clip(max=251) + grain
            target.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        target.mux(stream.encode())


def decode(path: Path, threads: str = "NONE") -> None:
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_type = threads
        for _ in container.decode(video=0):
            pass


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def peak_mebibytes(pid: int) -> float:
    """Not from getrusage, whose peak for a child starts at that of its parent."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


@dataclass
class Bench:
    folder: Path
    baseline: Path | None
    scale: float
    decoder: str
    flags: list[str]
    peak: float = 0.0
    """The MiB that the last process took."""

    def run(self, *arguments: object, checkout: Path | None = None) -> float:
        """The seconds of a whole Python process."""
        start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        env = os.environ | {"XDG_CACHE_HOME": str(self.folder / "cache")}
        # pip leaves compiled bytecode, but not every image has it.
        env = {"PYTHONPYCACHEPREFIX": str(self.folder / "bytecode")} | env
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        with (log := self.folder / "log").open("w") as file:
            process = subprocess.Popen(command, cwd=checkout, env=env, stdout=file, stderr=file)
            while process.poll() is None:
                self.peak = peak_mebibytes(process.pid) or self.peak
                time.sleep(0.01)
        if process.returncode:
            raise SystemExit(log.read_text())
        return time.perf_counter() - start

    def tsm(self, *arguments: object, checkout: Path | None = None) -> float:
        more = () if checkout or arguments[0] == "predict" else ("--data.decoder", self.decoder)
        return self.run("-m", "tsm", *arguments, *more, checkout=checkout)

    def train(self, data: Path, name: str, *more: str, checkout: Path | None = None) -> float:
        flags = "--model.pretrained", "false", "--out", self.folder / name, *self.flags, *more
        return self.tsm("train", data, *flags, checkout=checkout)

    def recording(self, name: str, seconds: float) -> Path:
        if not (path := self.folder / f"{name}.mp4").exists():
            loop(self.folder / "seed.mp4", path, seconds)
        return path

    def spans(self, name: str, recordings: int, seconds: float) -> Path:
        starts = np.arange(0, seconds - SPAN_SECONDS, SPAN_SECONDS).tolist()
        rows = [
            (self.recording(f"{name}{n}", seconds).name, f"c{at % CLASSES}", t, t + SPAN_SECONDS)
            for n in range(recordings)
            for at, t in enumerate(starts)
        ]
        table = self.folder / f"{name}.csv"
        table.write_bytes(as_csv([("path", "label", "start", "end"), *rows]))
        return table

    def model(self) -> Path:
        """To train it also fills the caches of compiled kernels."""
        if not (self.folder / "model").exists():
            self.train(self.spans("warm", 2, 10), "model", "--train.epochs", "1")
        return self.folder / "model"


def train(bench: Bench) -> Findings:
    bench.model()
    table, prepared = bench.spans("day", 4, 120 * bench.scale), bench.folder / "prepared"
    ours = bench.train(table, "cold")
    yield f"{ours:.1f} s. {(bench.folder / 'log').read_text().splitlines()[-2]}", None
    if not bench.baseline:
        return
    preparing = bench.tsm("prepare", table, prepared, checkout=bench.baseline)
    training = bench.train(prepared, "old", checkout=bench.baseline)
    ratio = (preparing + training) / ours
    yield (
        f"the baseline's {preparing:.1f} + {training:.1f} s is {ratio:.2f} times that",
        ratio >= 1.5,
    )
    once = sum(timed(decode, path, "AUTO") for path in bench.folder.glob("day*.mp4"))
    best = once + bench.train(prepared, "prepared-run")
    yield f"{ours / best:.2f} times decoding once ({once:.1f} s) and training prepared", None


def recording(bench: Bench) -> Findings:
    model, video = bench.model(), bench.recording("ten", length := 600 * bench.scale)
    (table := bench.folder / "ten.csv").write_text(f"path,label\n{video.name},a\n")
    alone = timed(decode, video, "AUTO")
    yield f"decoding alone with PyAV's threads: {length / alone:.0f} times real time", None
    for name, *arguments in [
        ("timeline", model, video),
        ("features", model, video, "--out", bench.folder / "features.npz"),
        ("prepare", table, bench.folder / "ten-prepared"),
    ]:
        seconds = bench.tsm(name, *arguments)
        speed = f"{length / seconds:.0f} times real time, {alone / seconds:.2f} of decoding alone"
        yield f"{name}: {seconds:.1f} s, {speed}", alone / seconds >= 0.8


def folder(bench: Bench) -> Findings:
    model, clip, count = bench.model(), bench.recording("clip", 2), round(1000 * bench.scale)
    for number in range(count):
        (parent := bench.folder / f"clips/c{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        (parent / f"{number}.mp4").hardlink_to(clip)
    predicting = bench.tsm("predict", model, parent.parent, "--out", bench.folder / "results.csv")
    evaluating = bench.tsm("evaluate", model, parent.parent)
    with ProcessPoolExecutor(allowed_cpus()) as pool:
        alone = timed(lambda: list(pool.map(decode, repeat(clip, count))))
    shares = (
        f"{evaluating / predicting:.2f} of evaluate's rate, {alone / predicting:.2f} of decoding's"
    )
    yield f"{count} clips in {predicting:.1f} s: {shares}", evaluating / predicting >= 0.9


def one(bench: Bench) -> Findings:
    command = "predict", bench.model(), bench.folder / "seed.mp4"
    pairs = [(bench.tsm(*command), bench.run("-c", ONE_CONVOLUTION)) for _ in range(3)]
    ours, least = map(median, zip(*pairs, strict=True))
    line = f"{ours:.1f} s, {ours / least:.2f} times torch and one convolution ({least:.1f} s)"
    yield line, ours / least <= 1.5


def memory(bench: Bench) -> Findings:
    model, peaks = bench.model(), []
    for name, minutes in ("ten", 10), ("hundred", 100):
        seconds = bench.tsm("timeline", model, bench.recording(name, 60 * minutes * bench.scale))
        peaks.append(bench.peak)
        yield f"{minutes * bench.scale:g} minutes in {seconds:.1f} s and {bench.peak:.0f} MiB", None
    yield f"the longer takes {peaks[1] / peaks[0]:.2f} times the memory", peaks[1] < 1.1 * peaks[0]


PARTS = {part.__name__: part for part in (train, recording, folder, one, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path, metavar="CLIP")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--baseline", type=Path, help="A checkout to prepare and train with too.")
    parser.add_argument("--scale", type=float, default=1, help="Of all lengths and counts.")
    parser.add_argument("--decoder", choices=["pyav", "nvdec"], default="pyav")
    args, flags = parser.parse_known_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        encode(args.clip, Path(scratch, "seed.mp4"), 10)
        bench = Bench(Path(scratch), args.baseline, args.scale, args.decoder, flags)
        print(f"{allowed_cpus()} CPUs, PyAV {av.__version__}", flush=True)
        for part in args.parts or PARTS:
            missed |= report(part, PARTS[part](bench))
    sys.exit(missed)


if __name__ == "__main__":
    main()
