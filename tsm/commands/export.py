"""Write a model as ONNX, and check it in ONNX Runtime."""

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import add_data_flags
from tsm.config import given_settings


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("MODEL", help="A model file or a run folder.")
    add("OUT", help="A new .onnx file.")
    add(
        "--preprocessing", action="store_true", help="RGB frames of any size in, probabilities out."
    )
    add("--streaming", action="store_true", help="A causal model's step: a frame and caches in.")
    add("--int8", metavar="DATA", help="Quantise, on the training clips of this data.")
    add("--config", metavar="NAME_OR_FILE", help="A recipe, for the settings that DATA needs.")
    add_data_flags(parser)


def run(arguments: Namespace) -> int:
    from tsm.exporting.export import export_and_report

    given = arguments.as_dict()
    preprocessing, streaming = given.get("preprocessing", False), given.get("streaming", False)
    config = given_settings(given.get("config"), {"data": given["data"]} if "data" in given else {})
    difference, comparison = export_and_report(
        arguments.MODEL, arguments.OUT, preprocessing, streaming, given.get("int8"), config, {}
    )
    outputs = "probabilities" if preprocessing else "logits"
    verb = "were, before int8," if comparison else "are"
    print(
        f"Wrote {arguments.OUT}; in ONNX Runtime its {outputs} {verb} "
        f"within {difference:.1e} of PyTorch's"
    )
    if comparison:
        print(comparison)
    return 0
