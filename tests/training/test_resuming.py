import json
import multiprocessing
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tsm
from tests.toys import ColourModel, toy_config, write_colours
from tests.training.runs import STATEFUL, resume_elsewhere, train, train_until
from tsm.cli import main
from tsm.config import EvalConfig, load_config
from tsm.training import record
from tsm.training.checkpoint import read_checkpoint
from tsm.training.network import build_network

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINT, MODEL = "checkpoint.safetensors", "model.safetensors"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("unbroken"), **STATEFUL)


def exit_status(target, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tsm.training", "torch._dynamo"])
    process = context.Process(target=target, args=args)
    process.start()
    process.join()
    return process.exitcode


def losses(run):
    return [epoch["loss"] for epoch in json.loads((run / "metrics.json").read_text())["epochs"]]


def contents(run):
    return {path.name: path.read_bytes() for path in run.iterdir()}


@pytest.mark.parametrize(
    ("mishap", "number", "status", "place"),
    [
        ("sigterm", 9, 143, (1, 2)),
        ("ctrl_c", 1, 130, (0, 1)),
        ("sigterm", 12, 143, (1, 3)),  # and noticed in validation
        ("kill", 2, -signal.SIGKILL, None),
        ("kill", 3, -signal.SIGKILL, (0, 1)),
        ("kill", 13, -signal.SIGKILL, (2, 0)),
        ("kill", 17, -signal.SIGKILL, (2, 2)),
        ("kill_at_rename", 1, -signal.SIGKILL, None),
        ("kill_at_rename", 4, -signal.SIGKILL, None),
        ("kill_at_rename", 6, -signal.SIGKILL, (0, 2)),
        ("kill_at_rename", 7, -signal.SIGKILL, (1, 0)),
        ("kill_at_rename", 9, -signal.SIGKILL, (1, 0)),
        ("full_disk", 8, 3, (1, 0)),
        ("no_room_for_curves", 12, 3, (1, 2)),
    ],
)
def test_a_broken_run_ends_as_an_unbroken_one(
    data, unbroken, tmp_path, mishap, number, status, place
):
    run = tmp_path / "run"
    assert exit_status(train_until, data, run, mishap, number) == status
    state = read_checkpoint(run / CHECKPOINT) if (run / CHECKPOINT).exists() else None
    assert (state and (len(state["metrics"]["epochs"]), state["steps"])) == place

    train(shutil.copytree(data, tmp_path / "moved"), run, resume=True, **STATEFUL)
    assert (run / MODEL).read_bytes() == (unbroken / MODEL).read_bytes()
    assert losses(run) == losses(unbroken)
    assert not list(run.glob(".*"))
    curve = EventAccumulator(str(run)).Reload().Scalars("train/loss")
    assert [point.value for point in curve] == pytest.approx(losses(unbroken))


@pytest.mark.parametrize("batch", [1, 8])  # before and after the first checkpoint
def test_a_second_run_is_kept_out_of_the_folder(data, unbroken, tmp_path, batch):
    statuses = []
    intrude = batch, lambda: statuses.append(exit_status(resume_elsewhere, data, tmp_path))
    train(data, tmp_path, at_batch=intrude, **STATEFUL)
    assert statuses == [4]
    assert (tmp_path / MODEL).read_bytes() == (unbroken / MODEL).read_bytes()


def test_resuming_needs_no_pretrained_weights_and_records_the_new_protocol(data, tmp_path):
    weights = tmp_path / "weights.pth"
    torch.save(tsm.TSM(3, "resnet10t").backbone.state_dict(), weights)
    config = toy_config(model__backbone="resnet10t", model__pretrained=weights, train__epochs=1)
    run = tsm.train(data, tmp_path / "run", config=config | {"train.lr": 1e-3})
    weights.unlink()
    tsm.train(data, run, config=config | {"train.lr": 1e-3, "eval.crops": 3}, resume=True)
    assert load_config(run / "config.yaml").eval.crops == 3


def test_resuming_a_finished_run_changes_no_weights(data, unbroken, tmp_path):
    run = train(data, shutil.copytree(unbroken, tmp_path / "run"), resume=True, **STATEFUL)
    assert (run / MODEL).read_bytes() == (unbroken / MODEL).read_bytes()


def test_other_settings_and_other_data_are_named(data, unbroken, tmp_path):
    before = contents(unbroken)
    with pytest.raises(tsm.TSMError, match=r"train\.epochs was 3 and is now 4"):
        train(data, unbroken, resume=True, **STATEFUL | {"train__epochs": 4})
    (shutil.copytree(data, tmp_path / "data") / "red/s0.mp4").rename(tmp_path / "data/red/new.mp4")
    with pytest.raises(tsm.TSMError, match=r"gained, dropped or changed red/new\.mp4\. Undo"):
        train(tmp_path / "data", unbroken, resume=True, **STATEFUL)
    assert contents(unbroken) == before


def interrupt():
    signal.raise_signal(signal.SIGINT)


def test_a_run_goes_on_without_deleted_videos_as_if_unbroken(data, tmp_path, caplog):
    gone = "red/s0.mp4", "red/s1.mp4"  # one to train on, and one that is held out

    def run(name, stop):
        def delete():
            for video in gone:
                (videos / video).unlink()
            stop()

        videos = shutil.copytree(data, tmp_path / name)
        settings = STATEFUL | {"data__max_unreadable": 0.2}
        return train(videos, tmp_path / name / ".run", at_batch=(3, delete), **settings)

    unbroken = run("unbroken", lambda: None)
    with pytest.raises(KeyboardInterrupt):
        run("broken", interrupt)
    resumed = tmp_path / "broken/.run"
    with pytest.raises(tsm.TSMError, match=r"(?s)red/s0\.mp4.*--data\.max_unreadable"):
        train(tmp_path / "broken", resumed, resume=True, data__max_unreadable=0, **STATEFUL)
    caplog.clear()
    train(tmp_path / "broken", resumed, resume=True, **STATEFUL)
    assert [caplog.text.count(video) for video in gone] == [1, 1]
    assert (resumed / MODEL).read_bytes() == (unbroken / MODEL).read_bytes()
    assert json.loads((resumed / "metrics.json").read_text())["skipped"] == 2


def test_a_checkpoint_within_an_epoch_waits_for_its_time(data, tmp_path, monkeypatch):
    """Each step takes ten seconds."""
    model, clock, places = ColourModel(), [], []
    model.register_forward_pre_hook(lambda module, _: clock.append(10 * module.training))
    monkeypatch.setattr(record, "monotonic", lambda: sum(clock))
    monkeypatch.setattr(record, "write_checkpoint", lambda _, state: places.append(state["steps"]))
    settings = {"train__epochs": 1, "train__batch_size": 2, "train__checkpoint_seconds": 15}
    train(data, tmp_path, lambda: model, **settings)
    assert places == [2, 4, 0]


def test_the_runs_own_settings_are_enough_to_resume(data, tmp_path, capsys):
    model = tsm.TSM(3, "resnet10t", 3, shift="causal", heads=["context"])
    run = tsm.train(data, tmp_path, config=toy_config(train__epochs=1, train__lr=1e-3), model=model)
    before = load_config(run / "config.yaml")
    assert build_network(before.model, ["a", "b", "c"]).architecture == model.architecture

    command = ["train", str(data), "--out", str(run), "--resume"]
    assert main([*command, "--eval.clips", "2"]) == 0
    assert load_config(run / "config.yaml") == replace(before, eval=EvalConfig(clips=2))
    assert main([*command, "--train.lr", "0.5"]) == 1
    assert "train.lr was 0.001 and is now 0.5." in capsys.readouterr().err
    model.mean = (0.5, 0.5, 0.5)
    with pytest.raises(tsm.TSMError, match="another mean"):
        tsm.train(data, run, model=model, resume=True)


def test_a_module_of_ones_own_is_recorded_and_asked_for(data, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert yaml.safe_load((run / "config.yaml").read_text())["model"] == {
        "backbone": "module tests.toys.ColourModel",
        **{"freeze": "none", "num_segments": 2, "in_channels": 3},
    }
    with pytest.raises(tsm.TSMError, match=r"ColourModel.*model=module"):
        tsm.train(data, run, resume=True)
    tsm.train(data, run, model=ColourModel(), resume=True)
    assert losses(run) == losses(unbroken)


@pytest.mark.parametrize(
    ("name", "message"),
    [(MODEL, "no checkpoint"), (CHECKPOINT, "is damaged"), ("config.yaml", "no checkpoint")],
)
def test_resuming_spares_files_that_are_not_its_own(data, tmp_path, name, message):
    (tmp_path / name).write_text("device: cpu")
    with pytest.raises(tsm.TSMError, match=message):
        train(data, tmp_path, resume=True)
    assert contents(tmp_path) == {name: b"device: cpu"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan", r"loss became nan in epoch 2.*--train\.lr"), ("memory", r"--train\.accumulate")],
)
def test_a_failure_gives_advice_and_keeps_good_weights(data, tmp_path, fault, message):
    model, good = ColourModel(), {}

    def fail():
        good.update({name: (tmp_path / name).read_bytes() for name in (CHECKPOINT, MODEL)})
        if fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        model.linear.weight.data.fill_(torch.nan)

    with pytest.raises(tsm.TSMError, match=message):
        train(data, tmp_path, lambda: model, at_batch=(8, fail), **STATEFUL)
    assert len(good) == 2 and contents(tmp_path).items() >= good.items()


def test_tensorboard_has_the_curves(unbroken):
    events = EventAccumulator(str(unbroken)).Reload()
    assert [point.value for point in events.Scalars("train/loss")] == pytest.approx(
        losses(unbroken)
    )
    assert [point.step for point in events.Scalars("val/top1")] == [1, 2, 3]


def test_checkpoint_version_1(data, tmp_path):
    shutil.copy(FIXTURES / "checkpoint_v1.safetensors", tmp_path / CHECKPOINT)
    (stored,) = read_checkpoint(tmp_path / CHECKPOINT)["metrics"]["epochs"]
    train(data, tmp_path, resume=True, **STATEFUL)
    assert len(losses(tmp_path)) == 3 and losses(tmp_path)[0] == stored["loss"]


def test_an_older_checkpoint_names_deleted_videos_too(data, tmp_path):
    run, videos = tmp_path / "run", shutil.copytree(data, tmp_path / "data")
    run.mkdir()
    shutil.copy(FIXTURES / "checkpoint_v1.safetensors", run / CHECKPOINT)
    shutil.copy(FIXTURES / "run_v1/split.json", run)
    (videos / "red/s0.mp4").unlink()
    with pytest.raises(tsm.TSMError, match=r"no longer has red/s0\.mp4.*empty files"):
        train(videos, run, resume=True, **STATEFUL)
    (videos / "red/s0.mp4").touch()
    assert len(losses(train(videos, run, resume=True, **STATEFUL))) == 3


def test_an_older_run_that_died_before_its_first_checkpoint_starts_again(data, tmp_path):
    recipe = Path(shutil.copy(FIXTURES / "run_v1/config.yaml", tmp_path))
    epochs = load_config(recipe).train.epochs
    assert len(losses(tsm.train(data, tmp_path, model=ColourModel(), resume=True))) == epochs


@pytest.mark.gpu
def test_a_run_resumes_on_cuda_with_its_moments(data, tmp_path):
    def run(stop_at=0, resume=False):
        torch.manual_seed(0)
        model, calls = tsm.TSM(3, "resnet18", 2), []

        def count(module, _):
            calls.extend([1] * module.training)
            if module.training and len(calls) == stop_at:
                signal.raise_signal(signal.SIGINT)

        model.register_forward_pre_hook(count)
        settings = {"train__epochs": 3, "train__batch_size": 4, "train__lr": 1e-3, "data__size": 64}
        config = toy_config(device="cuda", train__ema=0.9, train__mixup=0.2, **settings)
        tsm.train(data, tmp_path / "run", config=config, model=model, resume=resume)
        return len(calls)

    with pytest.raises(KeyboardInterrupt):
        run(stop_at=4)
    assert run(resume=True) == 5
    moments = read_checkpoint(tmp_path / "run" / CHECKPOINT)["training"]["optimizer"]["state"]
    assert {float(state["step"]) for _, state in moments} == {9}
