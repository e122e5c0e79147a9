"""Write a model as ONNX, and check it in ONNX Runtime."""

from pathlib import Path
from typing import cast

from jsonargparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("MODEL", help="A model file or a run folder.")
    parser.add_argument("OUT", help="A new .onnx file.")
    parser.add_argument(
        "--streaming", action="store_true", help="A causal model's step: a frame and caches in."
    )


def run(arguments: Namespace) -> int:
    from tsm.checkpoints.model_file import load_model
    from tsm.files import new_file, write_file
    from tsm.inference.export import export
    from tsm.models.network import TSM

    out = new_file(arguments.OUT, ".onnx")
    model, info = load_model(Path(arguments.MODEL))
    content, difference = export(cast(TSM, model), info, arguments.get("streaming", False))
    write_file(out, content)
    print(f"Wrote {out}; in ONNX Runtime its logits are within {difference:.1e} of PyTorch's")
    return 0
