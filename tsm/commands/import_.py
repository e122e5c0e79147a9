"""Convert a checkpoint of the paper's code, MMAction2 or PaddleVideo to a model file."""

from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentParser, Namespace

SETTINGS = ("classes", "num_segments", "shift_div", "sampling", "clip_seconds")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("CHECKPOINT", help="A .pth, .pth.tar or .pdparams file, under its original name.")
    add("OUT", help="A new .safetensors file.")
    add("--classes", metavar="FILE", help="The class names, one a line, in the model's order.")
    add("--num_segments", type=int, metavar="T", help="Frames in a clip.")
    add("--shift_div", type=int, metavar="N", help="1/N of the channels move each way.")
    add("--sampling", type=Literal["uniform", "dense"], help="How it was trained to see a video.")
    add("--clip_seconds", type=float, metavar="S", help="The time that a training clip spans.")


def run(arguments: Namespace) -> int:
    from tsm.checkpoints.importers.importing import import_checkpoint

    settings = {name: arguments.get(name) for name in SETTINGS}
    for title, text in import_checkpoint(arguments.CHECKPOINT, arguments.OUT, **settings).items():
        print(f"{title:<10} {text}")
    print(f"Wrote {Path(arguments.OUT)}")
    return 0
