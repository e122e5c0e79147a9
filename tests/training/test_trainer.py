import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tsm
from tests.toys import COLOURS, ColourModel, colour_frames, toy_config, write_colours
from tsm.checkpoints.model_file import load_model
from tsm.cli import main
from tsm.config import load_config
from tsm.training.loop import Loop


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data") / "colours")


def train(data, out, model=None, **settings):
    torch.manual_seed(0)
    return tsm.train(data, out, config=toy_config(**settings), model=model or ColourModel())


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.mark.parametrize("precision", ["auto", "bf16", "fp16"])
def test_a_run_learns_and_records_itself(colours, tmp_path, device, precision):
    settings = {"device": device, "train__precision": precision, "train__epochs": 30}
    run = train(colours, tmp_path / "run", **settings)
    recorded, given = load_config(run / "config.yaml"), load_config(toy_config(**settings))
    assert replace(recorded, model=given.model) == given
    assert [epoch["epoch"] for epoch in metrics(run)["epochs"]] == list(range(1, 31))
    held_out = json.loads((run / "split.json").read_text())["splits"]["val"]
    assert [Path(name).parent.name for name in held_out] == list(COLOURS)
    assert load_model(run, ColourModel())[1].clip_seconds == pytest.approx(2)
    recognizer = tsm.load(run, "cpu", model=ColourModel())
    assert [recognizer.predict(colour_frames(name))[0][0] for name in COLOURS] == list(COLOURS)


def test_the_seed_fixes_the_weights_whatever_the_workers(colours, tmp_path):
    def weights(name, **settings):
        run = train(colours, tmp_path / name, train__epochs=3, train__batch_size=4, **settings)
        return (run / "model.safetensors").read_bytes()

    assert weights("a") == weights("b", data__workers=2) != weights("c", train__seed=1)


def test_the_best_epoch_by_mean_class_accuracy_is_kept(colours, tmp_path, monkeypatch):
    script, snapshots = iter([(0.1, 0.5), (0.2, 0.9), (1.0, 0.6)]), []

    def score(loop, check_stop):
        snapshots.append(model.linear.weight.clone())
        top1, mean = next(script)
        return {"top1": top1, "top5": 1, "mean_class_accuracy": mean, "videos": 3, "skipped": 0}

    monkeypatch.setattr(Loop, "_validate", score)
    model = ColourModel()
    run = train(colours, tmp_path, model, train__epochs=3)
    assert metrics(run)["saved_epoch"] == 2
    assert torch.equal(load_model(run, ColourModel())[0].linear.weight, snapshots[1])
    assert torch.equal(model.linear.weight, snapshots[1])


def test_test_videos_never_choose_the_epoch(colours, tmp_path):
    shutil.copytree(colours, tmp_path / "data/train")
    shutil.copytree(colours / "red", tmp_path / "data/test/red")
    run = train(tmp_path / "data", tmp_path / "run")
    assert metrics(run)["saved_epoch"] == 8
    assert all(epoch["val"] is None for epoch in metrics(run)["epochs"])
    perfect = {"top1": 1, "top5": 1, "mean_class_accuracy": 1}
    assert metrics(run)["test"] == {**perfect, "videos": 5, "skipped": 0}
    assert not (run / "split.json").exists()


def test_classes_without_validation_videos_are_named(tmp_path, capsys):
    data = write_colours(tmp_path / "data", per_class=4, classes=["blue"])
    write_colours(data, per_class=1, classes=["red"])
    (data / "red").rename(data / "r&d")
    config = toy_config(model__backbone="resnet10t", train__epochs=1, train__lr=1e-3)
    run = tsm.train(data, tmp_path / "run", config=config)
    scores = [line for line in capsys.readouterr().err.splitlines() if "class accuracy" in line]
    evaluate = ["evaluate", str(run), str(data), "--split", "val", "--device", "cpu"]
    assert main(evaluate) == main([*evaluate, "--json"]) == 0
    line, as_json = capsys.readouterr().out.splitlines()
    assert [text.endswith("no video here: r&d") for text in (*scores, line)] == [True] * 3
    assert json.loads(as_json)["absent_classes"] == metrics(run)["absent_classes"] == ["r&d"]
    assert "no video here:</b> r&amp;d" in (run / "report.html").read_text(encoding="utf-8")


