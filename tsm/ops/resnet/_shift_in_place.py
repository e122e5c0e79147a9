"""The temporal shift for inference: it touches only the channels that move, and can be undone."""

from torch import Tensor

from tsm.ops._runtime import PACK_BYTES, THREADS, Kernel, ceil_div, divisor
from tsm.ops._temporal_shift import Groups

_FRAMES_AT_ONCE = 8
_KERNEL = Kernel("shift_in_place", "shift_in_place", [(_FRAMES_AT_ONCE,)])


def shift_in_place(x: Tensor, groups: Groups) -> Tensor:
    """Shifts a packed NHWC tensor whose groups end at whole packs. Returns what left its clips."""
    frames, _, height, width = x.shape
    edges = x.new_empty(frames // groups.num_segments, height * width, groups.moving_channels)
    _launch(x, edges, groups, undo=False)
    return edges


def undo_shift(x: Tensor, groups: Groups, edges: Tensor) -> None:
    _launch(x, edges, groups, undo=True)


def _launch(x: Tensor, edges: Tensor, groups: Groups, undo: bool) -> None:
    pack = PACK_BYTES // x.itemsize
    _, pixels, moving = edges.shape
    count = edges.numel() // pack
    _KERNEL.launch(
        (_FRAMES_AT_ONCE,),
        ceil_div(count, THREADS),
        *(x, edges, count, divisor(moving // pack), divisor(pixels), x.shape[1] // pack),
        *(groups.num_segments, groups.ends[0] // pack, *groups.steps, int(undo)),
        extent=x.numel(),
    )
