"""Find when each action happens in a long video."""

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_model_arguments, load_recognizer
from tsm.files import new_file


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("VIDEO", help="A video file of any length.")
    add(
        "--out",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="New files: .json, .csv, subtitles (.srt, .vtt), a plot (.png, .svg, .pdf), "
        "or a copy of the video with labels and a heat map (.mp4).",
    )
    add("--threshold", type=float, metavar="P", help="Below this probability, no action.")
    add("--clip_seconds", type=float, metavar="S", help="The window; by default as in training.")
    add("--json", action="store_true", help="Print JSON.")


def run(arguments: Namespace) -> int:
    from tsm.inference.timeline_files import SUFFIXES, as_json, clock

    for name in arguments.get("out") or ():  # before the model is loaded
        new_file(name, *SUFFIXES)
    timeline = load_recognizer(arguments).timeline(
        arguments.VIDEO, threshold=arguments.get("threshold", 0.0), out=arguments.get("out") or ()
    )
    if arguments.get("json"):
        print(as_json(arguments.VIDEO, timeline))
    else:
        for segment in timeline:
            print(clock(segment.start), clock(segment.end), segment.caption, sep="  ")
    return 0
