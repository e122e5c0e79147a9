"""Write a model as ONNX, and check it in ONNX Runtime."""

from jsonargparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("MODEL", help="A model file or a run folder.")
    parser.add_argument("OUT", help="A new .onnx file.")
    parser.add_argument(
        "--streaming", action="store_true", help="A causal model's step: a frame and caches in."
    )


def run(arguments: Namespace) -> int:
    from tsm.inference.export import export

    out = arguments.OUT
    difference = export(arguments.MODEL, out, streaming=arguments.get("streaming", False))
    print(f"Wrote {out}; in ONNX Runtime its logits are within {difference:.1e} of PyTorch's")
    return 0
