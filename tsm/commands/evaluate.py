"""Score a model on labelled videos."""

import json
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import DATA_HELP, add_model_arguments
from tsm.config import DataConfig, Decoder


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("DATA", help=DATA_HELP)
    parser.add_argument("--split", metavar="NAME", help="By default test, else val, else all.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--data.decoder", type=Decoder, help="The library that decodes video.")
    parser.add_argument("--data.workers", type=int, metavar="N", help="Processes that decode.")


def run(arguments: Namespace) -> int:
    from tsm.training.evaluation import evaluate
    from tsm.training.metrics import describe_scores

    config = DataConfig(**arguments.as_dict().get("data", {}))
    model, folder = Path(arguments.MODEL), Path(arguments.DATA)
    device, precision = arguments.get("device"), arguments.get("precision", "auto")
    split, scores = evaluate(model, folder, arguments.get("split"), config, device, precision)
    if arguments.get("json"):
        print(json.dumps({**scores, "split": split}))
    else:
        print(f"{split}: {describe_scores(scores)}")
    return 0
