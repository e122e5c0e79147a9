"""Train, evaluate and predict on made-up videos; needs no network and no GPU."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import OUT_HELP


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help=OUT_HELP)
    parser.add_argument("--events", action="store_true", help="From long recordings to alarms.")


def run(arguments: Namespace) -> int:
    from tsm.demo import run_demo, run_event_demo

    out = arguments.get("out")
    (run_event_demo if arguments.get("events") else run_demo)(Path(out) if out else None)
    return 0
