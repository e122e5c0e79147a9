"""Writes a peer's checkpoint as a model file, and says what it was taken for."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from tsm.checkpoints.importers.convert import Conversion, convert
from tsm.checkpoints.model_file import save_model
from tsm.config import Sampling
from tsm.data.catalog.class_list import read_class_list
from tsm.files import new_file
from tsm.progress import say

JESTER_AND_SOMETHING_CLASSES = (27, 174)


def import_checkpoint(
    checkpoint: str | PathLike[str],
    out: str | PathLike[str],
    *,
    classes: str | PathLike[str] | Sequence[str] | None = None,
    num_segments: int | None = None,
    shift_div: int | None = None,
    sampling: Sampling | None = None,
    clip_seconds: float | None = None,
) -> dict[str, str]:
    """Writes a new .safetensors file. Returns what was found and assumed, by heading.

    `classes` has the names in the model's order, or is a file of them. An argument that is given
    wins over what the checkpoint tells.
    """
    out = new_file(out, ".safetensors")
    if isinstance(classes, str | PathLike):
        classes = read_class_list(Path(classes)) if classes else None
    names = list(classes) if classes else None
    conversion = convert(
        Path(checkpoint),
        classes=names,
        num_segments=num_segments,
        shift_div=shift_div,
        sampling=sampling,
        clip_seconds=clip_seconds,
    )
    save_model(out, conversion.model, conversion.info, replace=False)
    if names and conversion.peer.startswith("the paper") and _looks_unsorted(names):
        say(
            "warning: the paper's code numbers the classes of Jester and Something-Something v1 "
            "in sorted order, but the given list is not sorted"
        )
    return _findings(conversion)


def _looks_unsorted(classes: list[str]) -> bool:
    initials = [name[:1] for name in classes]
    return len(classes) in JESTER_AND_SOMETHING_CLASSES and initials != sorted(initials)


def _findings(conversion: Conversion) -> dict[str, str]:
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
