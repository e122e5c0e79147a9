"""Label videos."""

import json

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_model_arguments, load_recognizer, report
from tsm.errors import VideoError

TOP_K = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("VIDEO", nargs="+", help="Files or folders of frames.")
    parser.add_argument("--top_k", type=int, default=TOP_K, metavar="K", help="Classes to show.")
    parser.add_argument("--json", action="store_true", help="Print JSON, a line a video.")


def run(arguments: Namespace) -> int:
    recognizer = load_recognizer(arguments)
    status = 0
    for video in arguments.VIDEO:
        try:
            ranking = recognizer.predict(video, arguments.get("top_k", TOP_K))
        except VideoError as error:
            report(error)
            status = 1
            continue
        if arguments.get("json"):
            predictions = [{"label": label, "probability": p} for label, p in ranking]
            line = json.dumps({"video": video, "predictions": predictions})
        else:
            line = f"{video}: " + ", ".join(f"{label} {p:.1%}" for label, p in ranking)
        print(line, flush=True)
    return status
