import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tsm
from tests.evaluation.scored import predictions_of
from tests.toys import COLOURS, write_colours
from tsm.checkpoints.model_file import ModelInfo, save_model
from tsm.cli import main
from tsm.data.catalog.listing import Example
from tsm.data.catalog.split_file import write_split
from tsm.data.preprocessing import Preprocessing
from tsm.evaluation import evaluate as evaluation
from tsm.evaluation.predictions import Predictions, combine
from tsm.evaluation.report import write_report
from tsm.evaluation.tables import write_tables
from tsm.models.tasks import ONE_CLASS

STEPS = Preprocessing(num_segments=2, size=16, crop_scale=0.8, mean=[0.5] * 3, std=[0.2] * 3)
CLASSES = ["=1+1", "<script>, é", "unseen"]
EXAMPLES = [Example("a.mp4", CLASSES[0]), Example("-b.mp4", CLASSES[0], 1.5, 3.0)]
EXAMPLES += [Example("gone.mp4", CLASSES[1]), Example("c.mp4", CLASSES[1])]
LOGITS = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.5, 0.2]]).log()
PREDICTIONS = Predictions(CLASSES, EXAMPLES, [0, 1, 3], LOGITS, LOGITS.roll(1, 1))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"), per_class=2)


def write_model(path, seed=0, **changes):
    torch.manual_seed(seed)
    model, steps = tsm.TSM(3, "resnet10t", 2), replace(STEPS, **changes)
    info = ModelInfo(
        architecture=model.architecture, classes=list(COLOURS), preprocessing=steps, clip_seconds=2
    )
    save_model(path, model, info)
    return path


def predict(model, data, **protocol):
    return predictions_of(model, data, {"eval": protocol, "data.workers": 0, "device": "cpu"})


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("changes", [{}, {"sampling": "dense", "antialias": False}])
def test_evaluation_and_prediction_agree(data, tmp_path, changes):
    model = write_model(tmp_path / "model", **changes)
    scored, recognizer = predict(model, data), tsm.load(model, "cpu")
    for example, logits in zip(scored.examples, scored.logits, strict=True):
        expected = dict(zip(COLOURS, logits.softmax(0).tolist(), strict=True))
        assert dict(recognizer.predict(data / example.name)) == pytest.approx(expected, abs=1e-5)


def test_views_of_different_videos_never_mix(data, tmp_path, monkeypatch):
    model, results = write_model(tmp_path / "model"), []
    for batch_size in 4, 50:
        monkeypatch.setattr(evaluation, "BATCH_SIZE", batch_size)
        results.append(predict(model, data, crops=10, clips=2, average="probabilities").logits)
    torch.testing.assert_close(*results)
    assert results[0].exp().sum(1).tolist() == pytest.approx([20] * 6, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "protocol", "side"),
    [({}, {}, 16), ({"three_crop_size": 20}, {}, 20), ({"three_crop_size": 20}, {"size": 24}, 24)],
)
def test_three_crops_have_the_models_size(data, tmp_path, monkeypatch, changes, protocol, side):
    sides, frames_of = set(), tsm.TSM.frames_of

    def recorded(model, clips):
        sides.add(clips.shape[-1])
        return frames_of(model, clips)

    monkeypatch.setattr(tsm.TSM, "frames_of", recorded)
    predict(write_model(tmp_path / "model", **changes), data, crops=3, **protocol)
    assert sides == {side}


def test_a_deleted_validation_video_is_named_and_can_be_skipped(data, tmp_path, capsys):
    held = [Example("red/s1.mp4", "red"), Example("red/gone.mp4", "red")]
    write_split(tmp_path, {"train": [Example("red/s0.mp4", "red")], "val": held})
    command = ["evaluate", str(write_model(tmp_path / "model")), str(data), "--split", "val"]
    assert (main(command), main([*command, "--skip_unreadable"])) == (1, 0)
    printed = capsys.readouterr()
    assert printed.err.count("gone.mp4") == 2 and "on 1 videos" in printed.out


def test_one_sure_view_sways_logits_more_than_probabilities():
    views = torch.tensor([[30.0, 0], [0, 3], [0, 3]])
    assert ONE_CLASS.average(views, "logits").argmax() == 0
    expected = views.softmax(1).mean(0)
    torch.testing.assert_close(ONE_CLASS.average(views, "probabilities").softmax(0), expected)


def test_an_ensemble_matches_videos_and_classes_by_name():
    examples = [example._replace(name=example.name[:-4]) for example in reversed(EXAMPLES)]
    other = Predictions(
        CLASSES[::-1], examples, [0, 3], torch.tensor([[0.8, 0.1, 0.1], [0.2, 0.5, 0.3]]).log()
    )
    both = combine([replace(PREDICTIONS, backward_logits=None), other], [1, 3])
    assert both.rows == [0, 3]
    expected = torch.tensor([[0.4, 0.425, 0.175], [0.15, 0.2, 0.65]])
    torch.testing.assert_close(both.logits.softmax(1), expected)
    with pytest.raises(tsm.TSMError, match="same videos"):
        combine([PREDICTIONS, replace(other, examples=examples[1:])], [1, 1])


