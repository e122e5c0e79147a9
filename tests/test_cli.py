import io
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.toys import write_colours
from tsm.cli import main
from tsm.config import load_config

SCRIPTS = Path(__file__).parents[1] / "scripts"
MARKUP = "[bold]red"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `data`, and a `run` on it in which a flag stood before the recipe."""
    folder = tmp_path_factory.mktemp("cli")
    data = write_colours(folder / "data", classes=["blue", "red"])
    (data / "red").rename(data / MARKUP)
    flags = "--train.epochs 12 --config demo --model.num_segments 2 --device cpu"
    assert main(["train", str(data), *flags.split(), "--out", str(folder / "run")]) == 0
    return folder


@pytest.fixture
def tsm(folder, capsys, monkeypatch):
    def tsm(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    monkeypatch.chdir(folder)
    return tsm


def test_a_flag_wins_wherever_it_stands(folder):
    config = load_config(folder / "run/config.yaml")
    assert (config.train.epochs, config.model.num_segments, config.data.size) == (12, 2, 32)


def test_evaluate_finds_the_held_out_videos_again(tsm, folder):
    metrics = json.loads((folder / "run/metrics.json").read_text())
    status, out, _ = tsm("evaluate run/model.safetensors data --split val --json --device cpu")
    assert status == 0
    assert json.loads(out) == {
        **{"split": "val", "roc_auc": 1, "average_precision": 1},
        **metrics["epochs"][metrics["saved_epoch"] - 1]["val"],
    }


def test_evaluate_warns_of_training_videos(tsm):
    _, out, err = tsm("evaluate run data")
    assert out.startswith("all: top-1 100.0%") and "10 videos" in out
    assert "trained on 8 of these" in err


def test_evaluate_matches_classes_by_name(tsm, tmp_path):
    shutil.copytree("data/blue", tmp_path / "test/blue")
    _, out, _ = tsm(f"evaluate run {tmp_path} --json --data.workers 1")
    assert json.loads(out).items() >= {"split": "test", "top1": 1, "videos": 5}.items()


def test_evaluate_fails_on_a_bad_video_or_skips_it_on_request(tsm, tmp_path):
    shutil.copytree("data/blue", tmp_path / "test/blue")
    (tmp_path / "test/blue/s3.mp4").write_text("not a video")
    status, out, err = tsm(f"evaluate run {tmp_path}")
    assert (status, out) == (1, "") and "s3.mp4" in err and "--skip_unreadable" in err
    status, out, _ = tsm(f"evaluate run {tmp_path} --skip_unreadable --json")
    assert status == 0 and json.loads(out).items() >= {"videos": 4, "skipped": 1}.items()


def test_predict_prints_a_line_a_video(tsm):
    status, out, _ = tsm(f"predict run data/blue/s0.mp4 data/{MARKUP}/s1.mp4 --json --top_k 1")
    first, second = map(json.loads, out.splitlines())
    assert status == 0
    assert first["video"] == "data/blue/s0.mp4"
    assert [entry["label"] for entry in second["predictions"]] == [MARKUP]
    assert 0.5 < second["predictions"][0]["probability"] <= 1


def test_predict_goes_on_after_a_bad_video(tsm):
    status, out, err = tsm(f"predict run absent.mp4 data/{MARKUP}/s1.mp4")
    assert status == 1
    assert out.startswith(f"data/{MARKUP}/s1.mp4: {MARKUP} ")
    assert "absent.mp4" in err


def test_a_name_that_the_output_cannot_encode_is_escaped(tsm, tmp_path, monkeypatch):
    video = shutil.copy("data/blue/s0.mp4", tmp_path / "动.mp4")
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert tsm(f"predict run {video}")[0] == 0
    assert rb"\u52a8.mp4: blue" in out.buffer.getvalue()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "required: DATA\nRun `tsm train --help`"),
        ("trane data", "invalid choice: 'trane'"),
        ("train data --train.epo 3", "unrecognized arguments: --train.epo"),
        ("train data --train.epochs many", "train.epochs"),
        ("train data --train.epochs 0", "at least 1"),
        ("train data --config absent", "neither a file nor a built-in recipe"),
        ("train data --out run", "not an empty folder"),
        ("train data --out run/config.yaml/below", "cannot start a run"),
        ("train data --out new --config demo --model.backbone resnet19", "resnet19"),
        ("train data --out new --device gpu", "not present"),
        ("evaluate run data --split test", "split must be one of train, val"),
        ("evaluate run absent", "absent is not a folder"),
        ("evaluate data run", "no model file"),
        ("predict data/blue/s0.mp4 run", "is a video, not a model"),
        ("demo --out run", "not an empty folder"),
    ],
)
def test_a_mistake_ends_with_one_message(tsm, line, message):
    status, out, err = tsm(line)
    assert status != 0 and out == ""
    assert err.startswith("error: ") and message in err
    assert len(err.splitlines()) <= 3


@pytest.mark.parametrize("well", [True, False])
def test_doctor_sets_the_exit_status(tsm, monkeypatch, well):
    monkeypatch.setattr("tsm.doctor.report", lambda: well)
    assert tsm("doctor")[0] == (0 if well else 1)


@pytest.mark.parametrize(
    ("script", "arguments", "output"),
    [
        ("train.py", "data --config run/config.yaml --train.epochs 1 --out again", "again\n"),
        ("evaluate.py", "run data --split train", "on 8 videos\n"),
    ],
)
def test_the_scripts_are_the_commands(folder, monkeypatch, capsys, script, arguments, output):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    assert stop.value.code == 0
    assert capsys.readouterr().out.endswith(output)


def test_the_program_ends_with_its_status_its_output_and_nothing_left(folder, tmp_path):
    command = [sys.executable, "-m", "tsm", "predict", "run", "data/blue/s0.mp4", "gone.mp4"]
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONUNBUFFERED": ""}
    result = subprocess.run(
        [*command, "gone.mp4"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert result.returncode == 1 and result.stdout.startswith("data/blue/s0.mp4: ")
    assert [line[:6] for line in result.stderr.splitlines()] == ["error:"] * 2
    assert not list(tmp_path.glob("*tsm*"))


def test_a_mistyped_flag_does_not_show_a_webhooks_path(capsys):
    with pytest.raises(SystemExit):
        main(["watch", "m", "a.mp4", "--webhok", "https://chat.example/hooks/T1/secret"])
    error = capsys.readouterr().err
    assert "--webhok" in error and "secret" not in error
