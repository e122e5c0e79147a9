"""Find when each action happens in long videos."""

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_decoder_flag, add_model_arguments, load_recognizer, report
from tsm.errors import TSMError
from tsm.files import new_file
from tsm.onnx_extra import is_onnx
from tsm.startup import starting

OPTIONS = "threshold", "out", "scores", "label_studio", "frame_rate"


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("VIDEO", nargs="+", help="Video files of any length, or folders of them.")
    add(
        "--out",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="New files: .json, .csv, subtitles (.srt, .vtt), a plot (.png, .svg, .pdf), ELAN's "
        ".eaf, or a copy of the video with labels and a heat map (.mp4). {name} is each video's.",
    )
    add("--scores", metavar="CSV", help="A new file, for the probabilities over time.")
    add("--label_studio", metavar="JSON", help="A new file of tasks, to correct the events in.")
    add("--frame_rate", type=float, help="Label Studio's frameRate; by default 24.")
    add("--threshold", type=float, metavar="P", help="Events start here, not at the model's own.")
    add("--clip_seconds", type=float, metavar="S", help="The window; by default as in training.")
    add("--data.background", type=str, metavar="CLASS", help="The class that is never an event.")
    add("--json", action="store_true", help="Print JSON, a line a video.")
    add_decoder_flag(parser)


def run(arguments: Namespace) -> int:
    with starting(arguments.get("device"), is_onnx(arguments.MODEL)):
        from tsm.inference.timeline_files import SUFFIXES, as_json, clock
        from tsm.inference.timeline_outputs import NAME

    for name in arguments.get("out") or ():  # before the model is loaded
        if NAME not in name:
            new_file(name, *SUFFIXES)
    options = {name: arguments[name] for name in OPTIONS if arguments.get(name) is not None}
    results = load_recognizer(arguments).timelines(arguments.VIDEO, **options)
    for video, timeline in results.items():
        if isinstance(timeline, TSMError):
            report(timeline)
        elif arguments.get("json"):
            print(as_json(video, timeline))
        else:
            source = [] if [video] == arguments.VIDEO else [video]
            for segment in timeline:
                print(*source, clock(segment.start), clock(segment.end), segment.caption, sep="  ")
    return int(any(isinstance(timeline, TSMError) for timeline in results.values()))
