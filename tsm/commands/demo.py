"""Train, evaluate and predict on made-up videos; needs no network and no GPU."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import OUT_HELP


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help=OUT_HELP)


def run(arguments: Namespace) -> int:
    from tsm.demo import run_demo

    out = arguments.get("out")
    run_demo(Path(out) if out else None)
    return 0
