"""The command line: parses, runs one of `tsm.commands`, and turns a mistake into a message."""

import atexit
import io
import os
import re
import signal
import sys
import threading
from argparse import Action
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import NoReturn

from jsonargparse import ArgumentParser, DefaultHelpFormatter, Namespace, set_parsing_settings

from tsm import commands
from tsm.config import check_nesting
from tsm.errors import TSMError, masked

COMMANDS = {
    module.name.removesuffix("_"): import_module(f"tsm.commands.{module.name}")
    for module in iter_modules(commands.__path__)
}


class Help(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        """A flag without a default says in its own words what happens then."""
        return (action.help or "") if action.default is None else super()._get_help_string(action)


class Parser(ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog=prog, description=description, allow_abbrev=False, formatter_class=Help
        )

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Leaves out the usage, which would bury the message under every setting."""
        message = re.sub(r"(://[^/\s]*/)\S+", r"\1***", masked(message))  # a webhook's is secret
        self.exit(2, f"error: {message}\nRun `{self.prog} --help` for the options.\n")


def launch() -> NoReturn:
    """The program. It skips taking the interpreter apart, which with torch lasts over a second."""
    status = main()
    atexit._run_exitfuncs()
    for stream in filter(None, [sys.stdout, sys.stderr]):  # one that is closed is None
        with suppress(BrokenPipeError):
            stream.flush()
    os._exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of some name
        sys.stdout.reconfigure(errors="backslashreplace")
    command, arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with _exiting_on_signals():
            return command.run(arguments)
    except BrokenPipeError:  # the reader has all it wants, as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TSMError, OSError) as error:
        commands.report(error)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind a command as Ctrl-C does, which removes its temporary files."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                    signal.signal(number, lambda received, _: sys.exit(128 + received))
                    handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _parse(argv: Sequence[str]) -> tuple[ModuleType, Namespace]:
    """The command and then its arguments, so that help and mistakes name only what was typed."""
    parser = Parser("tsm", "Video action recognition with the Temporal Shift Module.")
    subcommands = parser.add_subcommands(dest="command")
    for name, command in COMMANDS.items():
        subcommands.add_subcommand(name, Parser(name, None), help=command.__doc__)
    name = parser.parse_args(argv[:1]).command

    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = Parser(f"tsm {name}", COMMANDS[name].__doc__)
    COMMANDS[name].add_arguments(parser)
    try:
        for argument in argv:
            check_nesting(re.sub(r"^--[\w.+]+=", "", argument), f"the argument {argument:.40}")
    except TSMError as error:
        parser.error(str(error))
    # Without defaults, so that the flags that were really given can be laid over a recipe.
    return COMMANDS[name], parser.parse_args(argv[1:], defaults=False)
