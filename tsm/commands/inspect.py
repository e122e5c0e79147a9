"""Describe a dataset, and list the videos that would cause trouble."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_data_arguments
from tsm.config import load_config

SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print JSON, with the lists in full.")
    parser.add_argument("--sheet", metavar="IMAGE", help="Save some clips as the model sees them.")
    parser.add_argument("--plot", metavar="IMAGE", help="Save a picture of the intervals.")
    parser.add_argument("--config", metavar="NAME_OR_FILE", help="The recipe to follow.")


def run(arguments: Namespace) -> int:
    from tsm.data.inspection import inspect

    config = load_config(arguments.get("config"), {"data": arguments.as_dict().get("data", {})})
    sheet = arguments.get("sheet")
    report = inspect(arguments.DATA, config=config, sheet=sheet, plot=arguments.get("plot"))
    print(json.dumps(report) if arguments.get("json") else "\n".join(_describe(report)))
    return int(sheet is not None and not Path(sheet).exists())


def _describe(report: dict[str, Any]) -> Iterator[str]:
    from tsm.data.interval_report import describe_intervals

    noun = "rows" if "intervals" in report else "videos"
    yield f"{len(report['classes'])} classes: {_some(report['classes'])}"
    for split, rows in report["splits"].items():
        yield f"{split}: {rows} {noun}, {_balance(report['balance'].get(split), report['classes'])}"
    if "intervals" in report:
        yield from describe_intervals(report)
    for unit in "frames", "seconds":
        if spread := report[unit]:
            yield "{}: {min:.5g} to {max:.5g}, median {median:.5g}".format(unit, **spread)
    if sizes := report["sizes"]:
        yield f"sizes: {_some([f'{size} ({count})' for size, count in sizes.items()])}"
    leaks = [
        " = ".join(f"{path} ({split})" for split, paths in leak.items() for path in paths[:2])
        for leak in report["leaks"]
    ]
    clamped = [f"{path}: {count} clip(s)" for path, count in report["clamped"].items()]
    for title, lines, remark in [
        ("missing", report["missing_videos"], "--data.root says where listed videos lie"),
        ("unreadable", report["errors"], "training skips these"),
        ("videos that end before a clip does", clamped, "such a clip stops with its video"),
        (
            "HDR",
            report["hdr"],
            "these are tone-mapped, which is slower; `tsm prepare` does it once",
        ),
        ("on both sides of a split", leaks, "these flatter the scores"),
    ]:
        yield f"{title}: {len(lines)}; {remark}" if lines else f"{title}: none"
        yield from (f"  {line}" for line in lines[:SHOWN])
        if len(lines) > SHOWN:
            yield f"  and {len(lines) - SHOWN} more, which --json lists"


def _balance(counts: dict[str, int] | None, classes: list[str]) -> str:
    if counts is None:
        return "without labels"
    if not counts:
        return "in which nothing happens"
    rarest, commonest = (pick(counts, key=counts.__getitem__) for pick in (min, max))
    extremes = f"from {counts[rarest]} ({rarest}) to {counts[commonest]} ({commonest})"
    text = f"{counts[rarest] if rarest == commonest else extremes} a class"
    unknown = sorted(counts.keys() - set(classes))
    return f"{text}; classes that training lacks: {_some(unknown)}" if unknown else text


def _some(names: list[str]) -> str:
    return ", ".join(names[:SHOWN]) + (", ..." if len(names) > SHOWN else "")
