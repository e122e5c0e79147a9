"""PaddleVideo's TSM, PP-TSM, TSN and PP-TSN on a ResNet."""

import re
from pathlib import Path

from torch import Tensor

from tsm.checkpoints.importers.findings import Findings, Rule, telling_name

# As in TSN_k400.pdparams and output/ppTSM/.
_NETWORK = r"(?i)(?<![a-z])(?:pp)?(ts[mn])(?![a-z])"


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
    is_pp = any(key.startswith("backbone.bb_") for key in weights)
    # The shift has no weights, so only the name tells TSN from TSM.
    named = {name.upper() for name in re.findall(_NETWORK, telling_name(path, _NETWORK))}
    network = "TSN" if named == {"TSN"} else "TSM"
    return Findings(
        peer=f"PaddleVideo ({'PP-' * is_pp}{network})",
        # Paddle stores a linear layer as [in, out].
        weights={key: w.T if w.ndim == 2 else w for key, w in weights.items()},
        rules=_PP_TSM_RULES if is_pp else _TSM_RULES,
        shift="past_first" if network == "TSM" else "none",
        shift_div="num_segments",
        sampling="dense" if "dense" in path.name else "uniform" if "uniform" in path.name else None,
        architecture={"leaky_relu": is_pp and network == "TSM"},
        guess="" if len(named) == 1 else "a shift (for TSN, put TSN in the file's name)",
    )
