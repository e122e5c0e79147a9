"""Times the ops beside a device copy and PyTorch: `python -m benchmarks.ops [OP ...]`.

Prints a Markdown table, and exits with 1 if a target is missed.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
import torch._functorch.config
from torch import Tensor

from benchmarks.op_cases import CASES, FRAMES, Case, Form, shift_by_slices
from benchmarks.timing import environment, gpu_microseconds, wall_microseconds
from tsm import ops

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
SLOWEST_AGAINST_PYTORCH, SLOWEST_AGAINST_CUDNN = 1.05, 2
HOST_MICROSECONDS = 20
CONVOLUTIONS = [
    ((64, 64, 56, 56), 64, 3, 1, 1),
    ((64, 3, 224, 224), 64, 7, 2, 3),
    ((256, 3, 224, 224), 768, 16, 16, 0),
]


@dataclass
class Row:
    """Times are in microseconds."""

    op: str
    case: str
    dtype: str
    direction: str
    ours: float
    copy: float
    eager: float
    compiled: float
    met: bool

    def __str__(self) -> str:
        return (
            f"| {self.op} | {self.case} | {self.dtype} | {self.direction} | {self.ours:.1f} "
            f"| {self.copy / self.ours:.0%} | {self.eager:.1f} | {self.compiled:.1f} "
            f"| {'yes' if self.met else 'NO'} |"
        )


def time_form(
    form: Form, inputs: Sequence[Tensor], grad: Tensor, truth: list[Tensor]
) -> list[float]:
    """Forward and backward, once the form is shown to compute the same thing."""
    out = form(*inputs)
    backward = partial(torch.autograd.grad, out, inputs, grad, retain_graph=True)
    for actual, expected in zip([out, *backward()], truth, strict=True):
        error = (actual - expected).float().norm() / expected.float().norm()
        # Loose, because some of PyTorch's forms sum hundreds of terms in bf16.
        assert error < (0.1 if grad.dtype == torch.bfloat16 else 1e-3), (form, error)
    return [gpu_microseconds(partial(form, *inputs)), gpu_microseconds(backward)]


def time_copy(moved: Sequence[Tensor]) -> float:
    source = torch.randn(sum(x.nbytes for x in moved) // 8, device="cuda")
    return gpu_microseconds(partial(torch.empty_like(source).copy_, source))


def measure(op: str, dtype: str, case: Case) -> Iterator[Row]:
    inputs = [x.requires_grad_() for x in case.inputs]
    out = case.ours(*inputs)
    grad = torch.randn_like(out)
    truth = [out.detach(), *torch.autograd.grad(out, inputs, grad)]
    timed = partial(time_form, inputs=inputs, grad=grad, truth=truth)
    torch.compiler.reset()
    ours = timed(case.ours)
    eager = [timed(form) for form in case.eager]
    compiled = [timed(torch.compile(form, fullgraph=True, dynamic=False)) for form in case.compiled]
    moved = [[*inputs, out], [*inputs, out, *(inputs if case.backward_reads_inputs else [])]]
    for i, direction in enumerate(["forward", "backward"]):
        copy = time_copy(moved[i])
        best_eager, best_compiled = (min(each[i] for each in times) for times in (eager, compiled))
        met = (
            copy / ours[i] >= case.share_of_copy[i]
            and best_eager / ours[i] >= case.times_eager[i]
            and ours[i] <= SLOWEST_AGAINST_PYTORCH * min(best_eager, best_compiled)
        )
        yield Row(op, case.label, dtype, direction, ours[i], copy, best_eager, best_compiled, met)


def convolutions_are_met() -> bool:
    print("\n| Convolution, bf16 NHWC, forward and backward | Im2ColConv2d | cuDNN |")
    print("|---|--:|--:|")
    ratios = []
    for shape, outputs, taps, stride, padding in CONVOLUTIONS:
        x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        times = []
        for kind in (ops.Im2ColConv2d, torch.nn.Conv2d):
            conv = kind(shape[1], outputs, taps, stride, padding, bias=False).to(x)
            conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
            times.append(gpu_microseconds(partial(both_passes, conv, x, torch.randn_like(conv(x)))))
        label = f"{'x'.join(map(str, shape))} to {outputs}, {taps}x{taps}/{stride}"
        print(f"| {label} | {times[0]:.0f} | {times[1]:.0f} |")
        ratios.append(times[0] / times[1])
    return max(ratios) <= SLOWEST_AGAINST_CUDNN


def both_passes(conv: torch.nn.Conv2d, x: Tensor, grad: Tensor) -> object:
    return torch.autograd.grad(conv(x), [x, conv.weight], grad)


@torch.no_grad()
def host_time_is_met() -> bool:
    x = torch.randn(FRAMES, 16, 4, 4, device="cuda")
    ours = wall_microseconds(lambda: ops.temporal_shift(x, FRAMES), calls=2000)
    eager = wall_microseconds(lambda: shift_by_slices(x), calls=2000)
    print(f"\nHost time of a temporal_shift call: {ours:.1f} µs; by slices: {eager:.1f} µs.")
    return ours <= HOST_MICROSECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--json", type=Path, help="also save the rows, for benchmarks.chart")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch._functorch.config.donated_buffer = False  # each backward runs many times

    print(f"{environment()}; times in µs.\n")
    print("| Op | Case | Type | Pass | tsm | Of copy speed | Eager | Compiled | Target met |")
    print("|---|---|---|---|--:|--:|--:|--:|---|")
    rows: list[Row] = []
    for op in args.ops or CASES:
        for name, dtype in DTYPES.items():
            for case in CASES[op](partial(torch.randn, dtype=dtype, device="cuda")):
                rows += measure(op, name, case)
                print(*rows[-2:], sep="\n", flush=True)
    if args.json:
        args.json.write_text(json.dumps([asdict(row) for row in rows]))
    met = [row.met for row in rows]
    if "im2col" in (args.ops or CASES):
        met.append(convolutions_are_met())
    sys.exit(0 if host_time_is_met() and all(met) else 1)


if __name__ == "__main__":
    main()
