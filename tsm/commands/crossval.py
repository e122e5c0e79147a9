"""Train once for each fold of a small dataset, and score every video."""

import json
from collections.abc import Iterator
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_training_arguments, training_options
from tsm.startup import starting

SHOWN = (
    *("top1", "mean_class_accuracy", "mean_average_precision", "roc_auc"),
    *("f1", "precision", "recall", "false_alarms_per_hour"),
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--folds", type=int, metavar="K", help="By default 5.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_training_arguments(parser)


def run(arguments: Namespace) -> int:
    options = training_options(arguments)
    options |= {"folds": arguments.folds} if "folds" in arguments else {}
    with starting(options["config"].get("device")):
        from tsm.distributed import rank
        from tsm.training.crossval import crossval

    results = crossval(arguments.DATA, **options)
    if rank() == 0:
        lines = _describe(results["mean"], results["std"], results["folds"])
        print(json.dumps(results) if arguments.get("json") else "\n".join(lines))
    return 0


def _describe(mean: Any, std: Any, folds: list[Any], prefix: str = "") -> Iterator[str]:
    for name in filter(mean.__contains__, SHOWN):
        each = ", ".join(f"{fold[name]:.3g}" for fold in folds)
        yield f"{prefix}{name}: {mean[name]:.3g}, standard deviation {std[name]:.2g} ({each})"
    for part in filter(mean.__contains__, ("events", "live_events")) if not prefix else ():
        yield from _describe(mean[part], std[part], [fold[part] for fold in folds], f"{part} ")