def test_one_class_alone_does_not_choose_the_epoch(colours, tmp_path):
    def worsen(module, _, logits):
        if not module.training:
            return logits * 0 + torch.tensor([0, 0, 1.5 - module.norm.num_batches_tracked])

    shutil.copytree(colours, tmp_path / "data/train")
    shutil.copytree(colours / "red", tmp_path / "data/val/red")
    model = ColourModel()
    model.register_forward_hook(worsen)
    results = metrics(train(tmp_path / "data", tmp_path / "run", model, train__epochs=2))
    assert [epoch["val"]["top1"] for epoch in results["epochs"]] == [1, 0]
    assert results["saved_epoch"] == 2


@pytest.mark.parametrize("settings", [{"model.temporal_pool": True}, None])
def test_a_batch_too_small_for_batch_norm_is_explained(colours, tmp_path, settings):
    config = toy_config(model__backbone="resnet10t", train__batch_size=1) | (settings or {})
    with pytest.raises(tsm.TSMError, match=r"BatchNorm needs more; raise train\.batch_size"):
        tsm.train(colours, tmp_path, config=config, model=None if settings else ColourModel())
    assert list(tmp_path.iterdir()) == []


def test_frames_too_small_for_the_backbone_are_explained(colours, tmp_path):
    advice = r"too small for this network.*data\.size or eval\.size"
    config = toy_config(model__backbone="convnext_atto", data__size=16)
    with pytest.raises(tsm.TSMError, match=advice):
        tsm.train(colours, tmp_path, config=config)
    assert list(tmp_path.iterdir()) == []
    classes = sorted(folder.name for folder in colours.iterdir())
    path = tsm.save(
        tsm.TSM(len(classes), "convnext_atto", 2), tmp_path / "m.safetensors", classes, 32
    )
    with pytest.raises(tsm.TSMError, match=advice):
        tsm.evaluate(path, colours, config={"eval.size": 16})


def test_views_too_large_to_hold_are_refused_before_training(colours, tmp_path):
    with pytest.raises(tsm.TSMError, match=r"eval\.clips x eval\.crops.*at most"):
        train(colours, tmp_path, eval__clips=100, eval__crops=10, eval__size=4096)


def test_a_leftover_clip_does_not_reach_batch_norm(colours, tmp_path):
    run = train(colours, tmp_path, train__epochs=1, train__batch_size=11)
    assert len(json.loads((run / "split.json").read_text())["splits"]["train"]) == 12
    assert load_model(run, ColourModel())[0].norm.num_batches_tracked == 1


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "auto"), *(pytest.param("cuda", p, marks=pytest.mark.gpu) for p in ("auto", "fp16"))],
)
def test_a_tsm_trains_on_two_videos(tmp_path, device, precision):
    data = write_colours(tmp_path / "data", per_class=1, classes=["blue", "red"])
    config = toy_config(device=device, train__epochs=2, train__lr=1e-3, train__precision=precision)
    recognizer = tsm.load(tsm.train(data, tmp_path / "run", config=config), "cpu")
    assert recognizer.model.architecture == tsm.TSM(2, "resnet18", 2).architecture
    assert sum(p for _, p in recognizer.predict(data / "red/s0.mp4")) == pytest.approx(1)


