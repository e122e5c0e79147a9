"""Decode a dataset once, into a form that keeps a GPU busy."""

import shutil
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_data_arguments, data_config, report
from tsm.errors import TSMError
from tsm.files import locked

SHORT_SIDE = 256
QUALITY = 90


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("OUT", help="A new or empty folder, or one prepared before.")
    parser.add_argument(
        "--short_side", type=int, default=SHORT_SIDE, metavar="PIXELS", help="Shrink to this."
    )
    parser.add_argument("--quality", type=int, default=QUALITY, metavar="Q", help="JPEG's, to 100.")
    parser.add_argument("--fps", type=float, help="Store only this many frames a second.")


def run(arguments: Namespace) -> int:
    from rich.filesize import decimal

    from tsm.data.catalog.sources import read_catalog
    from tsm.data.preparation import Preparation
    from tsm.progress import ProgressBar, say
    from tsm.video.prepared_video import Encoding

    data, out, config = Path(arguments.DATA), Path(arguments.OUT), data_config(arguments)
    encoding = Encoding(
        short_side=arguments.get("short_side", SHORT_SIDE),
        quality=arguments.get("quality", QUALITY),
        fps=arguments.get("fps"),
    )
    if out.resolve().is_relative_to(data.resolve()):
        raise TSMError(f"{out} would become part of {data}; choose an OUT outside it")
    catalog = read_catalog(data, config)
    with locked(out):
        job = Preparation(catalog, out, encoding, config.workers)
        if not job.up_to_date and not any(job.pending.values()):
            raise TSMError(
                f"none of the videos of {data} is there; --data.root says where they lie"
            )

        needed = job.estimate_bytes()
        free = shutil.disk_usage(next(filter(Path.exists, [out, *out.absolute().parents]))).free
        space = f"about {decimal(needed)}, and {decimal(free)} are free"
        if needed > free + job.outdated_bytes():
            raise TSMError(f"{out} needs {space}; lower --fps, --short_side or --quality")
        say(f"{job.up_to_date} videos are up to date. The other {len(job.pending)} need {space}.")

        failures = 0
        with ProgressBar("preparing", len(job.pending)) as bar:
            for error in job.run():
                if error:
                    report(error)
                    failures += 1
                bar.advance(1)
    say(f"Prepared {len(job.pending) - failures} videos; {failures} could not be read.")
    print(out)
    return 1 if failures else 0
