from hypothesis import given
from hypothesis import strategies as st

from tests.ops.checks import assert_same, on_kernels, whole_numbers
from tsm.ops._runtime import WHOLE_PACKS
from tsm.ops.resnet._exchange_channels import exchange_channels, reference


@on_kernels
@given(
    channels=st.sampled_from([24, 34, 64]),
    width=st.sampled_from([0, 1, 3, 4, 8, 16]),
    dtype=st.sampled_from(list(WHOLE_PACKS)),
    is_first=st.booleans(),
)
def test_matches_the_reference(backend, channels, width, dtype, is_first):
    x = whole_numbers((3, channels, 5, 7), dtype, backend.device)
    cache = None if is_first else whole_numbers((3, width, 5, 7), dtype, backend.device)
    pairs = zip(exchange_channels(x, cache, width), reference(x, cache, width), strict=True)
    for found, expected in pairs:
        assert_same(found, expected)
    backend.assert_ran("exchange_channels")
