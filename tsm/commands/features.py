"""Save a model's embeddings of videos."""

from typing import Literal

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_decoder_flag, add_model_arguments, load_recognizer
from tsm.files import new_file


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("VIDEO", nargs="+", help="Video files; with --per video, also folders of frames.")
    add("--out", required=True, metavar="FILE", help="A new .npz file.")
    add("--per", type=Literal["video", "clip", "frame"], help="What a row is; by default a clip.")
    add("--clip_seconds", type=float, metavar="S", help="A clip; by default as in training.")
    add_decoder_flag(parser)


def run(arguments: Namespace) -> int:
    new_file(arguments.out, ".npz")  # before the model is loaded
    videos, per = arguments.VIDEO, arguments.get("per", "clip")
    arrays = load_recognizer(arguments).save_features(videos, arguments.out, per=per)
    print("Wrote {}: {} x {} features".format(arguments.out, *arrays["features"].shape))
    return int(len(set(arrays["video"])) < len(videos))
