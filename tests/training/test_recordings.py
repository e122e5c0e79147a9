"""From a table of events to alarms, as a user goes."""

import csv
import json
import shutil
import signal
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

import tsm
from tests.inference.model_files import write_model
from tests.recordings import colour_model, window_config, write_recording, write_recordings
from tests.toys import ColourModel, toy_config, write_colours
from tests.training.runs import train
from tsm.checkpoints.model_file import load_model, save_model
from tsm.checkpoints.thresholds import Rule
from tsm.cli import main
from tsm.data import open_video
from tsm.inference.series import live_series
from tsm.inference.timeline import find_segments
from tsm.training.waiting import WaitMeter


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="module")
def run(table, device, tmp_path_factory):
    torch.manual_seed(0)
    out, config = tmp_path_factory.mktemp("run"), window_config(device=device)
    return tsm.train(table, out, config=config, model=colour_model())


@pytest.fixture
def recognizer(run, device):
    return tsm.load(run, device, model=colour_model())


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_events_alone_are_enough_even_at_the_edge_of_the_frame(run, recognizer, table):
    metrics = json.loads((run / "metrics.json").read_text())
    assert recognizer.classes == ["blue", "red", "no action"]
    assert recognizer.clip_seconds == pytest.approx(2, abs=0.3)
    assert metrics["events"]["f1"] == metrics["live_events"]["f1"] == 1
    assert recognizer._info().thresholds.keys() == {"recorded", "live"}
    for name, live in ("events", False), ("live_events", True):
        assert tsm.evaluate(recognizer, table, events=True, live=live)["events"] == metrics[name]


def test_the_timeline_has_the_events_that_were_scored(run, recognizer, table):
    scored = [(r["label"], float(r["detected_start"])) for r in rows_of(run / "events.csv")]
    timeline = recognizer.timeline(table.with_name("3.mp4"))
    assert [(segment.label, round(segment.start, 6)) for segment in timeline] == scored
    assert len(scored) == 8


def test_live_scores_are_a_streams_and_never_look_ahead(recognizer, table):
    path, stream = table.with_name("3.mp4"), recognizer.stream()
    whole, early = (live_series(path, (0, end), recognizer.stream()) for end in (48, 20))
    np.testing.assert_equal(early.probabilities, whole.probabilities[: len(early.probabilities)])
    steps = list(stream.follow(path))
    red = [dict(ranking)["red"] for _, _, ranking in steps]
    assert whole.probabilities[:, 1] == pytest.approx(red, abs=1e-3)
    assert whole.edges[-5:] + whole.lag == pytest.approx([time for time, _, _ in steps[-5:]])


def test_the_report_shows_each_mistake_as_a_moving_clip(recognizer, table, tmp_path):
    write_recording(tmp_path / "<b>.mp4", [("red", 2, 4)], 12)
    (wrong := tmp_path / "wrong.csv").write_text("path,label,start,end\n<b>.mp4,blue,8,10\n")
    scores = tsm.evaluate(recognizer, wrong, events=True, out=tmp_path / "out")["events"]
    assert (scores["hits"], scores["false_alarms"]) == (0, 1)
    assert [row["verdict"] for row in rows_of(tmp_path / "out/events.csv")] == [
        "false alarm",
        "miss",
    ]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert page.count("data:image/webp") == 2 and "Recall against false alarms" in page
    assert "&lt;b&gt;.mp4" in page and "<b>.mp4" not in page


def test_calibration_writes_a_new_model_and_keeps_off_the_test_split(
    recognizer, table, tmp_path, capsys
):
    out = tmp_path / "new.safetensors"
    scores = tsm.calibrate(recognizer, table, out, false_alarms_per_hour=1)
    assert scores["recorded"]["recall"] == 1 and scores["live"]["false_alarms"] == 0
    assert "cannot show a rate of 1 an hour" in capsys.readouterr().err
    again = tsm.evaluate(tsm.load(out, model=colour_model()), table, "val", events=True)
    assert again["events"]["f1"] == scores["recorded"]["f1"]
    with pytest.raises(tsm.TSMError, match="test split"):
        tsm.calibrate(recognizer, table, tmp_path / "other.safetensors", split="test")


