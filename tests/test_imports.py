import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tsm"

# A part may import itself and the parts on the lines above its own.
LAYERS = [
    {"errors"},
    {"config", "files", "fonts"},
    {"device", "ops"},
    {"data", "models"},
    {"checkpoints"},
    {"inference"},
    {"training"},
    {"demo", "doctor"},
    {"commands"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "tsm" and len(name) > 1)


def test_imports_run_one_way():
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in set(imported_parts(file)) - {part}:
            assert LEVELS[other] < LEVELS[part], f"{file} imports tsm.{other}"


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tsm", *arguments]
    result = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "usage: tsm" in result.stdout and "tsm.cli" in imported
    assert not imported & {"av", "cupy", "numpy", "timm", "torch"}
