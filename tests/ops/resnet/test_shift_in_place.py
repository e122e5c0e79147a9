import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.checks import assert_same, on_kernels, whole_numbers
from tsm.ops._runtime import WHOLE_PACKS, packed_nhwc
from tsm.ops._temporal_shift import STEPS, Groups, move_groups
from tsm.ops.resnet._shift_in_place import shift_in_place, undo_shift


@on_kernels
@given(
    segments=st.sampled_from([1, 2, 7, 8, 9, 17]),
    ends=st.sampled_from([(8, 16), (16, 32)]),
    steps=st.sampled_from(list(STEPS.values())),
    dtype=st.sampled_from(list(WHOLE_PACKS)),
)
def test_shifts_and_shifts_back(backend, segments, ends, steps, dtype):
    original = packed_nhwc(whole_numbers((2 * segments, 40, 2, 3), dtype, backend.device))
    x, groups = torch.clone(original), Groups(segments, ends, steps)
    edges = shift_in_place(x, groups)
    assert_same(x, move_groups(original, *groups))
    undo_shift(x, groups, edges)
    assert_same(x, original)
    backend.assert_ran("shift_in_place")
