"""The manual names everything that is public, and all that it names exists."""

import inspect
import re
import shlex
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

import tsm
from tests.toys import ColourModel
from tsm.cli import COMMANDS, _parse

ROOT = Path(__file__).parents[1]
PAGES = {
    file: file.read_text(encoding="utf-8") for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
API = PAGES[ROOT / "docs/api.md"]
# The table of commands shows some calls too, but without their arguments.
REFERENCE = API.partition("## What the calls share")[2]
CODE = re.compile(r"```\w*\n(.*?)```", re.DOTALL)

each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def recognizer():
    return tsm.load(ROOT / "tests/fixtures/run_v1", "cpu", model=ColourModel())


def public_names(recognizer):
    for module in tsm, tsm.data, tsm.ops:
        for name in module.__all__:
            yield f"tsm.{name}" if name in tsm.__all__ else f"{module.__name__}.{name}"
    for owner, value in ("recognizer", recognizer), ("stream", recognizer.stream()):
        yield from (f"{owner}.{name}" for name in dir(value) if not name.startswith("_"))


def test_the_reference_has_every_public_name_and_no_other(recognizer):
    listed = set(re.findall(r"`((?:tsm|recognizer|stream)(?:\.\w+)+)", REFERENCE))
    assert listed | {"tsm.data", "tsm.ops"} == set(public_names(recognizer))


def test_the_reference_gives_each_call_all_its_arguments(recognizer):
    owners = SimpleNamespace(tsm=tsm, recognizer=recognizer, stream=recognizer.stream())
    calls = re.findall(r"\| `((?:tsm|recognizer|stream)[\w.]+)\(([^`]*)\)`", REFERENCE)
    assert calls
    for name, text in calls:
        shown = re.findall(r"(?:^|, )(\w+)", text)
        parameters = inspect.signature(attrgetter(name)(owners)).parameters.values()
        taken = [each.name for each in parameters if not str(each).startswith("*")]
        assert set(shown) <= set(taken) if text.endswith("...") else shown == taken, name


def test_the_reference_has_a_row_for_every_command():
    assert set(re.findall(r"^\| `tsm (\w+)", API, re.MULTILINE)) == set(COMMANDS)


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[\w-]+\.md)", PAGES[ROOT / "README.md"])
    assert {ROOT / name for name in linked} == set(ROOT.glob("docs/*.md"))


@each_page
def test_links_and_paths_lead_somewhere(page):
    prose = CODE.sub("", PAGES[page])
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", CODE.sub("", PAGES[target]), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{name}#{anchor}"
    paths = re.findall(r"`((?:tsm|tests|kernels|scripts|examples)/[\w./]*)`", prose)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_picture_of_the_path_names_real_modules():
    page = PAGES[ROOT / "docs/development.md"]
    (picture,) = (text for text in CODE.findall(page) if "clip plan" in text)
    modules = re.findall(r"\w+/\w+\.py", picture)
    assert modules and [name for name in modules if not (ROOT / "tsm" / name).exists()] == []


def test_the_commands_that_the_manual_shows_are_accepted():
    scripts = "".join(text for page in PAGES.values() for text in CODE.findall(page))
    lines = re.findall(r"^tsm (.*)", scripts.replace("\\\n", ""), re.MULTILINE)
    assert lines
    for line in lines:
        if "--help" not in line:
            _parse(shlex.split(line, comments=True))  # exits on an unknown flag
