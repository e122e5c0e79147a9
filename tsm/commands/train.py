"""Train a model on labelled videos."""

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_training_arguments, training_options
from tsm.startup import starting
from tsm.stopwatch import timing


def add_arguments(parser: ArgumentParser) -> None:
    add_training_arguments(parser)


def run(arguments: Namespace) -> int:
    options = training_options(arguments)
    with timing():
        with starting(options["config"].get("device")):
            from tsm.distributed import rank
            from tsm.training import train

        run_folder = train(arguments.DATA, **options)
    if rank() == 0:
        print(run_folder)
    return 0
