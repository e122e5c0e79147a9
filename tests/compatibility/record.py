"""Records a release in its folder here. README.md says how to run it."""

import json
import re
import sys
import tarfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import tsm
from tests.compatibility import surface
from tests.compatibility.outputs import results_of


def record(release):
    folder = Path(__file__).resolve().parent / release
    if folder.parents[2] in Path(tsm.__file__).resolve().parents:
        sys.exit("This is the working tree's tsm. Put a checkout of the release on PYTHONPATH.")
    program = import_module(f"tests.compatibility.{release}.program")
    with TemporaryDirectory() as work, chdir(work):
        if (archive := folder / "stored.tar.xz").exists():
            with tarfile.open(archive) as files:
                files.extractall(filter="data")
        else:
            import_module(f"tests.compatibility.{release}.stored").write()
            with tarfile.open(archive, "w:xz") as files:
                files.add(".", filter=without_owner)
        offered = {
            "names": surface.read_names(program),
            "commands": surface.read_commands(),
            "pickled classes": surface.read_pickled_classes(),
        }
        write_json(folder / "surface.json", offered)
        results = {scenario.__name__: results_of(scenario) for scenario in program.SCENARIOS}
        write_json(folder / "outputs.json", results)


def without_owner(file):
    return file.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_json(path, content):
    """A line for each entry of each section."""
    text = json.dumps(content, indent=1)
    path.write_text(re.sub(r"\n {3,}|\n  (?=[]}])", "", text) + "\n")


if __name__ == "__main__":
    record(*sys.argv[1:])