def test_runs_are_never_overwritten(colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (train(colours, None, train__epochs=1) for _ in range(2))
    assert (first, second) == (Path("runs/colours"), Path("runs/colours-2"))
    before = {path: path.read_bytes() for path in first.iterdir()}
    with pytest.raises(tsm.TSMError, match="not an empty folder"):
        train(colours, first)
    assert {path: path.read_bytes() for path in first.iterdir()} == before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a/1.mp4", "b/1.mp4", "c/1.mp4"], r"1\.mp4: the file is empty"),
        (["a/1.mp4", "b/1.mp4"], r"into \[1, 3\].*need \[1, 2\]"),
        (["a/1.mp4"], "at least two"),
        (["test/a/1.mp4", "test/b/1.mp4"], "no labelled ones in a train split"),
        ([], "not a folder"),
    ],
)
def test_bad_data_leaves_no_run_behind(tmp_path, files, message):
    for name in files:
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        (tmp_path / "data" / name).touch()
    with pytest.raises(tsm.TSMError, match=message):
        train(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_bad_videos_are_named_once_skipped_and_counted(colours, tmp_path, caplog, workers, device):
    for split in "train", "val":
        shutil.copytree(colours, tmp_path / "data" / split)
        (tmp_path / "data" / split / "red/s0.mp4").write_text("not a video")
    sizes, model = set(), ColourModel()
    model.register_forward_pre_hook(lambda m, x: sizes.add(len(x[0])) if m.training else None)
    settings = {"data__workers": workers, "train__batch_size": 5, "train__epochs": 2}
    settings["device"] = device
    run = train(tmp_path / "data", tmp_path / "run", model, **settings)
    assert caplog.text.count("train/red/s0.mp4") == caplog.text.count("val/red/s0.mp4") == 1
    assert metrics(run)["skipped"] == 2 and sizes == {5}
    assert metrics(run)["epochs"][-1]["val"].items() >= {"videos": 14, "skipped": 1}.items()
    with pytest.raises(tsm.TSMError, match=r"(?s)s0\.mp4.*2 of 30.*max_unreadable"):
        train(tmp_path / "data", tmp_path / "strict", data__max_unreadable=0.05, **settings)


def test_a_list_with_missing_videos(colours, tmp_path, caplog):
    rows = [f"{name}/s{n}.mp4,{name}" for name in COLOURS for n in range(5)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", "gone.mp4,red", *rows]))
    run = train(tmp_path / "list.csv", tmp_path / "run", data__root=colours, train__epochs=1)
    assert metrics(run)["skipped"] == 1 and caplog.text.count("gone.mp4") == 1
    with pytest.raises(tsm.TSMError, match=r"(?s)--data\.root.*16 of 16"):
        train(tmp_path / "list.csv", tmp_path / "rootless")


def test_missing_weights_leave_no_run_behind(colours, tmp_path):
    with pytest.raises(tsm.TSMError, match=r"absent\.pth"):
        tsm.train(colours, tmp_path, config=toy_config(model__pretrained="absent.pth"))
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_test_class_stops_the_run_before_it_trains(colours, tmp_path):
    shutil.copytree(colours, tmp_path / "data/train")
    shutil.copytree(colours / "red", tmp_path / "data/test/Red")
    with pytest.raises(tsm.TSMError, match="class 'Red'"):
        train(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_loss_that_is_not_finite_saves_nothing(colours, tmp_path):
    model = ColourModel()
    torch.nn.init.constant_(model.linear.weight, torch.nan)
    with pytest.raises(tsm.TSMError, match=r"loss became nan.*--train\.lr"):
        train(colours, tmp_path, model)
    assert list(tmp_path.iterdir()) == []


def test_a_loss_that_is_not_finite_stops_a_long_epoch_early(colours, tmp_path, monkeypatch):
    monkeypatch.setattr("tsm.training.loop.CHECK_STEPS", 2)
    model, modes = ColourModel(), []
    torch.nn.init.constant_(model.linear.weight, torch.nan)
    model.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    with pytest.raises(tsm.TSMError, match="loss became nan"):
        train(colours, tmp_path, model, train__batch_size=2)
    assert sum(modes) == 2


def test_an_overflow_in_validation_counts_as_wrong(colours, tmp_path, capsys):
    def overflow(module, _, logits):
        if not module.training and module.norm.num_batches_tracked == 1:
            return logits + torch.tensor([torch.inf, 0, 0])

    model = ColourModel()
    model.register_forward_hook(overflow)
    run = train(colours, tmp_path, model)
    assert metrics(run)["epochs"][0]["val"]["top1"] == 0 < metrics(run)["val"]["top1"]
    assert capsys.readouterr().err.count("3 validation video(s) overflowed") == 1
