"""Turns a scenario's results into JSON, and finds where they depart from their record."""

import math
from pathlib import PurePath

import numpy as np
import torch

LISTED = 24


def results_of(scenario):
    torch.manual_seed(0)
    return {name: plain(value) for name, value in scenario()}


def plain(value):
    match value:
        case torch.Tensor():
            return {"kind": "tensor", **_summary(value.detach().numpy())}
        case np.ndarray():
            return {"kind": "array", **_summary(value)}
        case np.generic():
            return plain(value.item())
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case PurePath():
            return value.as_posix()
        case float():
            return float(f"{value:.7g}")
    return value


def _summary(array):
    """A large array is kept as a few of its values, and sums that every value takes part in."""
    about, values = {"dtype": array.dtype.str[1:], "shape": list(array.shape)}, array.ravel()
    if len(values) <= LISTED:
        return about | {"values": plain(values.tolist())}
    random = np.random.RandomState(0)
    sample = values[random.choice(len(values), 8)]
    sums = random.uniform(-1, 1, (4, len(values))) @ values / math.sqrt(len(values))
    return about | {"sample": plain(sample.tolist()), "sums": plain(sums.tolist())}


def differences(recorded, today, tolerance=0.0, where=""):
    """A mapping may have gained keys."""
    if isinstance(recorded, dict) and isinstance(today, dict):
        for key, value in recorded.items():
            if key in today:
                yield from differences(value, today[key], tolerance, f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(recorded, list) and isinstance(today, list) and len(recorded) == len(today):
        for index, pair in enumerate(zip(recorded, today, strict=True)):
            yield from differences(*pair, tolerance, f"{where}/{index}")
    elif recorded != today:
        are_numbers = isinstance(recorded, float) and isinstance(today, float | int)
        if not (are_numbers and abs(recorded - today) <= tolerance * max(1, abs(recorded))):
            yield f"{where} was {recorded!r} and is {today!r}"
