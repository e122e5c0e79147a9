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
    from tsm.video.live import read_source
    from tsm.video.pace import Pace

    recognizer = load_recognizer(arguments)
    stream = recognizer.stream(**{name: arguments[name] for name in OPTIONS if name in arguments})
    trust = {name: arguments[name] for name in ("ca_file", "insecure") if name in arguments}
    # Paced at the source, so that the other frames are never converted or queued.
    frames = read_source(arguments.SOURCE, Pace(stream.interval).admits, **trust)
    for taken, frame in enumerate(frames):
        if not taken:
            print(f"Mode {stream.mode}, a frame every {stream.interval:.3g} s", file=sys.stderr)
        predictions = [{"label": label, "probability": p} for label, p in stream.push(frame.pixels)]
        line = {"time": round(frame.time, 3), "dropped": frame.number - taken}
        print(json.dumps({**line, "predictions": predictions}), flush=True)
    return 0
