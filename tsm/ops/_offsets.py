"""The offsets that divide packed rows into sequences: checked on the host, then uploaded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.ops._checks import check_int, check_same_device
from tsm.ops._dispatch import define, is_exporting

Offsets = Sequence[int] | Tensor


def _upload(offsets: Tensor, rows: int, device: torch.device) -> Tensor:
    values = offsets.numpy()
    if values[0] != 0 or values[-1] != rows or (values[1:] < values[:-1]).any():
        raise ArgumentError(
            f"offsets must start at 0, never decrease and end at x's {rows} rows, got {values}"
        )
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ArgumentError("offsets must be on the GPU while a CUDA graph is being captured")
    # The clone is private and not pinned, so nothing can change it before the copy has read it.
    return offsets.clone().to(device, non_blocking=device.type == "cuda")


# As an op, the check of the values also runs inside a compiled graph.
_upload_op = define(
    "upload_offsets(Tensor offsets, SymInt rows, Device device) -> Tensor",
    _upload,
    lambda offsets, rows, device: torch.empty_like(offsets, device=device),
    device="CPU",
)


def offsets_for(x: Tensor, offsets: Offsets) -> Tensor:
    """The offsets as int64 on x's device. Values that are already on a GPU are not looked at."""
    if isinstance(offsets, (list, tuple, range)):
        for offset in offsets:
            check_int("each of offsets", offset)
        offsets = torch.tensor(offsets, dtype=torch.int64, device="cpu")
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        kind = offsets.dtype if isinstance(offsets, Tensor) else type(offsets).__name__
        raise ArgumentTypeError(f"offsets must be a list, or an int32 or int64 tensor, got {kind}")
    if offsets.dim() != 1 or offsets.shape[0] < (2 if x.shape[0] else 1):
        raise ArgumentError(
            "offsets must hold each sequence's first row and then the number of rows, "
            f"got shape {tuple(offsets.shape)}"
        )
    offsets = offsets.long().contiguous()
    if not offsets.is_cpu:
        check_same_device("offsets", offsets, x)
        return offsets
    return offsets.to(x.device) if is_exporting() else _upload_op(offsets, x.shape[0], x.device)
