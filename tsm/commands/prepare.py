"""Decode a dataset once, into a form that keeps a GPU busy."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_data_arguments, add_decoder_flag
from tsm.config import QUALITY, SHORT_SIDE


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("OUT", help="A new or empty folder, or one prepared before.")
    parser.add_argument(
        "--short_side", type=int, default=SHORT_SIDE, metavar="PIXELS", help="Shrink to this."
    )
    parser.add_argument("--quality", type=int, default=QUALITY, metavar="Q", help="JPEG's, to 100.")
    parser.add_argument("--fps", type=float, help="Store only this many frames a second.")
    add_decoder_flag(parser)


def run(arguments: Namespace) -> int:
    from tsm.data.preparation import prepare

    given = arguments.as_dict()
    options = {name: given[name] for name in ("short_side", "quality", "fps") if name in given}
    failures = prepare(given["DATA"], given["OUT"], config={"data": given.get("data")}, **options)
    print(Path(given["OUT"]))
    return int(bool(failures))
