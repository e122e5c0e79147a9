import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tsm import doctor

needs_cupy = pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")


@pytest.fixture
def idle_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))


def test_reports_a_healthy_install(capsys):
    assert doctor.report()
    subjects = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert subjects >= {"torch", "CUDA", "CuPy", "PyAV", "decord"}


def test_a_gpu_without_cupy_gets_the_install_command(idle_gpu, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert not doctor.report()
    assert 'pip install "cupy-cuda13x>=14.2"' in capsys.readouterr().out


@pytest.mark.parametrize("packages", [["cupy-cuda12x"], ["cupy-cuda12x", "cupy-cuda13x"]])
def test_the_wrong_cupy_is_named(idle_gpu, monkeypatch, capsys, packages):
    monkeypatch.setattr(doctor, "find_spec", lambda name: name)
    monkeypatch.setattr(doctor.metadata, "packages_distributions", lambda: {"cupy": packages})
    monkeypatch.setattr(doctor.metadata, "version", lambda name: "14.2.0")
    assert not doctor.report()
    assert f"pip uninstall {' '.join(packages)}, then pip install" in capsys.readouterr().out


@needs_cupy
def test_missing_headers_get_the_extra_that_brings_them(monkeypatch, capsys):
    import cupy  # noqa: F401  (it would keep the patched function for good)

    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda name: None)
    assert not doctor.report()
    cuda = torch.version.cuda.partition(".")[0]
    assert f'no CUDA headers: pip install "cupy-cuda{cuda}x[ctk]>=14.2' in capsys.readouterr().out


@needs_cupy
def test_a_home_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "home").touch()  # not even root can make a folder in a file
    program = """
from tsm import TSMError, doctor
from tsm.ops._temporal_shift import _KERNEL

try:
    _KERNEL._load(_KERNEL.variants[0], "int")
except TSMError as error:
    print(error)
print(doctor.report())
"""
    environment = os.environ | dict.fromkeys(["HOME", "USERPROFILE"], str(tmp_path / "home"))
    environment.pop("CUPY_CACHE_DIR", None)
    out = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert out.count("set CUPY_CACHE_DIR") == 2 and "pip uninstall" not in out
    assert out.endswith("False\n")
    environment["CUPY_CACHE_DIR"] = str(tmp_path / "cache")
    subprocess.run([sys.executable, "-c", "import cupy"], env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, where not even root can write")
def test_a_cache_that_exists_but_cannot_be_written_names_the_setting():
    program = "import torch, tsm; tsm.TemporalShift(2)(torch.ones(2, 8, 1, 1).cuda())"
    environment = os.environ | {"CUPY_CACHE_DIR": "/proc", "CUPY_CACHE_IN_MEMORY": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"set CUPY_CACHE_DIR" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("module", "healthy"), [("av", False), ("decord", True)])
def test_only_pyav_is_required(monkeypatch, capsys, module, healthy):
    monkeypatch.setitem(sys.modules, module, None)
    assert doctor.report() == healthy
    assert f"pip install {module}" in capsys.readouterr().out


@pytest.mark.gpu
def test_runs_each_ops_kernels(capsys):
    assert doctor.report()
    assert capsys.readouterr().out.count("kernels ran") == 6
