"""Find when each action happens in a long video."""

from typing import cast

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_model_arguments, load_recognizer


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
    from tsm.files import new_file
    from tsm.inference.timeline_files import PLOTS, TEXTS, as_json, caption, clock, write_timeline

    named = [new_file(name, *TEXTS, *PLOTS, ".mp4") for name in arguments.get("out") or []]
    paths = {path.resolve(): path for path in named}.values()
    recognizer = load_recognizer(arguments)
    windows = recognizer._windows(arguments.VIDEO)
    segments = recognizer._segments(windows, arguments.get("threshold", 0.0))
    try:
        if arguments.get("json"):
            print(as_json(arguments.VIDEO, segments))
        else:
            for segment in segments:
                print(clock(segment.start), clock(segment.end), caption(segment), sep="  ")
    finally:  # a closed pipe must not cost the files
        copies = [path for path in paths if path.suffix.lower() == ".mp4"]
        for path in paths:
            if path not in copies:
                write_timeline(path, arguments.VIDEO, segments, windows.edges[-1])
        for path in copies:  # last, as they take by far the longest
            from tsm.inference.labelled_video import write_labelled_video
            from tsm.models.network import TSM

            model = cast(TSM, recognizer.model)
            write_labelled_video(path, windows, segments, model, recognizer._info)
    return 0
