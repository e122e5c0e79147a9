"""A module a command: its docstring is the help, `add_arguments` declares and `run` does.

`run` imports what it needs, so that help is quick, and returns the exit status.
"""

import sys

from jsonargparse import ArgumentParser, Namespace

from tsm.config import DataConfig, Precision

DATA_HELP = "A folder of class folders, optionally under train/, val/ and test/."
OUT_HELP = "A new folder; by default one under runs/."


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("MODEL", help="A model file or a run folder.")
    parser.add_argument("--device", help="cuda, cuda:N, mps or cpu; by default the best.")
    parser.add_argument("--precision", type=Precision, help="auto is fp16 on CUDA, else fp32.")


def add_data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("DATA", help=DATA_HELP)
    parser.add_argument("--data.workers", type=int, metavar="N", help="Processes that decode.")


def data_config(arguments: Namespace) -> DataConfig:
    return DataConfig(**arguments.as_dict().get("data", {}))


def report(error: Exception) -> None:
    print(f"error: {error}", file=sys.stderr)