def test_classes_that_overlap(tmp_path):
    table = write_recordings(tmp_path, overlap=True)
    config = window_config(data__multi_label=True, train__mixup=0.1, train__epochs=16)
    run = tsm.train(table, tmp_path / "run", config=config, model=colour_model(2))
    metrics, recognizer = (
        json.loads((run / "metrics.json").read_text()),
        tsm.load(run, model=colour_model(2)),
    )
    assert metrics["test"]["mean_average_precision"] > 0.95 and "top1" not in metrics["test"]
    assert (metrics["events"]["events"], metrics["events"]["f1"]) == (10, 1)
    write_recording(tmp_path / "both.mp4", [("red", 0, 2), ("blue", 0, 2)], 2)
    frame = open_video(tmp_path / "both.mp4").read([0])[0]
    for ranking in recognizer.predict(tmp_path / "both.mp4"), recognizer.stream().push(frame):
        assert len(ranking) == 2 and min(p for _, p in ranking) > 0.5
    assert "blue; red" in {row["prediction"] for row in rows_of(run / "predictions.csv")}
    page = (run / "report.html").read_text("utf-8")
    assert "ROC of all labels" in page and "top-5" not in page


def test_a_single_recording_is_split_by_time_and_resumes_exactly(tmp_path):
    table = write_recordings(tmp_path, [None])
    settings = {"data__window": 2, "train__epochs": 3, "train__batch_size": 4}
    whole = train(table, tmp_path / "whole", **settings)
    with pytest.raises(SystemExit):
        stop = 8, lambda: signal.raise_signal(signal.SIGTERM)
        train(table, tmp_path / "broken", at_batch=stop, **settings)
    resumed = train(table, tmp_path / "broken", resume=True, **settings)
    assert (whole / "model.safetensors").read_bytes() == (
        resumed / "model.safetensors"
    ).read_bytes()
    assert json.loads((whole / "split.json").read_text())["cuts"].keys() == {"0.mp4"}
    assert json.loads((whole / "metrics.json").read_text())["events"]["events"] == 2


def test_rows_without_a_window_are_said_to_be_clips(table, tmp_path, capsys):
    tsm.train(table, tmp_path / "run", config=toy_config(train__epochs=1), model=ColourModel(2))
    assert "--data.window auto" in capsys.readouterr().err
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "ROC of red" in page and "Precision and recall of red" in page and "top-5" not in page
    (one := tmp_path / "one.csv").write_text(
        f"path,label,start,end\n{table.parent}/0.mp4,red,1,2\n"
    )
    with pytest.raises(tsm.TSMError, match=r"has one class.*--data\.window"):
        tsm.train(one, tmp_path / "one", config=toy_config())


