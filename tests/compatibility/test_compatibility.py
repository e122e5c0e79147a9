"""What worked with a release must work today. A failure here is mended in tsm, not in a record."""

import json
import tarfile
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.compatibility import surface
from tests.compatibility.outputs import differences, results_of

HERE = Path(__file__).parent
PROGRAMS = {
    path.parent.name: import_module(f"tests.compatibility.{path.parent.name}.program")
    for path in sorted(HERE.glob("*/program.py"))
}
each_release = pytest.mark.parametrize("release", PROGRAMS)


def recorded(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())


def assert_none(faults):
    faults = list(faults)
    assert not faults, "\n".join(faults[:40])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {release: tmp_path_factory.mktemp(release) for release in PROGRAMS}
    for release, folder in folders.items():
        with tarfile.open(HERE / release / "stored.tar.xz") as files:
            files.extractall(folder, filter="data")
    return folders


@pytest.fixture
def among_stored_files(release, folders, monkeypatch):
    monkeypatch.chdir(folders[release])


@each_release
def test_names_and_parameters_remain(release, among_stored_files):
    today = surface.read_names(PROGRAMS[release])
    assert_none(surface.breaks(recorded(release, "surface")["names"], today))


@each_release
def test_commands_flags_and_settings_remain(release):
    assert_none(surface.breaks(recorded(release, "surface")["commands"], surface.read_commands()))


@each_release
def test_pickled_classes_keep_their_module_paths(release):
    for path in recorded(release, "surface")["pickled classes"]:
        assert isinstance(resolve_name(path), type)


@each_release
def test_the_program_uses_the_whole_surface(release):
    assert_none(surface.unused(recorded(release, "surface"), PROGRAMS[release]))


@pytest.mark.parametrize(
    ("release", "scenario", "tolerance"),
    [
        pytest.param(
            release,
            scenario,
            tolerance,
            id=f"{release}-{scenario.__name__}",
            marks=[pytest.mark.exhaustive] if scenario in program.SLOW else [],
        )
        for release, program in PROGRAMS.items()
        for scenario, tolerance in program.SCENARIOS.items()
    ],
)
def test_the_program_gives_its_recorded_results(release, scenario, tolerance, among_stored_files):
    expected = recorded(release, "outputs")[scenario.__name__]
    assert_none(differences(expected, results_of(scenario), tolerance))


@pytest.mark.parametrize(
    ("today", "is_break"),
    [
        (lambda x, y=1, *, z=2: None, False),
        (lambda x=0, y=1, z=2, new=3, *, newer=4: None, False),
        (lambda x, new=3, y=1, *, z=2: None, True),
        (lambda x, y=1, *, z=2, new: None, True),
        (lambda x, *, y=1, z=2: None, True),
        (lambda x, /, y=1, *, z=2: None, True),
        (lambda x, y=5, *, z=2: None, True),
        (lambda renamed, y=1, *, z=2: None, True),
    ],
)
def test_only_a_change_that_a_caller_can_notice_is_a_break(today, is_break):
    before, after = ({"f": surface.parameters_of(f)} for f in (lambda x, y=1, *, z=2: None, today))
    assert any(surface.breaks(before, after)) == is_break


@pytest.mark.parametrize(
    ("today", "is_break"),
    [
        ({"a": [1, 0.5001], "new": 0}, False),
        ({"a": [1, 0.51]}, True),
        ({"a": [1, float("nan")]}, True),
        ({"a": [1.0001, 0.5]}, True),
        ({"a": [1, 0.5, 0]}, True),
        ({}, True),
    ],
)
def test_results_may_gain_keys_and_round_differently(today, is_break):
    assert any(differences({"a": [1, 0.5]}, today, 1e-3)) == is_break
