"""Save a model's embeddings of videos."""

from typing import Literal

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_model_arguments, load_recognizer, report
from tsm.errors import VideoError, masked

VERSION = 1


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("VIDEO", nargs="+", help="Video files; with --per video, also folders of frames.")
    add("--out", required=True, metavar="FILE", help="A new .npz file.")
    add("--per", type=Literal["video", "clip", "frame"], help="What a row is; by default a clip.")
    add("--clip_seconds", type=float, metavar="S", help="A clip; by default as in training.")


def run(arguments: Namespace) -> int:
    import numpy as np

    from tsm.files import new_file, writing

    out = new_file(arguments.out, ".npz")
    recognizer = load_recognizer(arguments)
    parts = []
    for number, video in enumerate(arguments.VIDEO):
        try:
            part = recognizer.features(video, per=arguments.get("per", "clip"))
            parts.append(part | {"video": np.full(len(part["features"]), number)})
        except VideoError as error:
            report(error)
    if parts:
        arrays: dict = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        with writing(out) as file:
            np.savez(file, version=VERSION, videos=[*map(masked, arguments.VIDEO)], **arrays)
        print("Wrote {}: {} x {} features".format(out, *arrays["features"].shape))
    return int(len(parts) < len(arguments.VIDEO))
