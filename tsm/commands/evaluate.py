"""Score a model on labelled videos, or predict the labels of a split without them."""

import json

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_scoring_arguments, scoring_options
from tsm.config import EvalConfig
from tsm.onnx_extra import is_onnx
from tsm.startup import starting


def add_arguments(parser: ArgumentParser) -> None:
    add_scoring_arguments(parser)
    add = parser.add_argument
    add("--split", metavar="NAME", help="By default test, else val, else all.")
    add("--events", action="store_true", help="Also find the events in whole recordings.")
    add("--live", action="store_true", help="Find them as a camera would, never looking ahead.")
    add("--out", metavar="DIR", help="A new folder for the report and the tables.")
    parser.add_class_arguments(EvalConfig, "eval", as_group=False, instantiate=False)
    add(
        "--ensemble",
        metavar="LIST",
        help="Further models, as in '[{model: runs/flow, weight: 1.5, data: flow}]'.",
    )


def run(arguments: Namespace) -> int:
    options = scoring_options(arguments, "events", "live", "ensemble", "out")
    with starting(options["config"].device, is_onnx(arguments.MODEL)):
        from tsm.distributed import rank
        from tsm.evaluation.evaluate import evaluate
        from tsm.evaluation.metrics import describe_events, describe_scores

    scores, lines = evaluate(arguments.MODEL, arguments.DATA, **options), []
    if scores.keys() & {"top1", "mean_average_precision"}:
        lines.append(describe_scores(scores, scores.get("absent_classes", ())))
    if "events" in scores:
        lines.append(describe_events(scores["events"]))
    if skipped := scores.get("skipped_recordings"):
        lines.append(f"without {skipped} recording(s) that could not be read")
    lines = lines or [f"predictions for {scores['videos']} videos are in {arguments.get('out')}"]
    if rank() == 0:
        text = "\n".join(f"{scores['split']}: {line}" for line in lines)
        print(json.dumps(scores) if arguments.get("json") else text)
    return 0
