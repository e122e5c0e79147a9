"""Times the network beside compiled PyTorch: `python -m benchmarks.model [CASE ...]`.

Prints a Markdown table, and exits with 1 if a target is missed.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch._inductor.config
from torch import Tensor, nn

import tsm
from benchmarks import peers
from benchmarks.op_cases import FRAMES
from benchmarks.timing import environment, wall_microseconds
from tsm.inference.engine import Engine

CLASSES, SIDE = 400, 224
FIRST_STEP_TARGET, MEMORY_TARGET = 3, 1.25
AUTOTUNED = "max-autotune"  # it compiles for minutes, so its cases run only if they are named
CHECKED_CALLS = 4  # the last ones replay graphs
CACHES = ("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

Step = Callable[[], Tensor]
"""Returns the logits."""


class Case(NamedTuple):
    training: bool
    backbone: str
    clips: int
    target: float
    """How many times as fast as the compiled peer."""
    mode: str | None = None
    """torch.compile's. A small batch would be bound by the host, and gets CUDA graphs."""


CASES = {
    "train": Case(True, "resnet50", 32, 1.6),
    "train-8": Case(True, "resnet50", 8, 1, "reduce-overhead"),
    "train-resnet18": Case(True, "resnet18", 32, 1.7),
    "infer": Case(False, "resnet50", 32, 1.9),
    "infer-8": Case(False, "resnet50", 8, 1, "reduce-overhead"),
    "infer-resnet18": Case(False, "resnet18", 32, 1.5),
    "one-clip": Case(False, "resnet50", 1, 1.7, "reduce-overhead"),
    "train-autotuned": Case(True, "resnet50", 32, 1, AUTOTUNED),
    "infer-autotuned": Case(False, "resnet50", 32, 1, AUTOTUNED),
}
WITH_PAPERS_WAY = "train", "infer", "one-clip"


@dataclass
class Row:
    case: str
    unit: str
    ours: float
    compiled: float
    paper: float | None
    target: float

    @property
    def met(self) -> bool:
        return self.compiled / self.ours >= self.target

    def __str__(self) -> str:
        paper = "" if self.paper is None else f"{self.paper:.3g}"
        return (
            f"| {self.case} | {self.unit} | {self.ours:.3g} | {self.compiled:.3g} | {paper} "
            f"| {self.compiled / self.ours:.2f} | {self.target} | {'yes' if self.met else 'NO'} |"
        )


def inputs(case: Case) -> tuple[tsm.TSM, Tensor]:
    """A model on the CPU, damped as a trained one is, and clips in `BatchTransform`'s layout.

    Their contrast grows from frame to frame, so that a missing or reversed shift shows.
    """
    torch.manual_seed(0)
    model = tsm.TSM(CLASSES, case.backbone, FRAMES).train(case.training)
    for block in model.backbone.modules():
        if hasattr(block, "bn2"):
            getattr(block, "bn3", block.bn2).weight.data.fill_(0.2)
    clips = torch.randn(case.clips, FRAMES, SIDE, SIDE, 3, device="cuda")
    clips *= torch.linspace(0.25, 2, FRAMES, device="cuda").view(-1, 1, 1, 1)
    return model, clips.permute(0, 1, 4, 2, 3)


def step_of(model: nn.Module, clips: Tensor, dtype: torch.dtype) -> Step:
    labels = torch.arange(len(clips), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step() -> Tensor:
        with torch.set_grad_enabled(model.training):
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                logits = model(clips).float()
            if model.training:
                nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
                optimizer.zero_grad()
        return logits.detach()

    return step


def our_step(model: tsm.TSM, clips: Tensor) -> Step:
    """Training is a user's own loop; inference is what `tsm.load` and `tsm evaluate` run."""
    model = deepcopy(model).cuda()
    if model.training:
        return step_of(model, clips, torch.bfloat16)
    engine = Engine(model)
    return lambda: engine(clips)


def peer_step(
    model: tsm.TSM, clips: Tensor, dtype: torch.dtype = torch.bfloat16, mode: str | None = None
) -> Step:
    return step_of(peers.compiled(model, mode), clips, dtype)


def time_step(step: Step, truth: list[Tensor]) -> tuple[float, float]:
    """Milliseconds and GiB, once the step agrees with the first one that was timed."""
    truth.append(torch.stack([step().clone() for _ in range(CHECKED_CALLS)]).flatten(1))
    assert ((truth[-1] - truth[0]).norm(dim=1) < 0.02 * truth[0].norm(dim=1)).all()
    calls = max(2, round(1e5 / wall_microseconds(step, calls=2, repeats=2)))
    gc.collect()
    torch.cuda.empty_cache()
    milliseconds = wall_microseconds(step, calls, repeats=5) / 1000
    return milliseconds, torch.cuda.memory_reserved() / 2**30  # a CUDA graph's is not "allocated"


def time_ours(model: tsm.TSM, clips: Tensor, truth: list[Tensor]) -> tuple[float, float]:
    def run() -> tuple[float, float]:
        return time_step(our_step(model, clips), truth)

    if model.training:
        return run()
    # Our inference leaves cuDNN's tuning off, and a new thread shares no plans with the peers.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False), ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def measure(name: str) -> list[Row]:
    case = CASES[name]
    model, clips = inputs(case)
    truth: list[Tensor] = []
    ours = time_ours(model, clips, truth)
    is_bf16_only = case.training or case.mode == AUTOTUNED
    dtypes = [torch.bfloat16] if is_bf16_only else [torch.bfloat16, torch.float16]
    compiled = min(time_step(peer_step(model, clips, dtype, case.mode), truth) for dtype in dtypes)
    torch.compiler.reset()
    paper: tuple[float | None, ...] = (None, None)
    if name in WITH_PAPERS_WAY:
        paper = time_step(step_of(peers.papers_way(model), clips, torch.float32), truth)
    rows = [Row(name, "ms", ours[0], compiled[0], paper[0], case.target)]
    if name == "train":
        rows.append(Row("train-memory", "GiB", ours[1], compiled[1], paper[1], MEMORY_TARGET))
    return rows


def first_step_seconds(build: Callable[[tsm.TSM, Tensor], Step]) -> float:
    step = build(*inputs(CASES["train"]))
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_first_step() -> Row:
    """Each in a new process with empty caches. cuDNN's tuning is part of both."""
    seconds = []
    for name in ("our_step", "peer_step"):
        code = f"from benchmarks.model import *; print(first_step_seconds({name}))"
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | {cache: str(Path(folder, cache)) for cache in CACHES}
            seconds.append(float(subprocess.check_output([sys.executable, "-c", code], env=env)))
    return Row("first-step", "s", seconds[0], seconds[1], None, FIRST_STEP_TARGET)


def main() -> None:
    names = [*CASES, "first-step"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)}")
    parser.add_argument("--json", type=Path, help="also save the rows, for benchmarks.chart")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(names):
        parser.error(f"there is no case {min(unknown)}")

    print(f"{environment()}\n")
    print("| Case | Unit | tsm | Compiled | Paper's way | Compiled / tsm | Target | Met |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    rows: list[Row] = []
    usual = [name for name, case in CASES.items() if case.mode != AUTOTUNED]
    for name in args.cases or [*usual, "first-step"]:
        for row in measure(name) if name in CASES else [measure_first_step()]:
            print(row, flush=True)
            rows.append(row)
        if args.json:
            args.json.write_text(json.dumps([asdict(row) for row in rows]))
    sys.exit(0 if all(row.met for row in rows) else 1)


torch.backends.cudnn.benchmark = True

if __name__ == "__main__":
    main()
