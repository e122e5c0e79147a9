"""Score a model on labelled videos."""

import json
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_data_arguments, add_model_arguments, data_config
from tsm.config import Decoder


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument("--split", metavar="NAME", help="By default test, else val, else all.")
    parser.add_argument(
        "--skip_unreadable", action="store_true", help="Leave out and count videos that fail."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--data.decoder", type=Decoder, help="The library that decodes video.")


def run(arguments: Namespace) -> int:
    from tsm.training.evaluation import evaluate
    from tsm.training.metrics import describe_scores

    config = data_config(arguments)
    model, folder = Path(arguments.MODEL), Path(arguments.DATA)
    device, precision = arguments.get("device"), arguments.get("precision", "auto")
    split, skip = arguments.get("split"), arguments.get("skip_unreadable", False)
    split, scores = evaluate(model, folder, split, config, device, precision, skip_unreadable=skip)
    if arguments.get("json"):
        print(json.dumps({**scores, "split": split}))
    else:
        print(f"{split}: {describe_scores(scores)}")
    return 0