def test_the_commands(table, tmp_path, monkeypatch, capsys):
    def printed(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(table.parent)
    small = "--model.backbone test_resnet --model.pretrained false --model.num_segments 2"
    small += " --data.size 16 --data.workers 0 --train.epochs 1 --data.window 4"
    small += " --data.region [0.5,0,1,1] --data.fit pad"
    results = json.loads(printed(f"crossval data/events.csv --folds 3 --json --out cv {small}"))
    assert [fold["events"]["recordings"] for fold in results["folds"]] == [1, 1, 1]
    f1 = [fold["events"]["f1"] for fold in results["folds"]]
    assert results["mean"]["events"]["f1"] == pytest.approx(np.mean(f1))
    assert results["std"]["events"]["f1"] == pytest.approx(np.std(f1, ddof=1))
    scored = {row["video"] for run in tmp_path.glob("cv/*/") for row in rows_of(run / "events.csv")}
    assert scored == {"0.mp4", "1.mp4", "2.mp4"}

    steps = load_model(tmp_path / "cv/fold-1")[1].preprocessing
    assert (steps.region, steps.fit) == ([0.5, 0, 1, 1], "pad")
    assert "live events" in printed("calibrate cv/fold-1 data/events.csv --out new.safetensors")
    live = json.loads(printed("evaluate new.safetensors data/events.csv --events --live --json"))
    assert live["events"].keys() >= {"precision", "recall", "f1", "false_alarms_per_hour"}


def test_timelines_of_many_videos(table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, info = load_model(write_model(tmp_path / "m.safetensors", "test_resnet"))
    rules = [Rule(start=0, end=0), Rule(start=1.1, end=1), Rule(start=1.1, end=1)]
    save_model(tmp_path / "m.safetensors", model, replace(info, thresholds={"recorded": rules}))
    videos = [str(table.with_name(name)) for name in ("0.mp4", "gone.mp4", "1.mp4")]
    outputs = "--out all.csv {name}.srt {name}.eaf --scores scores.csv --label_studio tasks.json"
    assert main(["timeline", "m.safetensors", *videos, *outputs.split()]) == 1
    assert "gone.mp4: no such file" in capsys.readouterr().err
    rows = [(row["video"], row["label"], row["end"]) for row in rows_of(tmp_path / "all.csv")]
    assert rows == [(video, "a", "48.0") for video in videos[::2]]
    assert len(json.loads((tmp_path / "tasks.json").read_text())) == 2
    assert sorted(p.name for p in tmp_path.glob("?.???")) == ["0.eaf", "0.srt", "1.eaf", "1.srt"]
    times, probabilities = tsm.load("m.safetensors").scores(videos[0])
    written = [row for row in rows_of(tmp_path / "scores.csv") if row["video"] == videos[0]]
    found = np.array([[float(row[name]) for name in ("time", *"abc")] for row in written])
    assert found == pytest.approx(np.c_[times, probabilities], abs=1e-3)
    assert main(["timeline", "m.safetensors", *videos, "--out", "one.srt"]) == 1
    assert "{name}.srt" in capsys.readouterr().err


def test_crossval_scores_each_clip_once_and_keeps_groups_apart(tmp_path):
    data = write_colours(tmp_path / "data", per_class=4)
    config = toy_config(model__backbone="test_resnet", train__epochs=1, data__group=r"s(\d)")
    results = tsm.crossval(data, tmp_path / "out", folds=2, config=config)
    folds = [[row["video"] for row in rows_of(p)] for p in tmp_path.glob("out/*/predictions.csv")]
    assert sorted(folds[0] + folds[1]) == sorted(
        f"{p.parent.name}/{p.name}" for p in data.glob("*/*")
    )
    assert not {name[-6:] for name in folds[0]} & {name[-6:] for name in folds[1]}
    assert results["mean"]["videos"] == 6
    with pytest.raises(tsm.TSMError, match="at most 4 fold"):
        tsm.crossval(data, tmp_path / "more", folds=5, config=config)


def test_damage_costs_a_recording_only_its_windows(tmp_path, caplog):
    table = write_recordings(tmp_path, ["train", "val"])
    for video in tmp_path.glob("*.mp4"):
        with av.open(video) as container:
            packets = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
        content = bytearray(video.read_bytes())
        for position, size in packets[100:160]:
            content[position : position + size] = bytes(size)
        video.write_bytes(content)
    run = tsm.train(table, tmp_path / "run", config=window_config(), model=colour_model())
    events = json.loads((run / "metrics.json").read_text())["events"]
    assert 4 <= events["hits"] < 8 and events["hours"] < 42 / 3600
    assert caplog.text.count("Skipping the windows that meet damage") == 2


def test_a_sheet_shows_windows_and_an_empty_recording_is_all_background(
    recognizer, table, tmp_path
):
    tsm.inspect(table, config=window_config(), sheet=tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").exists()
    write_recording(tmp_path / "quiet.mp4", [], 10)
    (quiet := tmp_path / "quiet.csv").write_text("path,label,start,end\nquiet.mp4,,,\n")
    scores = tsm.evaluate(recognizer, quiet, events=True)
    assert (scores["top1"], scores["events"]["false_alarms"]) == (1, 0)
    assert scores["events"]["false_alarms_per_hour_at_most"] == pytest.approx(3 * 360, rel=0.01)


def relisted(table, path, *more):
    """The table's rows and `more`, in another folder."""
    for video in table.parent.glob("*.mp4"):
        shutil.copy(video, path.parent)
    path.write_text(table.read_text() + "".join(f"{row}\n" for row in more))
    return path


def test_a_recording_that_fails_counts_once_and_only_in_its_split(recognizer, table, tmp_path):
    rows = "gone.mp4,red,1,2,test", "gone.mp4,red,3,4,test", "bad.mp4,red,1,2,test"
    labels = relisted(table, tmp_path / "labels.csv", *rows)
    (tmp_path / "bad.mp4").write_text("not a video")
    assert tsm.evaluate(recognizer, labels, skip_unreadable=True)["skipped_recordings"] == 2
    with pytest.raises(tsm.TSMError, match=r"--data\.root.*\n1 of 3 videos"):
        tsm.evaluate(recognizer, labels)
    assert len(tsm.data.VideoDataset(labels, "val", window=2))


def test_a_run_resumes_without_a_recording_that_has_become_unreadable(table, tmp_path):
    labels = relisted(table, tmp_path / "labels.csv", "0.mp4,red,47,48.05,train")
    settings = {"data__window": 2, "train__epochs": 1, "data__max_unreadable": 0.3}
    with pytest.raises(SystemExit):
        stop = 1, lambda: signal.raise_signal(signal.SIGTERM)
        train(labels, tmp_path / "run", at_batch=stop, **settings)
    (tmp_path / "0.mp4").write_bytes(b"")
    assert (train(labels, tmp_path / "run", resume=True, **settings) / "report.html").exists()


def test_recordings_that_cannot_be_learnt_from_are_refused_before_any_work(table, tmp_path):
    config = window_config(data__cache=tmp_path / "cache")
    labels = relisted(table, tmp_path / "labels.csv", "3.mp4,green,4,5,test")
    with pytest.raises(tsm.TSMError, match=r"'green'.*\(blue, red, no action\)"):
        tsm.train(labels, tmp_path / "run", config=config, model=colour_model())
    labels.write_text("path,label,start,end\n0.mp4,red,0,0.2\n0.mp4,red,0.3,0.5\n")
    with pytest.raises(tsm.TSMError, match="too short to be split by time"):
        tsm.train(labels, tmp_path / "run", config=config, model=colour_model())
    assert not (tmp_path / "cache").exists()


def test_the_datas_name_for_the_background_leaves_the_models_alone(recognizer, table, tmp_path):
    labels = relisted(table, tmp_path / "labels.csv", "3.mp4,idle,0,0.5,test")
    scores = tsm.evaluate(recognizer, labels, events=True, config={"data.background": "idle"})
    assert scores == tsm.evaluate(recognizer, table, events=True)


def test_a_misspelt_background_is_noticed(table, tmp_path, capsys):
    model = write_model(tmp_path / "m.safetensors", "test_resnet")
    assert main(["timeline", str(model), str(table.with_name("0.mp4")), "--data.background=A"]) == 1
    config = toy_config(train__epochs=1, data__background="bleu")
    tsm.train(table, tmp_path / "run", config=config, model=ColourModel(2))
    said = capsys.readouterr().err
    assert "classes, not 'A'" in said and "'bleu' is none of the classes (blue, red)" in said


@pytest.mark.parametrize(
    "said",
    [
        {"window": 4},
        {"clip_seconds": 4},
        {"window": 2, "region": [0.5, 0, 1, 1]},
        {"window": 2, "multi_label": True},
    ],
)
def test_a_module_scores_as_the_file_that_is_saved_from_it(said, recognizer, table, tmp_path):
    said = said | {"classes": recognizer.classes, "size": 16, "num_segments": 4}
    saved = tsm.save(module := recognizer._model, tmp_path / "m.safetensors", **said)
    loaded = tsm.load(saved, recognizer._engine().device, model=colour_model())
    options = {"events": True, "config": {"data.workers": 0}}
    assert tsm.evaluate(module, table, **options, **said) == tsm.evaluate(loaded, table, **options)


def test_an_ensemble_is_scored_on_the_first_models_windows(table, tmp_path):
    model, classes = tsm.TSM(3, "test_resnet", 2), ["blue", "red", "no action"]
    first, second = (
        tsm.save(model, tmp_path / f"{window}.safetensors", classes, 16, window=window)
        for window in (4, 5)
    )
    scores = tsm.evaluate(first, table, ensemble=[{"model": second}], config={"data.workers": 0})
    assert scores["videos"] == tsm.evaluate(first, table, config={"data.workers": 0})["videos"]


def test_calibration_takes_the_recordings_that_were_added_since_the_run(table, tmp_path, capsys):
    def recordings(model):
        out = tmp_path / f"{len([*tmp_path.iterdir()])}.safetensors"
        return tsm.calibrate(model, labels, out)["recorded"]["recordings"]

    labels = relisted(table, tmp_path / "labels.csv")
    labels.write_text("path,label,start,end\n0.mp4,red,1,5\n1.mp4,red,1,5\n")
    config = window_config(model__backbone="test_resnet", train__epochs=1, data__window=8)
    run = tsm.train(labels, tmp_path / "run", config=config)
    labels.write_text(labels.read_text() + "2.mp4,,,\n")
    assert recordings(run) == 2
    copy = shutil.copy(run / "model.safetensors", tmp_path)
    assert recordings(copy) == 3
    assert "must have been trained on none" in capsys.readouterr().err
    labels.write_text("path,label,start,end,split\n0.mp4,red,1,5,train\n1.mp4,red,1,5,test\n")
    with pytest.raises(tsm.TSMError, match=r"only train and test\. Add a val split"):
        recordings(copy)


def test_crossval_resumes_as_it_says_and_its_folds_know_their_videos(tmp_path, monkeypatch, capsys):
    data, out = write_colours(tmp_path / "data", per_class=4), tmp_path / "out"
    config = toy_config(model__backbone="test_resnet", train__epochs=1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(WaitMeter, "judge", lambda _: signal.raise_signal(signal.SIGTERM))
        tsm.crossval(data, out, folds=2, config=config)
    assert capsys.readouterr().err.endswith(f"--resume --out {out}\n")
    first, _ = tsm.crossval(data, out, folds=2, resume=True)["folds"]
    assert (
        tsm.evaluate(out / "fold-1", data, "test", config=config)["videos"] == first["videos"] == 6
    )


def test_crossval_refuses_a_recording_that_is_partly_for_the_test(table, tmp_path):
    labels = relisted(table, tmp_path / "labels.csv", "0.mp4,red,47,48,test")
    with pytest.raises(tsm.TSMError, match=r"a part of 0\.mp4 is for the test"):
        tsm.crossval(labels, tmp_path / "out", folds=2, config=window_config())


def test_an_interruption_keeps_the_finished_timelines(table, tmp_path, monkeypatch):
    def interrupted(edges, rows, *others):
        if (tmp_path / "0/events.srt").exists():
            next(rows)
            raise KeyboardInterrupt
        return find_segments(edges, rows, *others)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tsm.inference.recognizer.find_segments", interrupted)
    write_model(tmp_path / "m.safetensors", "test_resnet")
    videos = [str(table.with_name(f"{name}.mp4")) for name in "01"]
    for name in "01":
        (tmp_path / name).mkdir()
    options = "--clip_seconds 24 --out all.csv {name}/events.srt --scores scores.csv"
    assert main(["timeline", "m.safetensors", *videos, *options.split()]) == 130
    for name in "all.csv", "scores.csv":
        assert {row["video"] for row in rows_of(tmp_path / name)} == {videos[0]}
