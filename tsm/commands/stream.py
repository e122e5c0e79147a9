"""Label a file, a camera or a stream URL as it plays; prints JSON lines."""

import json
import sys

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_model_arguments, load_recognizer

OPTIONS = ("top_k", "threshold", "smoothing")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("SOURCE", help="A video file, a camera's number, or a URL such as rtsp://...")
    add("--top_k", type=int, metavar="K", help="Classes to show; by default 5.")
    add("--threshold", type=float, metavar="P", help="Below this probability, no action.")
    add("--smoothing", type=int, metavar="N", help="Steps whose logits are averaged.")
    add("--clip_seconds", type=float, metavar="S", help="A clip's span; by default as in training.")
    add("--ca_file", metavar="PEM", help="Certificates to trust, such as a camera's own.")
    add("--insecure", action="store_true", help="Do not check the server's certificate.")


def run(arguments: Namespace) -> int:
    recognizer = load_recognizer(arguments)
    stream = recognizer.stream(**{name: arguments[name] for name in OPTIONS if name in arguments})
    trust = {name: arguments[name] for name in ("ca_file", "insecure") if name in arguments}
    for taken, (time, dropped, ranking) in enumerate(stream.follow(arguments.SOURCE, **trust)):
        if not taken:
            print(f"Mode {stream.mode}, a frame every {stream.interval:.3g} s", file=sys.stderr)
        predictions = [{"label": label, "probability": p} for label, p in ranking]
        line = {"time": round(time, 3), "dropped": dropped, "predictions": predictions}
        print(json.dumps(line), flush=True)
    return 0
