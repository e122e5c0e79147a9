"""PaddleVideo's TSM and PP-TSM on a ResNet."""

import re
from pathlib import Path

from torch import Tensor

from tsm.checkpoints.peers.findings import Findings, Rule


def _lettered_block(match: re.Match[str]) -> str:
    """res2a, res2b and so on; a long stage counts res4a, res4b1, res4b2."""
    return f".layer{int(match[1]) - 1}.{match[3] or ord(match[2]) - ord('a')}."


_COMMON: list[Rule] = [
    (r"^head\.fc\.", "classifier."),
    (r"\._mean$", ".running_mean"),
    (r"\._variance$", ".running_var"),
    (r"\.conv([012])\._conv\.", lambda m: f".conv{int(m[1]) + 1}."),
    (r"\.conv([012])\._batch_norm\.", lambda m: f".bn{int(m[1]) + 1}."),
]
_TSM_RULES: list[Rule] = [
    *_COMMON,
    (r"\.conv\._conv\.", ".conv1."),
    (r"\.conv\._batch_norm\.", ".bn1."),
    (r"\.res([2-5])([a-z])(\d*)\.", _lettered_block),
    (r"\.short\._conv\.", ".downsample.0."),
    (r"\.short\._batch_norm\.", ".downsample.1."),
]
_PP_TSM_RULES: list[Rule] = [
    *_COMMON,
    (r"\.conv1_3\._batch_norm\.", ".bn1."),
    (r"\.conv1_([123])\._conv\.", lambda m: f".conv1.{3 * int(m[1]) - 3}."),
    (r"\.conv1_([12])\._batch_norm\.", lambda m: f".conv1.{3 * int(m[1]) - 2}."),
    (r"\.bb_(\d)_(\d+)\.", lambda m: f".layer{int(m[1]) + 1}.{m[2]}."),
    (r"\.short\._conv\.", ".downsample.1."),
    (r"\.short\._batch_norm\.", ".downsample.2."),
]


def read(path: Path, weights: dict[str, Tensor]) -> Findings | None:
    if not any(key.startswith(("backbone.res2a.", "backbone.bb_0_0.")) for key in weights):
        return None
    is_pp_tsm = any(key.startswith("backbone.bb_") for key in weights)
    return Findings(
        peer="PaddleVideo (PP-TSM)" if is_pp_tsm else "PaddleVideo (TSM)",
        # Paddle stores a linear layer as [in, out].
        weights={key: w.T if w.ndim == 2 else w for key, w in weights.items()},
        rules=_PP_TSM_RULES if is_pp_tsm else _TSM_RULES,
        shift="past_first",
        shift_div="num_segments",
        sampling="dense" if "dense" in path.name else "uniform" if "uniform" in path.name else None,
        architecture={"leaky_relu": is_pp_tsm},
    )
