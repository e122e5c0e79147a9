import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tsm
from tests.evaluation.scored import predictions_of
from tests.toys import write_colours
from tests.training.runs import (
    JOINED,
    VIEWS,
    FrozenColourModel,
    features_config,
    train,
    write_teacher,
)
from tsm.cache_folder import copies_in
from tsm.checkpoints.model_file import ModelInfo, save_model
from tsm.data.preprocessing import Preprocessing

ROOT = Path(__file__).parents[2]


def torchrun(processes, *arguments):
    launcher = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {processes}"
    )
    command = [sys.executable, *launcher.split(), *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What two processes on gloo leave behind."""
    folder = tmp_path_factory.mktemp("ddp")
    write_colours(folder / "data")
    (shutil.copytree(folder / "data", folder / "bad/train") / "red/s0.mp4").write_text("no video")
    steps = Preprocessing(num_segments=2, size=16, crop_scale=0.8, mean=[0.5] * 3, std=[0.2] * 3)
    torch.manual_seed(0)
    model, classes = tsm.TSM(3, "resnet10t", 2), ["blue", "green", "red"]
    info = ModelInfo(
        architecture=model.architecture, classes=classes, preprocessing=steps, clip_seconds=2
    )
    save_model(folder / "model.safetensors", model, info)
    write_teacher(folder / "teacher.safetensors")
    (folder / "log").write_text(torchrun(2, "-m", "tests.training.runs", folder).stderr)
    return folder


def read(path):
    return json.loads(path.read_text())


def test_two_processes_take_the_steps_of_one_on_the_joined_batch(folder, tmp_path):
    run = train(folder / "data", tmp_path, FrozenColourModel, train__batch_size=4, **JOINED)
    alone, together = (load_file(f / "model.safetensors") for f in (run, folder / "joined"))
    torch.testing.assert_close(together, alone)
    torch.manual_seed(0)
    assert (alone["linear.weight"] - FrozenColourModel().linear.weight).abs().max() > 0.01


def test_they_share_the_features_and_learn_from_them_as_one(folder, tmp_path):
    run = tsm.train(folder / "data", tmp_path, config=features_config(False, **JOINED))
    alone, together = (load_file(f / "model.safetensors") for f in (run, folder / "features"))
    torch.testing.assert_close(together, alone)
    assert len(copies_in(folder / "cache")) == 15


def test_they_learn_from_a_teacher_as_one(folder, tmp_path):
    taught = {"train__teacher": folder / "teacher.safetensors", "train__batch_size": 4}
    run = train(folder / "data", tmp_path, FrozenColourModel, **taught, **JOINED)
    alone, together = (load_file(f / "model.safetensors") for f in (run, folder / "taught"))
    torch.testing.assert_close(together, alone)


def test_precise_statistics_are_over_the_clips_of_both(folder):
    assert [read(folder / f"{rank}.json")["statistics"] for rank in range(2)] == [[3, 6]] * 2


def test_every_video_is_scored_once_as_by_one_process(folder):
    alone = predictions_of(folder / "model.safetensors", folder / "data", VIEWS)
    assert len(alone.logits) == 15
    for rank in range(2):
        together = torch.tensor(read(folder / f"{rank}.json")["logits"])
        torch.testing.assert_close(together, alone.logits)


def test_one_process_writes_and_speaks(folder):
    assert len(list((folder / "joined").glob("events.*"))) == 1
    assert (folder / "log").read_text().count("epoch 1/2") == 3  # the runs of two epochs


def test_a_signal_to_one_stops_both_and_they_resume_exactly(folder):
    assert [read(folder / f"{rank}.json")["status"] for rank in range(2)] == [143, 143]
    resumed, unbroken = (folder / name / "model.safetensors" for name in ("resumed", "unbroken"))
    assert resumed.read_bytes() == unbroken.read_bytes()


def test_a_crash_resumes_exactly_from_within_its_epoch(folder):
    assert read(folder / "0.json")["steps"] == 2
    crashed, unbroken = (folder / name / "model.safetensors" for name in ("crashed", "unbroken"))
    assert crashed.read_bytes() == unbroken.read_bytes()


def test_a_bad_video_hangs_nobody(folder):
    assert read(folder / "skipping/metrics.json")["skipped"] == 1
    assert all("red/s0.mp4" in read(folder / f"{rank}.json")["error"] for rank in range(2))
    assert not (folder / "strict").exists()


@pytest.mark.gpu
def test_nccl_trains_and_scores_with_the_fused_kernels(tmp_path):
    data, run = write_colours(tmp_path / "data"), tmp_path / "run"
    flags = "--model.pretrained false --model.num_segments 4 --data.size 64 --data.workers 1"
    flags += " --train.epochs 4 --train.batch_size 3 --train.accumulate 2 --device cuda"
    trained = torchrun(1, "-m", "tsm", "train", data, "--out", run, *flags.split())
    assert str(run) in trained.stdout
    assert "on cuda:0" in trained.stderr
    assert tsm.TSM(3, "resnet18", 4).describe("cuda") in trained.stderr
    scored = torchrun(1, "-m", "tsm", "evaluate", run, data, "--split", "val", "--json")
    assert json.loads(scored.stdout.splitlines()[-1])["videos"] == 3
