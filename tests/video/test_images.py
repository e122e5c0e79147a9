import numpy as np
import pytest

from tsm.video.images import encode_jpeg


@pytest.mark.parametrize("room", [0, 4096])
def test_a_jpeg_is_whole_though_the_temporary_folder_is_full(room):
    resource = pytest.importorskip("resource")
    picture = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
    expected, limits = encode_jpeg(picture, 90), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        found = encode_jpeg(picture, 90, in_parallel=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == expected and len(expected) > room
