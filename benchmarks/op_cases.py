"""The shapes on which the ops are measured, each with the best ways to write it in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tsm import ops

Form = Callable[..., Tensor]
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
FRAMES = 8


@dataclass
class Case:
    label: str
    inputs: Sequence[Tensor]
    ours: Form
    eager: Sequence[Form]
    compiled: Sequence[Form]
    share_of_copy: tuple[float, float] = (0.85, 0.75)
    """The targets, forward and backward."""
    times_eager: tuple[float, float] = (0, 0)
    backward_reads_inputs: bool = False


def shift_by_slices(x: Tensor) -> Tensor:
    fold, clips = x.shape[1] // 8, x.unflatten(0, (-1, FRAMES))
    out = torch.zeros_like(clips)
    out[:, 1:, :fold] = clips[:, :-1, :fold]
    out[:, :-1, fold : 2 * fold] = clips[:, 1:, fold : 2 * fold]
    out[:, :, 2 * fold :] = clips[:, :, 2 * fold :]
    return out.flatten(0, 1)


def shift_by_cat(x: Tensor) -> Tensor:
    """Joins along the channels where they lie in memory, which keeps the format."""
    nhwc, fold = not x.is_contiguous(), x.shape[1] // 8
    clips, dim = (x.permute(0, 2, 3, 1), 4) if nhwc else (x, 2)
    groups = [fold, fold, x.shape[1] - 2 * fold]
    first, second, rest = clips.unflatten(0, (-1, FRAMES)).split(groups, dim)
    edge = torch.zeros_like(first[:, :1])
    moved = [torch.cat([edge, first[:, :-1]], 1), torch.cat([second[:, 1:], edge], 1), rest]
    out = torch.cat(moved, dim).flatten(0, 1)
    return out.permute(0, 3, 1, 2) if nhwc else out


def on_tokens(shift: Form) -> Form:
    return lambda x: shift(x.mT[..., None])[..., 0].mT


def temporal_shift(random: Form) -> Iterator[Case]:
    for shape in [(256, 256, 56, 56), (256, 2048, 7, 7)]:
        for layout, memory_format in LAYOUTS.items():
            target = 0.8 if (shape[-1], layout) == (7, "NCHW") else 0.9
            yield Case(
                f"{'x'.join(map(str, shape))} {layout}",
                [random(shape).contiguous(memory_format=memory_format)],
                partial(ops.temporal_shift, num_segments=FRAMES),
                eager=[shift_by_slices, shift_by_cat],
                compiled=[shift_by_cat],
                share_of_copy=(target, target),
            )
    yield Case(
        "512x257x768 tokens",
        [random(512, 257, 768)],
        partial(ops.temporal_shift, num_segments=FRAMES, channel_dim=-1),
        eager=[on_tokens(shift_by_slices), on_tokens(shift_by_cat)],
        compiled=[on_tokens(shift_by_cat)],
        share_of_copy=(0.9, 0.9),
    )


def ring(x: Tensor, y: Tensor) -> Tensor:
    return F.pad(x[None], (y.shape[1] // 2,) * 2, mode="circular")


def by_conv1d(x: Tensor, y: Tensor) -> Tensor:
    return F.conv1d(ring(x, y), y[:, None], groups=len(x))[0]


def by_windows(x: Tensor, y: Tensor) -> Tensor:
    return (ring(x, y)[0].unfold(1, y.shape[1], 1) * y[:, None]).sum(dim=2)


def by_rolls(x: Tensor, y: Tensor) -> Tensor:
    wide, taps = x.float(), y.float().unbind(1)
    terms = [wide.roll(len(taps) // 2 - j, 1) * tap[:, None] for j, tap in enumerate(taps)]
    return sum(terms[1:], terms[0]).to(x.dtype)


def conv_shift(random: Form) -> Iterator[Case]:
    for rows, width, taps in [(8192, 4000, 7), (4096, 4000, 63), (60000, 8, 3)]:
        yield Case(
            f"{rows}x{width}, {taps} taps",
            [random(rows, width), random(rows, taps)],
            ops.conv_shift,
            eager=[by_conv1d] if taps == 63 else [by_conv1d, by_windows],
            compiled=[by_rolls, by_windows],
            share_of_copy=(0.85, 0.75) if taps == 7 else (0, 0),
            times_eager=(4, 10) if taps == 63 else (0, 0),
            backward_reads_inputs=True,
        )


def by_strides(x: Tensor, kernel_size: int, stride: int, padding: int) -> Tensor:
    padded = F.pad(x, (padding,) * 4) if padding else x
    windows = padded.unfold(2, kernel_size, stride).unfold(3, kernel_size, stride)
    return windows.permute(0, 2, 3, 1, 4, 5).contiguous()


def by_unfold(x: Tensor, kernel_size: int, stride: int, padding: int) -> Tensor:
    cols = F.unfold(x, kernel_size, padding=padding, stride=stride).mT.contiguous()
    side = (x.shape[2] + 2 * padding - kernel_size) // stride + 1
    return cols.view(len(x), side, side, -1, kernel_size, kernel_size)


def im2col(random: Form) -> Iterator[Case]:
    """Its backward is col2im."""
    for shape, taps, stride, padding in [
        ((64, 64, 56, 56), 3, 1, 1),
        ((64, 3, 224, 224), 7, 2, 3),
        ((256, 3, 224, 224), 16, 16, 0),
    ]:
        windows: dict[str, Any] = {"kernel_size": taps, "stride": stride, "padding": padding}
        for layout, memory_format in LAYOUTS.items():
            yield Case(
                f"{'x'.join(map(str, shape))} {layout}, {taps}x{taps}/{stride}",
                [random(shape).contiguous(memory_format=memory_format)],
                partial(ops.im2col, **windows),
                eager=[partial(by_strides, **windows), partial(by_unfold, **windows)],
                compiled=[partial(by_strides, **windows)],
            )


def by_table(x: Tensor, padding: Tensor, index: Tensor) -> Tensor:
    return torch.cat([x, padding]).index_select(0, index).view(len(x), -1)


def project(x: Tensor, padding: Tensor | None, offsets: Tensor) -> Tensor:
    return ops.context_projection(x, offsets, 5, padding_weight=padding)


def context_projection(random: Form) -> Iterator[Case]:
    """PyTorch is given its table of source rows for free."""
    for sequences, rows, features in [(1024, 62961, 512), (16, 28349, 1024), (1, 28349, 1024)]:
        cuts = torch.randint(rows, (sequences - 1,)).sort().values
        offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([rows])])
        numbers = torch.arange(rows + 4.0)[:, None]
        index = project(numbers[:rows], numbers[rows:], offsets).flatten().long().cuda()
        yield Case(
            f"{rows}x{features} in {sequences}, length 5",
            [random(rows, features), random(4, features)],
            partial(project, offsets=offsets.cuda()),
            eager=[partial(by_table, index=index)],
            compiled=[partial(by_table, index=index)],
        )


def by_scatter(x: Tensor, y: Tensor) -> Tensor:
    return torch.diagonal_scatter(x, y, 0, 1, 2)


def by_mask(x: Tensor, y: Tensor) -> Tensor:
    steps = torch.arange(x.shape[1], device=x.device)
    return torch.where(steps[:, None] == steps, y[:, :, None], x)


def fill_diagonal(random: Form) -> Iterator[Case]:
    for batch, side in [(64, 1024), (262144, 8)]:
        yield Case(
            f"{batch}x{side}x{side}",
            [random(batch, side, side), random(batch, side)],
            partial(ops.fill_diagonal, dim1=1, dim2=2),
            eager=[by_scatter, by_mask],
            compiled=[by_scatter, by_mask],
        )


CASES = {
    cases.__name__: cases
    for cases in (temporal_shift, conv_shift, context_projection, im2col, fill_diagonal)
}
