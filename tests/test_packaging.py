import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests.toys import write_colours
from tsm.ops._runtime import cupy_requirement

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The unpacked wheel, built offline through the sdist from a copy that is then deleted."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for name in "tsm", "kernels", "configs":
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    shutil.unpack_archive(wheel, folder, "zip")
    shutil.rmtree(source)
    return folder


@pytest.mark.parametrize("name", ["kernels", "configs"])
def test_the_wheel_holds_the_data_files(installed, name):
    def contents(folder):
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    assert contents(installed / "tsm" / name) == contents(ROOT / name) != {}


@pytest.mark.parametrize("platform", ["linux", "win32"])
@pytest.mark.parametrize("cuda", ["12", "13"])
def test_the_extras_bring_cupy_and_on_windows_its_headers(installed, monkeypatch, cuda, platform):
    monkeypatch.setattr(torch.version, "cuda", f"{cuda}.0")
    (wheel,) = distributions(path=[str(installed)])
    chosen = {"extra": f"cu{cuda}", "sys_platform": platform}
    needs = [n for n in map(Requirement, wheel.requires) if n.marker and n.marker.evaluate(chosen)]
    advised = Requirement(cupy_requirement(headers=platform == "win32"))
    assert {(need.name, need.specifier) for need in needs} == {(advised.name, advised.specifier)}
    assert set().union(*(need.extras for need in needs)) == advised.extras
    assert advised.extras == ({"ctk"} if platform == "win32" else set())


def test_the_wheel_works_outside_the_checkout(installed, tmp_path):
    write_colours(tmp_path / "data", per_class=2)
    session = """
import sys
from importlib.metadata import distribution
import tsm.cli

print(tsm.__file__)
assert tsm.cli.main("train data --config demo --train.epochs 1 --out run".split()) == 0
(command,) = distribution("tsm-cupy").entry_points
sys.argv = "tsm predict run data/red/s0.mp4".split()
command.load()()
"""
    out = python("-c", session, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)})
    package, run, prediction = out.splitlines()
    assert run == "run" and prediction.startswith("data/red/s0.mp4: ")
    assert Path(package).is_relative_to(installed)
