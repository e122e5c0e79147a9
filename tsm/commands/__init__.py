"""A module a command: its docstring is the help, `add_arguments` declares and `run` does.

`run` imports what it needs, so that help is quick, and returns the exit status.
"""

import sys
from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from tsm.config import Precision
from tsm.errors import masked

if TYPE_CHECKING:
    from tsm.inference.recognizer import Recognizer

DATA_HELP = "A folder of class folders, an annotation file or a folder of them, or prepared data."
OUT_HELP = "A new folder; by default one under runs/."


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("MODEL", help="A model file or a run folder.")
    parser.add_argument("--device", help="cuda, cuda:N, mps or cpu; by default the best.")
    parser.add_argument("--precision", type=Precision, help="auto is fp16 on CUDA, else fp32.")
    parser.add_argument("--model.fused", type=bool, help="false runs the plain modules on CUDA.")


def load_recognizer(arguments: Namespace) -> "Recognizer":
    from tsm.inference.recognizer import as_recognizer

    device, precision = arguments.get("device", "auto"), arguments.get("precision", "auto")
    recognizer = as_recognizer(
        arguments.MODEL, device, precision, {}, arguments.get("model.fused", True)
    )
    recognizer.clip_seconds = arguments.get("clip_seconds", recognizer.clip_seconds)
    return recognizer


def add_data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("DATA", help=DATA_HELP)
    parser.add_argument("--data.root", type=str, metavar="DIR", help="Where listed videos lie.")
    parser.add_argument("--data.fold", type=int, metavar="N", help="Of UCF101 and HMDB51: 1 to 3.")
    parser.add_argument("--data.workers", type=int, metavar="N", help="Processes that decode.")


def report(error: Exception) -> None:
    print(f"error: {masked(str(error))}", file=sys.stderr)
