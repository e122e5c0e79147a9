"""Label videos."""

import json
import sys
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_model_arguments, load_recognizer, report
from tsm.csv_text import as_csv
from tsm.errors import TSMError, masked
from tsm.files import new_file, write_file
from tsm.onnx_extra import is_onnx
from tsm.startup import starting

TOP_K = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("VIDEO", nargs="+", help="Files, folders of frames, folders of videos, or tables.")
    add("--top_k", type=int, default=TOP_K, metavar="K", help="Classes to show.")
    add("--json", action="store_true", help="Print JSON, a line a video.")
    add("--out", metavar="FILE", help="A new .csv file, with a row a video.")
    add("--data.root", type=str, metavar="DIR", help="Where the videos of a table lie.")
    add("--data.workers", type=int, metavar="N", help="Processes that decode.")


def run(arguments: Namespace) -> int:
    out = new_file(arguments.out, ".csv") if arguments.get("out") else None
    with starting(arguments.get("device"), is_onnx(arguments.MODEL)):
        from tsm.inference.head_start import with_head_start

        videos = with_head_start(arguments.VIDEO, arguments.MODEL)

    results = load_recognizer(arguments).predict_many(
        videos,
        arguments.get("top_k", TOP_K),
        root=arguments.get("data.root"),
        workers=arguments.get("data.workers"),
        # Lines on the same terminal would break the bar up.
        progress=not sys.stdout.isatty() or bool(out and not arguments.get("json")),
    )
    rows: list[dict[str, Any]] = []
    try:
        for video, ranking in results:
            parts = video if isinstance(video, tuple) else [str(video)]
            place = dict(zip(("video", "start", "end"), parts, strict=False))
            if isinstance(ranking, TSMError):
                report(ranking)
                rows.append(place | {"video": masked(str(place["video"])), "error": str(ranking)})
                continue
            rows.append(place | _columns(ranking))
            if arguments.get("json"):
                predictions = [{"label": label, "probability": p} for label, p in ranking]
                print(json.dumps({**place, "predictions": predictions}), flush=True)
            elif not out:
                print(_line(place, ranking), flush=True)
    finally:  # an interruption keeps the rows so far
        failed = sum("error" in row for row in rows)
        if out and rows:
            first = ["video", "start", "end", "prediction", "probability"]
            header = [
                *dict.fromkeys(k for row in [first, *rows] for k in row if k != "error"),
                "error",
            ]
            write_file(out, as_csv([header, *(map(row.get, header) for row in rows)]))
            print(f"Wrote {out}: {len(rows)} videos, of which {failed} failed", file=sys.stderr)
    return int(failed > 0)


def _line(place: dict[str, Any], ranking: list[tuple[str, float]]) -> str:
    name = ("{video}, {start:g} to {end:g} s" if "end" in place else "{video}").format(**place)
    return f"{name}: " + ", ".join(f"{label} {p:.1%}" for label, p in ranking)


def _columns(ranking: list[tuple[str, float]]) -> dict[str, object]:
    return {
        f"{name}_{place}" if place > 1 else name: value
        for place, pair in enumerate(ranking, start=1)
        for name, value in zip(("prediction", "probability"), pair, strict=True)
    }
