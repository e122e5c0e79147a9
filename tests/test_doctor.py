import sys

import pytest
import torch

from tsm import doctor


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


@pytest.mark.parametrize(("module", "healthy"), [("av", False), ("decord", True)])
def test_only_pyav_is_required(monkeypatch, capsys, module, healthy):
    monkeypatch.setitem(sys.modules, module, None)
    assert doctor.report() == healthy
    assert f"pip install {module}" in capsys.readouterr().out


@pytest.mark.gpu
def test_runs_each_ops_kernels(capsys):
    assert doctor.report()
    assert capsys.readouterr().out.count("kernels ran") == 6
