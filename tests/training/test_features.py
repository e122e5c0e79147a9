"""Training on a frozen backbone's features, which the cache keeps."""

import json
import shutil
import signal
import threading
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tsm
from tests.recordings import write_recording
from tests.toys import ColourModel, write_colours
from tests.training.runs import features_config
from tsm import files
from tsm.cache_folder import copies_in
from tsm.cli import main
from tsm.config import DataConfig, load_config
from tsm.data.catalog.listing import Catalog
from tsm.data.feature_cache import pack_features, unpack_features
from tsm.data.plans import Views
from tsm.data.preprocessing import Preprocessing
from tsm.evaluation.scoring import Scorer
from tsm.inference.engine import Engine
from tsm.training import record, trainer
from tsm.training.features import TrainingFeatures
from tsm.training.step import TrainingStep

VIDEOS = 9


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"), per_class=VIDEOS // 3)


@pytest.fixture(scope="module")
def cold(data, tmp_path_factory):
    """A run, and beside it the cache that it filled."""
    folder = tmp_path_factory.mktemp("cold")
    return tsm.train(data, folder / "run", config=features_config(folder / "cache"))


@pytest.fixture
def cache(cold, tmp_path):
    return shutil.copytree(cold.parent / "cache", tmp_path / "cache")


@pytest.fixture
def encoded(monkeypatch):
    """Gets an item for each pass through the backbone alone."""
    passes, encode = [], Engine.encode
    monkeypatch.setattr(Engine, "encode", lambda *given: passes.append(1) or encode(*given))
    return passes


