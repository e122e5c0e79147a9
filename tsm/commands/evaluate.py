"""Score a model on labelled videos, or predict the labels of a split without them."""

import json

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_data_arguments, add_model_arguments
from tsm.config import Decoder, EvalConfig, load_config


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument("--split", metavar="NAME", help="By default test, else val, else all.")
    parser.add_argument(
        "--skip_unreadable", action="store_true", help="Leave out and count videos that fail."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--data.decoder", type=Decoder, help="The library that decodes video.")
    parser.add_argument("--out", metavar="DIR", help="A new folder for the report and the tables.")
    parser.add_argument(
        "--config", metavar="NAME_OR_FILE", help="A recipe, for its eval settings and data's place."
    )
    parser.add_class_arguments(EvalConfig, "eval", as_group=False, instantiate=False)
    parser.add_argument(
        "--ensemble",
        metavar="LIST",
        help="Further models, as in '[{model: runs/flow, weight: 1.5, data: flow}]'.",
    )


def run(arguments: Namespace) -> int:
    given = arguments.as_dict()
    flags = {name: given[name] for name in ("data", "eval", "model") if name in given}
    config = load_config(given.get("config"), flags | {"device": given.get("device", "auto")})
    options = ("precision", "skip_unreadable", "ensemble", "out")

    from tsm.distributed import rank
    from tsm.evaluation.evaluate import evaluate
    from tsm.evaluation.metrics import describe_scores

    scores = evaluate(
        *(arguments.MODEL, arguments.DATA, given.get("split")),
        config=config,
        **{name: given[name] for name in options if name in given},
    )
    summary = f"predictions for {scores['videos']} videos are in {given.get('out')}"
    if "top1" in scores:
        summary = describe_scores(scores, scores.get("absent_classes", ()))
    if rank() == 0:
        print(json.dumps(scores) if given.get("json") else f"{scores['split']}: {summary}")
    return 0
