"""Check the installation and say what is missing."""

from jsonargparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(arguments: Namespace) -> int:
    from tsm.doctor import report

    return 0 if report() else 1
