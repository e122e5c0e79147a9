"""Draws the charts of the docs: `python -m benchmarks.chart ops|model ROWS.json OUT.svg`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"tsm": "#1f77b4", "torch.compile": "#ff7f0e", "Eager PyTorch": "#aaaaaa"}
MODEL_TITLES = {
    "train": "Training step, 32 clips",
    "train-8": "Training step, 8 clips",
    "infer": "Inference, 32 clips",
    "one-clip": "Inference, one clip",
    "first-step": "Time to the first step",
}

Rows = list[dict[str, Any]]


def draw_ops(rows: Rows) -> Figure:
    """Each op's first case in bf16."""
    first_cases = {row["op"]: row["case"] for row in reversed(rows)}
    rows = [r for r in rows if r["dtype"] == "bf16" and r["case"] == first_cases[r["op"]]]
    figure = Figure((8, 5.5), layout="constrained")
    axes = figure.subplots()
    for i, (key, name) in enumerate(zip(("ours", "compiled", "eager"), COLOURS, strict=True)):
        shares = [100 * row["copy"] / row[key] for row in rows]
        places = [place + (i - 1) * 0.28 for place in range(len(rows))]
        bars = axes.barh(places, shares, 0.28, color=COLOURS[name], label=name)
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row['op']}, {row['direction']}" for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Speed in bf16, as % of a device copy of the same bytes")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def draw_model(rows: Rows) -> Figure:
    rows = [row for row in rows if row["case"] in MODEL_TITLES]
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    for i, (key, name) in enumerate([("ours", "tsm"), ("compiled", "torch.compile")]):
        shares = [100 * row[key] / row["compiled"] for row in rows]
        places = [place + (i - 0.5) * 0.38 for place in range(len(rows))]
        bars = axes.barh(places, shares, 0.38, color=COLOURS[name], label=name)
        axes.bar_label(bars, [f"{row[key]:.3g} {row['unit']}" for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), [MODEL_TITLES[row["case"]] for row in rows])
    axes.invert_yaxis()
    axes.set(
        xlim=(0, 115), xlabel="TSM ResNet-50: time as % of torch.compile's (shorter is faster)"
    )
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def main() -> None:
    charts = {"ops": draw_ops, "model": draw_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("rows", type=Path, help="what the benchmark's --json saved")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with rc_context({"axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none"}):
        charts[args.chart](json.loads(args.rows.read_bytes())).savefig(args.out)


if __name__ == "__main__":
    main()
