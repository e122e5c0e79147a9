"""Convert a checkpoint of the paper's code, MMAction2 or PaddleVideo to a model file."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jsonargparse import ArgumentParser, Namespace

if TYPE_CHECKING:
    from tsm.checkpoints.importers.convert import Conversion

SETTINGS = ("num_segments", "shift_div", "sampling", "clip_seconds")
JESTER_AND_SOMETHING_CLASSES = (27, 174)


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
    from tsm.checkpoints.importers.convert import convert
    from tsm.checkpoints.model_file import save_model
    from tsm.data.catalog.class_list import read_class_list
    from tsm.files import new_file

    out, names = new_file(arguments.OUT, ".safetensors"), arguments.get("classes")
    classes = read_class_list(Path(names)) if names else None
    settings = {name: arguments.get(name) for name in SETTINGS}
    conversion = convert(Path(arguments.CHECKPOINT), classes=classes, **settings)
    save_model(out, conversion.model, conversion.info, replace=False)
    for title, text in _findings(conversion).items():
        print(f"{title:<10} {text}")
    print(f"Wrote {out}")
    if classes and conversion.peer.startswith("the paper") and _looks_unsorted(classes):
        print(
            "warning: the paper's code numbers the classes of Jester and Something-Something v1 "
            f"in sorted order, but {names} is not sorted",
            file=sys.stderr,
        )
    return 0


def _looks_unsorted(classes: list[str]) -> bool:
    initials = [name[:1] for name in classes]
    return len(classes) in JESTER_AND_SOMETHING_CLASSES and initials != sorted(initials)


def _findings(conversion: "Conversion") -> dict[str, str]:
    network, info = conversion.model.architecture, conversion.info
    steps, channels = info.preprocessing, network["in_channels"]
    non_local = len(network["non_local"])
    parts = {
        network["backbone"]: True,
        "leaky ReLU": network["leaky_relu"],
        f"{non_local} non-local blocks ({network['non_local_affinity']})": non_local,
        "temporal pooling": network["temporal_pool"],
        f"{channels} channels of optical flow": channels != 3,
    }
    shift = network["shift"]
    if blocks := len(network["shift_blocks"]):
        shift += f", 1/{1 / network['shift_ratio']:.0f} of the channels, in {blocks} blocks"
    assumed = conversion.assumed.copy()
    if "classes" in assumed:
        assumed["classes"] = "(numbers)"
    flags = [f"--{name} {value or '(unknown)'}" for name, value in assumed.items()]
    return {
        "Source": conversion.peer,
        "Network": ", ".join(part for part, present in parts.items() if present),
        "Classes": f"{len(info.classes)}, from {info.classes[0]!r} to {info.classes[-1]!r}",
        "Shift": shift,
        "Frames": f"{steps.num_segments}, {steps.sampling} sampling",
        "Resizing": f"the central {steps.crop_scale:.1%} to {steps.size} px, "
        f"{'with' if steps.antialias else 'without'} antialiasing",
        "Pixels": f"mean {_levels(steps.mean)}, std {_levels(steps.std)}",
        "Averaging": steps.average,
        "Assumed": ", ".join(filter(None, [conversion.guess, *flags])) or "nothing",
        **({"Ignored": "; ".join(conversion.ignored)} if conversion.ignored else {}),
    }


def _levels(channels: list[float]) -> str:
    return " ".join(dict.fromkeys(f"{level:.3f}" for level in channels))
