import gc
import os
import signal
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests.ops import emulator
from tsm import cache_folder
from tsm.ops import _dispatch
from tsm.ops._runtime import Kernel
from tsm.ops.resnet import _batch_norm_launch

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow tests")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """Each worker imports torch, which does not pay for a few files."""
    cores = yield
    return 0 if all(".py" in argument for argument in config.args) else min(cores, 8)


def pytest_xdist_setupnodes():
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("exhaustive"):
        pytest.skip("takes minutes: pass --exhaustive")
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and find_spec("cupy")):
        pytest.skip("needs a CUDA GPU and CuPy")
    if item.get_closest_marker("huge") and torch.cuda.mem_get_info()[1] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """No test fills or empties the real cache of decoded frames."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_folder, "user_cache_path", lambda name: folder)
        yield


@pytest.fixture(autouse=True, scope="session")
def signals_reach_commands():
    """nohup and a script's `&` ignore signals. A child would inherit that, but not a handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def one_huge_test_at_a_time(request, tmp_path_factory):
    if request.node.get_closest_marker("huge"):
        lock = FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock")
        lock.acquire()
        request.addfinalizer(lock.release)
        request.addfinalizer(torch.cuda.empty_cache)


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


@dataclass
class Backend:
    """Where the ops run, and the names of the kernels launched so far."""

    name: str
    launched: list = field(default_factory=list)

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def assert_ran(self, *kernels):
        assert set(self.launched) >= (set() if self.name == "reference" else set(kernels))


@pytest.fixture(params=["reference", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """Also fills fresh tensors with NaN, so that an element that a kernel skips fails the test."""
    backend, launch = Backend(request.param), Kernel.launch
    if backend.name == "emulated":
        if not emulator.available():
            pytest.skip("needs Linux and g++ 12 or later, to run the kernels on a CPU")
        emulator.register_on_cpu()
        monkeypatch.setattr(_dispatch, "has_kernels", lambda x: True)
        monkeypatch.setattr(_batch_norm_launch, "_processors", lambda device: 6)
        launch = emulator.launch

    def recorded_launch(kernel, *args, **options):
        backend.launched.append(kernel.name)
        launch(kernel, *args, **options)

    monkeypatch.setattr(Kernel, "launch", recorded_launch)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield backend
    torch.use_deterministic_algorithms(False)