def assert_same_model(run, other):
    assert (run / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()


def test_the_model_file_gives_the_logits_that_the_features_gave(
    data, tmp_path, monkeypatch, device
):
    found, predict = [], Scorer.predict
    monkeypatch.setattr(
        Scorer, "predict", lambda *given, **more: found.append(predict(*given, **more)) or found[-1]
    )
    views = {"eval.crops": 3, "eval.clips": 2, "device": device, "train.precision": "fp32"}
    config = features_config(tmp_path / "cache", train__epochs=8) | views
    config |= {"model.heads": ["timing"], "train.optimizer": "sgd", "train.lr": 1e-3}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        run = tsm.train(data, tmp_path / "run", config=config)
        final = found[-1]
        tsm.evaluate(run, data, "val", config=config, precision="fp32", out=tmp_path / "scores")
    assert final.scores()["top1"] == 1
    torch.testing.assert_close(final.logits, found[-1].logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(final.backward_logits, found[-1].backward_logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("state", ["warm", "damaged", "off", "small", "unwritable"])
def test_a_run_is_the_same_whatever_the_cache_holds(data, cold, cache, tmp_path, encoded, state):
    first, second, third, *_ = sizes = copies_in(cache)
    config, expected = features_config(cache), VIDEOS
    if state == "warm":
        expected = 0
    elif state == "damaged":
        first.unlink()
        second.write_bytes(second.read_bytes()[:-9])
        third.write_bytes(bytes(8) + third.read_bytes()[8:])
        expected = 3
    elif state == "small":
        tsm.clear_cache(cache)
        (cache / f"{'0' * 32}.whole.cached").write_bytes(bytes(sizes[first]))
        config["data.cache_gb"] = 2.5 * sizes[first] / 1e9
    else:
        config["data.cache"] = state == "unwritable" and str(first / "folder")
    assert_same_model(tsm.train(data, tmp_path / "run", config=config), cold)
    assert len(encoded) == expected
    assert len(copies_in(cache).keys() & sizes) == len(copies_in(cache))
    assert len(copies_in(cache)) == (2 if state == "small" else VIDEOS)


@pytest.mark.parametrize(
    ("change", "passes"),
    [({"train.seed": 1}, VIDEOS), ({"data.fit": "pad"}, VIDEOS), ({"model.heads": []}, 0)],
    ids=["weights", "crop", "heads"],
)
def test_features_are_computed_anew_only_if_they_differ(
    data, cache, tmp_path, encoded, change, passes
):
    tsm.train(data, tmp_path / "run", config=features_config(cache, train__epochs=1) | change)
    assert len(encoded) == passes


def test_a_changed_layer_without_weights_gets_features_of_its_own(data, tmp_path, encoded):
    model = tsm.TSM(3, "test_resnet", 2, shift="none")
    config = features_config(tmp_path / "cache", train__epochs=1)
    for number, (kind, passes) in enumerate([(nn.ReLU, VIDEOS), (nn.ReLU, 0), (nn.GELU, VIDEOS)]):
        model.backbone.act1 = kind()
        encoded.clear()
        tsm.train(data, tmp_path / str(number), config=config, model=model)
        assert len(encoded) == passes


def test_folds_share_the_features_but_for_a_changed_video(data, tmp_path, encoded, capsys):
    data, cache = shutil.copytree(data, tmp_path / "data"), tmp_path / "cache"
    config = features_config(cache, train__epochs=1, data__max_unreadable=0.2)
    tsm.crossval(data, tmp_path / "folds", folds=2, config=config)
    assert len(encoded) == VIDEOS
    shutil.copy(data / "red/s1.mp4", data / "red/s0.mp4")
    (data / "blue/s0.mp4").write_text("no video")
    run = tsm.train(data, tmp_path / "run", config=config)
    assert len(encoded) == VIDEOS + 1
    assert json.loads((run / "metrics.json").read_text())["skipped"] == 1
    assert main(["cache", "--clear", "--data.cache", str(cache)]) == 0
    assert not any(cache.iterdir())


def test_a_crash_keeps_the_features_and_a_stop_resumes_exactly(data, cold, tmp_path, monkeypatch):
    config, run = features_config(tmp_path / "cache"), tmp_path / "run"
    passes, steps, encode, update = count(1), count(1), Engine.encode, TrainingStep._update
    monkeypatch.setattr(Engine, "encode", lambda *given: 1 / (next(passes) - 4) and encode(*given))
    with pytest.raises(ZeroDivisionError):
        tsm.train(data, run, config=config)
    assert len(copies_in(tmp_path / "cache")) == 3

    def stopping(step):
        update(step)
        if next(steps) == 4:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(TrainingStep, "_update", stopping)
    with pytest.raises(SystemExit):
        tsm.train(data, run, config=config)
    tsm.clear_cache(tmp_path / "cache")
    # So that the backbone is the run's own only once it has come from the checkpoint.
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)
    assert_same_model(tsm.train(data, run, resume=True), cold)


@pytest.mark.parametrize("ema", [0, 0.9])
def test_the_best_epoch_waits_for_a_checkpoint(data, cache, tmp_path, monkeypatch, ema):
    config = features_config(cache, train__epochs=5, train__ema=ema, model__heads=["timing"])
    config |= {"model.dropout": 0.2, "train.checkpoint_seconds": 1e6}
    saves, stops, end_epoch, encode = [], [], record.Record.end_epoch, record.encode_model

    def third_is_best(self, step, results, _, checkpoint):
        end_epoch(self, step, results, self.epoch % 4, checkpoint)
        if self.epoch - 1 in stops:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(record.Record, "end_epoch", third_is_best)
    monkeypatch.setattr(record, "encode_model", lambda *given: saves.append(1) or encode(*given))
    eager = tsm.train(data, tmp_path / "eager", config=config | {"train.checkpoint_seconds": 0})
    assert len(saves) == 3
    assert_same_model(tsm.train(data, tmp_path / "lazy", config=config), eager)
    assert len(saves) == 3 + 2
    stops.append(4)
    with pytest.raises(SystemExit):
        tsm.train(data, run := tmp_path / "stopped", config=config)
    assert_same_model(run, eager)
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["saved_epoch"], len(metrics["epochs"])) == (3, 4)
    assert_same_model(tsm.train(data, run, resume=True), eager)


def test_a_second_run_waits_and_takes_what_the_first_stored(data, cold, tmp_path, encoded, capsys):
    cache, holding, lock = tmp_path / "cache", threading.Event(), files._holding

    def first_run():
        with files.locked(cache):
            holding.set()
            asked.wait(60)
            shutil.copytree(cold.parent / "cache", cache, dirs_exist_ok=True)

    def noting(path):
        if holding.is_set() and path == cache / files.LOCK_FILE:
            asked.set()
        return lock(path)

    asked, first = threading.Event(), threading.Thread(target=first_run)
    first.start()
    holding.wait(60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_holding", noting)
        run = tsm.train(data, tmp_path / "run", config=features_config(cache))
    first.join()
    assert asked.is_set() and not encoded
    assert_same_model(run, cold)


@pytest.mark.parametrize("multi_label", [False, True])
def test_windows_of_recordings_are_learnt(tmp_path, multi_label):
    events, rows = [("red", 1, 3), ("blue", 5, 7), ("red", 9, 11)], ["path,label,start,end,split"]
    for split in "train", "val":
        write_recording(tmp_path / f"{split}.mp4", events, 13)
        rows += [f"{split}.mp4,{label},{start},{end},{split}" for label, start, end in events]
    (table := tmp_path / "events.csv").write_text("\n".join(rows))
    config = features_config(False, data__window=1, data__multi_label=multi_label, train__epochs=8)
    run = tsm.train(table, tmp_path / "run", config=config)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["events"]["f1"] == 1
    assert metrics["val"].items() <= tsm.evaluate(run, table, config={"device": "cpu"}).items()


def test_a_drawn_window_takes_the_nearest_frames():
    steps = Preprocessing(num_segments=4, size=8, crop_scale=1, mean=[0] * 3, std=[1] * 3)
    catalog = Catalog(root=Path(), classes=[], splits={}, extents={"train": {"a": (10, 20)}})
    features = TrainingFeatures(catalog, steps, DataConfig(window=2), torch.device("cpu"))

    class Times:
        def __getitem__(self, plan):
            return torch.linspace(plan.start, plan.end, 9)[None, 1::2]

    features.encodings = Times()
    for start, end in (10, 12), (13.1, 15.6), (18.4, 20):
        wanted = torch.linspace(start, end, 9)[1::2]
        assert (features._clip(Views(Path("a"), steps, start, end)) - wanted).abs().max() <= 0.25


def test_what_would_be_ignored_is_refused(data, tmp_path):
    config = features_config(False, data__mirror=True, model__shift="causal", train__mixup=0.2)
    with pytest.raises(
        tsm.TSMError, match=r"--model.shift none --data.mirror false --train.mixup 0"
    ):
        tsm.train(data, tmp_path, config=config)
    model = tsm.TSM(3, "test_resnet", 2, shift="none")
    model.backbone.register_forward_hook(lambda *_: None)
    for given in model, ColourModel(), tsm.TSM(3, "test_resnet", 2):
        with pytest.raises(tsm.TSMError, match=r'tsm.TSM with shift="none".* without hooks'):
            tsm.train(data, tmp_path, config=features_config(False), model=given)


def test_a_size_that_the_backbone_cannot_take_is_named(data, tmp_path):
    config = features_config(False, model__backbone="gmlp_ti16_224", eval__size=32)
    with pytest.raises(tsm.TSMError, match=r"built with size=16 .* frames of 32x32"):
        tsm.train(data, tmp_path, config=config)


def test_a_frozen_backbone_alone_keeps_its_augmentation(data, tmp_path, encoded):
    config = features_config(False, train__on_features=False, data__mirror=True, train__epochs=1)
    tsm.train(data, tmp_path, config=config)
    assert not encoded


def test_a_file_of_features_version_1():
    content = (Path(__file__).parents[1] / "fixtures/features_v1.cached").read_bytes()
    features = unpack_features(content, 2, 3)
    np.testing.assert_array_equal(features, np.arange(12).reshape(2, 2, 3) / 4)
    assert pack_features(features) == content


@pytest.mark.parametrize("on_features", [False, True])
def test_quick_is_suggested_without_a_gpu(tmp_path, monkeypatch, capsys, on_features):
    monkeypatch.setattr(trainer, "choose_device", lambda: torch.device("cpu"))
    config = load_config({"train.on_features": on_features})
    trainer._announce(torch.nn.Identity(), Catalog(tmp_path, [], {}), config, torch.device("cpu"))
    assert ("--config quick" in capsys.readouterr().err) != on_features
