import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from tests.inference.model_files import noise, write_model, write_timed_video
from tsm import files
from tsm.cli import main
from tsm.errors import TSMError

# A command that is caught in the middle of its work, with every kind of temporary file.
WRITER = """
import os, sys, threading
from pathlib import Path
from tsm import cli, files

def run(arguments):
    out = Path(sys.argv[1])
    with files.locked(out), files.scratch_folder() as scratch, files.writing(out / "a.bin"):
        (scratch / "index.npz").touch()
        print(flush=True)
        # Python would overlook a signal that came just before a read that blocks.
        (reader := threading.Thread(target=os.read, args=(0, 1), daemon=True)).start()
        while reader.is_alive():
            reader.join(0.05)

cli.COMMANDS["doctor"].run = run
sys.exit(cli.main(["doctor"]))
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@contextmanager
def writer(out):
    command = [sys.executable, "-c", WRITER, out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def names(*folders):
    return sorted(path.name for folder in folders for path in folder.rglob("*"))


def start_another_run(out):
    files.new_file(out / "b.bin", ".bin")
    with files.scratch_folder():
        pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "m.safetensors", classes=["a", "b"])


@pytest.fixture
def project(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/a").mkdir(parents=True)
    write_timed_video(tmp_path / "data/a/v.mkv", noise(4), range(4))
    shutil.copy(model, tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "inspect absent --sheet out.jpg",
        "export absent out.onnx",
        "import absent out.safetensors",
        "features absent absent --out out.npz",
        "timeline absent absent --out out.csv",
    ],
)
def test_an_existing_output_is_refused_before_any_work(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (out := tmp_path / command.split()[-1]).write_text("mine")
    assert main(command.split()) == 1
    assert f"{out.name} exists" in capsys.readouterr().err and out.read_text() == "mine"


@pytest.mark.parametrize(
    "command",
    [
        "inspect data --sheet out.jpg",
        "features m.safetensors data/a/v.mkv --out out.npz",
        "timeline m.safetensors data/a/v.mkv --out out.csv",
        "timeline m.safetensors data/a/v.mkv --out out.mp4",
    ],
)
def test_the_slower_of_two_commands_keeps_the_others_file(command, project, monkeypatch, capsys):
    out = project / command.split()[-1]
    monkeypatch.setattr(os, "fsync", lambda _: out.write_text("quicker"))
    assert main(command.split()) == 1
    assert "exists by now" in capsys.readouterr().err and out.read_text() == "quicker"
    assert not list(project.glob(".tsm-*"))


def test_a_name_may_be_given_twice_and_a_sheet_gets_its_folder(project):
    command = "timeline m.safetensors data/a/v.mkv --out a.csv data/../a.csv"
    assert main(command.split()) == main(["inspect", "data", "--sheet", "new/a.png"]) == 0
    assert (project / "a.csv").stat().st_size and (project / "new/a.png").stat().st_size


@pytest.mark.parametrize(
    "command",
    [
        "prepare data out",
        "demo --out out",
        "train data --out out --resume",
        "evaluate m.safetensors data --out out",
    ],
)
def test_a_folder_that_another_command_writes_is_left_alone(command, project, temporary, capsys):
    with writer(project / "out"):
        before = names(project / "out")
        assert main(command.split()) == 1
        assert "another run is at work" in capsys.readouterr().err
        assert names(project / "out") == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_stopped_command_leaves_nothing(name, tmp_path, temporary):
    with writer(tmp_path / "out") as process:
        process.send_signal(number := getattr(signal, name))
        assert process.wait() == 128 + number
    assert names(tmp_path) == [temporary.name]


def test_the_next_run_removes_only_what_a_killed_one_left(tmp_path, temporary):
    with writer(out := tmp_path / "out") as process:
        before = names(out, temporary)
        start_another_run(out)
        assert names(out, temporary) == before and "index.npz" in before
        process.kill()
    start_another_run(out)
    with files.locked(out):
        pass
    assert names(out, temporary) == []


def test_a_process_is_kept_from_its_own_files_too(tmp_path, temporary):
    with files.locked(tmp_path), files.scratch_folder() as scratch, files.writing(tmp_path / "a"):
        start_another_run(tmp_path)
        assert scratch.exists()
        with pytest.raises(TSMError, match="another run"), files.locked(tmp_path):
            pass
    assert names(tmp_path) == ["a", temporary.name]


def test_without_locks_files_are_written_and_none_is_taken_for_a_leftover(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_try_lock", lambda descriptor: False)
    (tmp_path / ".tsm-0.partial").touch()
    with files.locked(tmp_path):
        files.write_file(tmp_path / "a", b"")
    assert names(tmp_path) == [".tsm-0.partial", "a"]
