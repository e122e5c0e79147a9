"""The command line: parses, runs one of `tsm.commands`, and turns a mistake into a message."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import NoReturn

from jsonargparse import ArgumentParser, Namespace, set_parsing_settings

from tsm import commands
from tsm.errors import TSMError

COMMANDS = {
    module.name.removesuffix("_"): import_module(f"tsm.commands.{module.name}")
    for module in iter_modules(commands.__path__)
}


class Parser(ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(prog="tsm", description=description, allow_abbrev=False)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Leaves out the usage, which would bury the message under every setting."""
        command = getattr(ex, "subcommand_parser", None) or self
        usage = command.prog.replace(" [options]", "")
        self.exit(2, f"error: {message}\nRun `{usage} --help` for the options.\n")


def main(argv: Sequence[str] | None = None) -> int:
    # Without defaults, so that the flags that were really given can be laid over a recipe.
    arguments = _parser().parse_args(argv, defaults=False)
    try:
        return COMMANDS[arguments.command].run(arguments.get(arguments.command) or Namespace())
    except BrokenPipeError:  # the reader has all it wants, as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TSMError, OSError) as error:
        commands.report(error)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _parser() -> Parser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = Parser("Video action recognition with the Temporal Shift Module.")
    subcommands = parser.add_subcommands(dest="command")
    for name, command in COMMANDS.items():
        subparser = Parser(command.__doc__)
        command.add_arguments(subparser)
        subcommands.add_subcommand(name, subparser, help=command.__doc__)
    return parser
