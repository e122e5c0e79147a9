"""Video action recognition with the Temporal Shift Module.

Names are imported on first use, so the command line starts quickly and the layers need only torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tsm.errors import TSMError

if TYPE_CHECKING:
    from tsm import data, ops
    from tsm.cache_folder import clear_cache
    from tsm.checkpoints.importers.importing import import_checkpoint
    from tsm.checkpoints.own_model import save
    from tsm.checkpoints.transfer import transfer
    from tsm.data.inspection import inspect
    from tsm.data.preparation import prepare
    from tsm.evaluation.calibration import calibrate
    from tsm.evaluation.evaluate import evaluate
    from tsm.exporting.export import export
    from tsm.inference import load
    from tsm.models.network import TSM
    from tsm.models.shift import add_shift
    from tsm.ops import ContextProjection, ConvShift, FillDiagonal, Im2ColConv2d, TemporalShift
    from tsm.training import parameter_groups, train
    from tsm.training.crossval import crossval

__all__ = [
    "TSM",
    "ContextProjection",
    "ConvShift",
    "FillDiagonal",
    "Im2ColConv2d",
    "TSMError",
    "TemporalShift",
    "add_shift",
    "calibrate",
    "clear_cache",
    "crossval",
    "data",
    "evaluate",
    "export",
    "import_checkpoint",
    "inspect",
    "load",
    "ops",
    "parameter_groups",
    "prepare",
    "save",
    "train",
    "transfer",
]

_HOMES = {
    "ContextProjection": "tsm.ops",
    "ConvShift": "tsm.ops",
    "FillDiagonal": "tsm.ops",
    "Im2ColConv2d": "tsm.ops",
    "TSM": "tsm.models.network",
    "TemporalShift": "tsm.ops",
    "add_shift": "tsm.models.shift",
    "calibrate": "tsm.evaluation.calibration",
    "clear_cache": "tsm.cache_folder",
    "crossval": "tsm.training.crossval",
    "evaluate": "tsm.evaluation.evaluate",
    "export": "tsm.exporting.export",
    "import_checkpoint": "tsm.checkpoints.importers.importing",
    "inspect": "tsm.data.inspection",
    "load": "tsm.inference",
    "parameter_groups": "tsm.training",
    "prepare": "tsm.data.preparation",
    "save": "tsm.checkpoints.own_model",
    "train": "tsm.training",
    "transfer": "tsm.checkpoints.transfer",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"tsm.{name}")
    raise AttributeError(f"module 'tsm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
