"""A module a command: its docstring is the help, `add_arguments` declares and `run` does.

`run` imports what it needs, so that help is quick, and returns the exit status.
"""

import sys
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentParser, Namespace

from tsm.config import (
    SECTIONS,
    DataConfig,
    Decoder,
    Precision,
    add_settings,
    given_settings,
    load_config,
    recipes,
    require,
)
from tsm.errors import masked
from tsm.onnx_extra import is_onnx
from tsm.startup import starting

if TYPE_CHECKING:
    from tsm.inference.recognizer import Recognizer

DATA_HELP = "A folder of class folders, an annotation file or a folder of them, or prepared data."
OUT_HELP = "A new folder; by default one under runs/."
LABEL_SETTINGS = {
    *("columns", "labels_from", "frame_rate", "window", "background", "multi_label", "group_by")
}


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("MODEL", help="A model file, a run folder or an exported .onnx file.")
    parser.add_argument("--device", help="cuda, cuda:N, mps or cpu; by default the best.")
    parser.add_argument("--precision", type=Precision, help="auto is fp16 on CUDA, else fp32.")
    parser.add_argument("--model.fused", type=bool, help="false runs the plain modules on CUDA.")


def load_recognizer(arguments: Namespace) -> "Recognizer":
    device, precision = arguments.get("device", "auto"), arguments.get("precision", "auto")
    with starting(device, is_onnx(arguments.MODEL)):
        from tsm.inference.recognizer import as_recognizer

    recognizer = as_recognizer(
        arguments.MODEL, device, precision, {}, arguments.get("model.fused", True)
    )
    recognizer.clip_seconds = arguments.get("clip_seconds", recognizer.clip_seconds)
    recognizer.decoder = arguments.get("data.decoder", recognizer.decoder)
    if (name := arguments.get("data.background", recognizer.background)) != recognizer.background:
        require(name in recognizer.classes, "data.background", name, "one of the model's classes")
        recognizer.background = name
    return recognizer


def add_data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("DATA", help=DATA_HELP)
    add_data_flags(parser)


def add_data_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data.root", type=str, metavar="DIR", help="Where listed videos lie.")
    parser.add_argument("--data.fold", type=int, metavar="N", help="Of UCF101 and HMDB51: 1 to 3.")
    parser.add_argument("--data.workers", type=int, metavar="N", help="Processes that decode.")
    others = {setting.name for setting in fields(DataConfig)} - LABEL_SETTINGS
    parser.add_class_arguments(DataConfig, "data", as_group=False, instantiate=False, skip=others)


def add_decoder_flag(parser: ArgumentParser) -> None:
    text = "What decodes video. nvdec is PyAV with the GPU's help, for long HD recordings."
    parser.add_argument("--data.decoder", type=Decoder, help=text)


def add_scoring_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_data_arguments(parser)
    add = parser.add_argument
    add("--skip_unreadable", action="store_true", help="Leave out and count videos that fail.")
    add("--json", action="store_true", help="Print JSON.")
    add_decoder_flag(parser)
    add("--config", metavar="NAME_OR_FILE", help="A recipe, for its eval and data settings.")


def scoring_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    given = arguments.as_dict()
    flags = {name: given[name] for name in ("data", "eval", "model") if name in given}
    config = load_config(given.get("config"), flags | {"device": given.get("device", "auto")})
    names = *names, "split", "precision", "skip_unreadable"
    return {name: given[name] for name in names if name in given} | {"config": config}


def add_training_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("DATA", help=DATA_HELP)
    add("--out", metavar="DIR", help=OUT_HELP)
    add(
        "--config",
        metavar="NAME_OR_FILE",
        help=f"A YAML file or a built-in recipe ({', '.join(recipes())}). Flags win over it.",
    )
    add(
        "--resume",
        action="store_true",
        help="Continue the run in --out with its settings, or start it.",
    )
    add_settings(parser)


def training_options(arguments: Namespace) -> dict[str, Any]:
    given = arguments.as_dict()
    flags = {name: given[name] for name in (*SECTIONS, "device") if name in given}
    config = given_settings(given.get("config"), flags)
    return {"out": given.get("out"), "config": config, "resume": given.get("resume", False)}


def report(error: Exception) -> None:
    print(f"error: {masked(str(error))}", file=sys.stderr)
