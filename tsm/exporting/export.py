"""Writes a model as ONNX, once ONNX Runtime has proved the result."""

import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tsm.checkpoints.model_file import ModelInfo
from tsm.config import ConfigSource, load_config
from tsm.errors import ArgumentError, TSMError
from tsm.exporting.trial import Comparison, Trial
from tsm.files import new_file, write_file
from tsm.inference.engine import Engine
from tsm.inference.recognizer import File, Model, as_module, as_recognizer
from tsm.models.network import runs_frame_by_frame
from tsm.onnx_extra import require_packages
from tsm.progress import say


class Report(NamedTuple):
    difference: float
    comparison: Comparison | None


def export(
    model: Model,
    path: File,
    preprocessing: bool = False,
    *,
    streaming: bool = False,
    int8: File | None = None,
    config: ConfigSource = None,
    **description: Any,
) -> float:
    """Writes a new .onnx file. Returns the most that an output differed from ours, before int8.

    Args:
        model: A model file, a run folder, what `tsm.load` returns, or a module.
        preprocessing: Take uint8 RGB frames of any size, and return probabilities.
        streaming: Write a causal model's step, which takes a frame and caches.
        int8: Quantise on the training clips of this data, and print accuracy and speed.
        config: A recipe's name, a YAML file or a nested dict, for the `data` settings of `int8`.
        description: For a module, the arguments of `tsm.save`.
    """
    report = export_and_report(model, path, preprocessing, streaming, int8, config, description)
    if report.comparison:
        say(str(report.comparison))
    return report.difference


def export_and_report(
    model: Model,
    path: File,
    preprocessing: bool,
    streaming: bool,
    int8: File | None,
    config: ConfigSource,
    description: dict[str, Any],
) -> Report:
    path = new_file(path, ".onnx")
    require_packages("export", "onnx", "onnxruntime", "onnxscript")
    if config and int8 is None:
        raise ArgumentError("data settings are for the DATA of --int8; add it, or drop them")
    recognizer = as_recognizer(model, "cpu", "fp32", description)
    network, info = as_module(recognizer._model, "export"), recognizer._info()
    if preprocessing and info.preprocessing.flow_fields:
        raise TSMError(
            "this model takes optical flow, which a graph cannot make from RGB frames; "
            "export it without --preprocessing"
        )
    if streaming and not runs_frame_by_frame(network):
        raise TSMError(
            "only a model with the causal shift, and without heads, non-local blocks or temporal "
            "pooling, has a streaming step; export this one without --streaming"
        )
    # By its path, a run tells which videos it held out.
    source = model if isinstance(model, str | PathLike) else recognizer
    trial = None if int8 is None else Trial(source, int8, load_config(config))
    network = copy.deepcopy(network).to("cpu", torch.float32).eval()
    content, report = _convert(path, network, info, streaming, preprocessing, trial)
    write_file(path, content)
    return report


def _convert(
    path: Path,
    network: nn.Module,
    info: ModelInfo,
    streaming: bool,
    preprocessing: bool,
    trial: Trial | None,
) -> tuple[bytes, Report]:
    # These need the extra's packages.
    from tsm.exporting.pixels import with_preprocessing
    from tsm.exporting.proof import prove
    from tsm.exporting.quantise import quantise
    from tsm.exporting.trace import trace
    from tsm.inference.onnx_engine import open_engine
    from tsm.inference.onnx_file import Form, OnnxFile, encode

    def finished(graph: Any, form: Form) -> bytes:
        graph = with_preprocessing(graph, info.preprocessing) if preprocessing else graph
        return encode(graph, info, form)

    form, engine = Form(streaming=streaming, takes_pixels=preprocessing), Engine(network, "fp32")
    clips = trial.calibration_clips() if trial else []
    content = finished(traced := trace(network, info, form), form)
    difference = prove(path, content, engine, info)
    if trial is None:
        return content, Report(difference, None)
    content = finished(quantise(traced, clips), replace(form, int8=True))
    comparison = trial.compare(engine, *open_engine(OnnxFile(path, content), "cpu"))
    return content, Report(difference, comparison)
