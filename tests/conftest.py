import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and find_spec("cupy")):
        pytest.skip("needs a CUDA GPU and CuPy")
    if item.get_closest_marker("huge") and torch.cuda.mem_get_info()[1] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def external_data():
    """The folder of other people's clips and labels, which the repository does not hold."""
    folder = Path(os.environ.get("TSM_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("needs third-party data: set TSM_TEST_DATA to its folder")
    return folder
