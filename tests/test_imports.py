import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tsm"

# A part may import itself and the parts on the lines above its own.
LAYERS = [
    {"errors", "csv_text", "startup", "stopwatch"},
    {"config", "files", "fonts", "onnx_extra"},
    {"cache_folder", "device", "ops", "video"},
    {"distributed"},
    {"progress"},
    {"data", "models"},
    {"checkpoints"},
    {"inference"},
    {"evaluation"},
    {"exporting", "training"},
    {"demo", "doctor"},
    {"commands"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def name_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(file): file for file in PACKAGE.rglob("*.py")}


def imported_by(module):
    """Wherever the import stands, so that one inside a function counts too."""
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, _, name in ((prefix + alias.name).partition(".") for alias in node.names):
                if package == "tsm":
                    yield name if name in FILES else name.rpartition(".")[0] or "__init__"


def test_imports_run_one_way():
    for module in FILES:
        part = module.partition(".")[0]
        for other in {name.partition(".")[0] for name in imported_by(module)} - {part}:
            assert LEVELS[other] < LEVELS[part], f"tsm.{module} imports tsm.{other}"


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imported_by(module)) for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) == set(FILES)


def test_only_the_task_turns_logits_into_probabilities():
    users = {name for name, file in FILES.items() if "softmax(" in file.read_text("utf-8")}
    assert users == {"models.tasks", "models.heads"}  # attention's are no logits


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tsm", *arguments]
    result = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "usage: tsm" in result.stdout and "tsm.cli" in imported
    assert not imported & {"av", "cupy", "numpy", "timm", "torch"}