def test_an_ensemble_keeps_apart_videos_that_differ_only_in_the_suffix():
    examples = [Example(name, CLASSES[0]) for name in ("a.mp4", "a.mov", "a")]
    member = Predictions(CLASSES, examples, [0, 1, 2], LOGITS)
    torch.testing.assert_close(combine([member, member], [1, 1]).logits.softmax(1), LOGITS.exp())


def test_scoring_another_fold_than_the_runs_is_pointed_out(data, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("data: {fold: 2}")
    predict(write_model(tmp_path / "model.safetensors"), data)
    assert "--data.fold 2 leaves them out" in capsys.readouterr().err


def test_the_command_scores_an_ensemble_and_writes_its_results(data, tmp_path, capsys):
    first, second = write_model(tmp_path / "a"), write_model(tmp_path / "b", seed=1)
    flags = ["--ensemble", json.dumps([{"model": str(second), "weight": 3}]), "--eval.crops", "3"]
    flags += ["--out", str(tmp_path / "out"), "--json", "--device", "cpu", "--data.workers", "0"]
    assert main(["evaluate", str(first), str(data), *flags]) == 0
    assert "reversed_top1" in json.loads(capsys.readouterr().out)
    a, b = (predict(model, data, crops=3).logits.softmax(1) for model in (first, second))
    written = [float(row["probability"]) for row in table(tmp_path / "out/predictions.csv")]
    assert written == pytest.approx(((a + 3 * b) / 4).amax(1).tolist(), abs=1e-5)
    assert "data:image/jpeg" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_list_without_labels_gets_predictions(data, tmp_path, capsys):
    (tmp_path / "test.txt").write_text("red/s0.mp4 -1\nblue/s1.mp4 -1\n")
    command = ["evaluate", str(write_model(tmp_path / "model")), str(tmp_path / "test.txt")]
    command += ["--data.root", str(data), "--device", "cpu"]
    assert main(command) == 1 and "--out" in capsys.readouterr().err
    assert main([*command, "--out", str(tmp_path / "out")]) == 0
    rows = table(tmp_path / "out/predictions.csv")
    assert [(row["video"], row["label"]) for row in rows] == [
        ("red/s0.mp4", ""),
        ("blue/s1.mp4", ""),
    ]
    assert {row["prediction"] for row in rows} <= set(COLOURS)


@pytest.mark.parametrize("name", ["predictions.csv", "classes.csv"])
def test_tables_keep_every_column_of_version_1(tmp_path, name):
    write_tables(tmp_path, PREDICTIONS)
    stored = table(Path(__file__).parents[1] / "fixtures/tables_v1" / name)
    for fresh, row in zip(table(tmp_path / name), stored, strict=True):
        assert fresh.items() >= row.items()


def test_the_report_shows_names_as_text(tmp_path):
    asked = []

    def frames(row):
        asked.append(row)
        return torch.zeros(2, 8, 8, 3, dtype=torch.uint8)

    write_report(tmp_path, "<script>", (), PREDICTIONS, frames)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;, é" in page
    assert "<b>66.7%</b>top-1" in page and "<b>0.0%</b>top-1, frames reversed" in page
    assert asked == [1]


def test_a_file_a_recognizer_and_a_module_score_alike(data, tmp_path, capsys):
    model = write_model(tmp_path / "model")
    assert main(["evaluate", str(model), str(data), "--json"]) == 0
    printed, recognizer = json.loads(capsys.readouterr().out), tsm.load(model)
    assert tsm.evaluate(model, data) == tsm.evaluate(recognizer, data) == printed
    module = recognizer.model.train()
    for name, source in ("file", model), ("module", module):
        own = {"size": 16, "crop_scale": 0.8} if source is module else {}
        tsm.evaluate(source, data, out=tmp_path / name, **own)
    assert table(tmp_path / "file/predictions.csv") == table(tmp_path / "module/predictions.csv")
    assert all(part.training for part in module.modules())
    with pytest.raises(tsm.TSMError, match="size is only for a module"):
        tsm.evaluate(model, data, size=16)


def test_windows_are_scored_by_how_well_their_events_are_ranked():
    labels = ["fall", "no action", "fall", "no action"]
    logits = torch.tensor([[0.4, 0.6], [0.3, 0.7], [0.2, 0.8], [0.1, 0.9]]).log()
    examples = [Example("a.mp4", label) for label in labels]
    scores = Predictions(labels[:2], examples, [0, 1, 2, 3], logits, are_windows=True).scores()
    assert (scores["top1"], scores["mean_average_precision"]) == (
        0.5,
        pytest.approx((1 + 2 / 3) / 2),
    )
