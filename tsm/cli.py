"""The command line: parse, call, print. Each command imports its own needs, so help is quick."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from jsonargparse import ArgumentParser, Namespace, set_parsing_settings

from tsm.config import DataConfig, Decoder, add_settings, load_config, recipes
from tsm.errors import TSMError, VideoError

TOP_K = 5
DATA_HELP = "A folder of class folders, optionally under train/, val/ and test/."


class Parser(ArgumentParser):
    def __init__(self, description: str) -> None:
        super().__init__(prog="tsm", description=description, allow_abbrev=False)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Leaves out the usage, which would bury the message under every setting."""
        command = getattr(ex, "subcommand_parser", None) or self
        usage = command.prog.replace(" [options]", "")
        self.exit(2, f"error: {message}\nRun `{usage} --help` for the options.\n")


def main(argv: Sequence[str] | None = None) -> int:
    # Without defaults, so that the flags that were really given can be laid over a recipe.
    arguments = _parser().parse_args(argv, defaults=False)
    command = COMMANDS[arguments.command]
    try:
        return command(arguments.get(arguments.command) or Namespace())
    except (TSMError, OSError) as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _parser() -> Parser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)

    demo = Parser("Train, evaluate and predict on made-up videos; needs no network and no GPU.")
    demo.add_argument("--out", metavar="DIR", help="A new folder; by default one under runs/.")

    train = Parser("Train a model on a folder of videos.")
    train.add_argument("DATA", help=DATA_HELP)
    train.add_argument("--out", metavar="DIR", help="A new folder; by default one under runs/.")
    train.add_argument(
        "--config",
        metavar="NAME_OR_FILE",
        help=f"A YAML file or a built-in recipe ({', '.join(recipes())}). Flags win over it.",
    )
    add_settings(train)

    evaluate = Parser("Score a model on labelled videos.")
    predict = Parser("Label videos.")
    for command in evaluate, predict:
        command.add_argument("MODEL", help="A model file or a run folder.")
        command.add_argument("--json", action="store_true", help="Print JSON, a line a result.")
        command.add_argument("--device", help="cuda, cuda:N, mps or cpu; by default the best.")
    evaluate.add_argument("DATA", help=DATA_HELP)
    evaluate.add_argument("--split", metavar="NAME", help="By default test, else val, else all.")
    evaluate.add_argument("--data.decoder", type=Decoder, help="The library that decodes video.")
    evaluate.add_argument("--data.workers", type=int, metavar="N", help="Processes that decode.")
    predict.add_argument("VIDEO", nargs="+", help="Files or folders of frames.")
    predict.add_argument("--top_k", type=int, default=TOP_K, metavar="K", help="Classes to show.")

    doctor = Parser("Check the installation and say what is missing.")

    parser = Parser("Video action recognition with the Temporal Shift Module.")
    commands = parser.add_subcommands(dest="command")
    for name, command in zip(COMMANDS, (demo, train, evaluate, predict, doctor), strict=True):
        commands.add_subcommand(name, command, help=command.description)
    return parser


def _demo(arguments: Namespace) -> int:
    from tsm.demo import run_demo

    out = arguments.get("out")
    run_demo(Path(out) if out else None)
    return 0


def _train(arguments: Namespace) -> int:
    flags = arguments.as_dict()
    folder, out, recipe = flags.pop("DATA"), flags.pop("out", None), flags.pop("config", None)
    config = load_config(recipe, flags)

    from tsm.training import train

    print(train(folder, out, config=config))
    return 0


def _evaluate(arguments: Namespace) -> int:
    from tsm.training.evaluation import evaluate
    from tsm.training.metrics import describe_scores

    config = DataConfig(**arguments.as_dict().get("data", {}))
    model, folder = Path(arguments.MODEL), Path(arguments.DATA)
    split, scores = evaluate(model, folder, arguments.get("split"), config, arguments.get("device"))
    if arguments.get("json"):
        print(json.dumps({**scores, "split": split}))
    else:
        print(f"{split}: {describe_scores(scores)}")
    return 0


def _predict(arguments: Namespace) -> int:
    from tsm.inference import load

    recognizer = load(arguments.MODEL, arguments.get("device"))
    status = 0
    for video in arguments.VIDEO:
        try:
            ranking = recognizer.predict(video, arguments.get("top_k", TOP_K))
        except VideoError as error:
            _report(error)
            status = 1
            continue
        if arguments.get("json"):
            predictions = [{"label": label, "probability": p} for label, p in ranking]
            line = json.dumps({"video": video, "predictions": predictions})
        else:
            line = f"{video}: " + ", ".join(f"{label} {p:.1%}" for label, p in ranking)
        print(line, flush=True)
    return status


def _doctor(arguments: Namespace) -> int:
    from tsm.doctor import report

    return 0 if report() else 1


def _report(error: Exception) -> None:
    print(f"error: {error}", file=sys.stderr)


COMMANDS = {
    "demo": _demo,
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "doctor": _doctor,
}
