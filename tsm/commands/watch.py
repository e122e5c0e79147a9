"""Watch cameras for events, and keep at it; prints JSON lines."""

import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_model_arguments, load_recognizer

OPTIONS = "cameras", "webhook", "clips", "clips_gb", "pre_roll", "threshold", "ca_file", "insecure"


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    # With nargs="*", argparse would refuse the sources that follow a flag.
    sources = add("SOURCE", nargs="+", help="URLs, cameras' numbers or files; or use --cameras.")
    sources.required = False
    add("--cameras", metavar="YAML", help="A file of cameras, with names and settings.")
    add("--webhook", metavar="URL", help="Post each line there too.")
    add("--clips", metavar="DIR", help="Save each event's video there.")
    add("--clips_gb", type=float, metavar="GB", help="The oldest clips go at this; by default 10.")
    add("--pre_roll", type=float, metavar="S", help="Seconds before an event; by default 5.")
    add("--threshold", type=float, metavar="P", help="Events start here, not at the model's own.")
    add("--clip_seconds", type=float, metavar="S", help="A clip's span; by default as in training.")
    add("--data.background", type=str, metavar="CLASS", help="The class that is never an event.")
    add("--ca_file", metavar="PEM", help="Certificates to trust, such as a camera's own.")
    add("--insecure", action="store_true", help="Do not check the cameras' certificates.")


def run(arguments: Namespace) -> int:
    recognizer = load_recognizer(arguments)
    from tsm.inference.watch.table import showing

    options = {name: arguments[name] for name in OPTIONS if arguments.get(name) is not None}
    watch = recognizer.watch(arguments.get("SOURCE") or (), **options)
    with _stopping_on_signals(watch.stop) as received, showing(watch):
        for line in watch:
            print(json.dumps(line), flush=True)
    # SIGTERM is how a service is meant to end.
    return 128 + received[0] if received and received[0] != signal.SIGTERM else 0


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """A second Ctrl-C ends the process at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        stop()

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    handlers.callback(signal.signal, number, signal.signal(number, note))
        yield received
