"""Choose a model's thresholds for events anew, on labelled recordings."""

import json

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_scoring_arguments, scoring_options
from tsm.startup import starting


def add_arguments(parser: ArgumentParser) -> None:
    add_scoring_arguments(parser)
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", help="A new .safetensors file.")
    add(
        "--false_alarms_per_hour",
        type=float,
        metavar="X",
        help="Catch the most events within this rate; by default get the best F1.",
    )
    add("--split", metavar="NAME", help="By default val, or all of data without splits.")
    add("--eval.iou", type=float, help="The overlap at which a detection finds an event.")


def run(arguments: Namespace) -> int:
    options = scoring_options(arguments, "out", "false_alarms_per_hour")
    with starting(options["config"].device):
        from tsm.distributed import rank
        from tsm.evaluation.calibration import calibrate
        from tsm.evaluation.metrics import describe_events

    results = calibrate(arguments.MODEL, arguments.DATA, **options)
    lines = [*map(describe_events, results.values()), f"Wrote {arguments.out}"]
    if rank() == 0:
        print(json.dumps(results) if arguments.get("json") else "\n".join(lines))
    return 0
