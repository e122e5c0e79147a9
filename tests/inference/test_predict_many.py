import csv
import json
from pathlib import Path

import pytest

import tsm
from tests.inference.model_files import write_model
from tests.toys import ColourModel, colour_frames, write_colours
from tsm.cli import main
from tsm.inference.recognizer import Recognizer

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = write_colours(tmp_path_factory.mktemp("videos"), per_class=6)
    (folder / "green/s2.mp4").write_text("not a video")
    return folder


@pytest.fixture
def recognizer(device):
    return tsm.load(FIXTURES / "run_v1", device, model=ColourModel(), precision="fp32")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_folder_gives_what_predict_gives_in_order(recognizer, videos, workers):
    results = list(recognizer.predict_many(videos, top_k=2, workers=workers))
    assert [video for video, _ in results] == sorted(map(str, videos.glob("*/*")))
    bad, error = results.pop(8)
    assert isinstance(error, tsm.TSMError) and bad in str(error)
    for video, ranking in results:
        assert dict(ranking) == pytest.approx(dict(recognizer.predict(video, 2)), abs=1e-5)


def test_every_kind_of_video_may_be_mixed(recognizer, videos):
    given = [
        colour_frames("red"),
        7,
        (videos / "blue/s0.mp4", 0.5, 1),
        "absent.mp4",
        (videos, 2, 1),
    ]
    listed, results = zip(*recognizer.predict_many(iter(given)), strict=True)
    assert all(a is b for a, b in zip(listed, given, strict=True))
    assert (results[0][0][0], results[2][0][0]) == ("red", "blue")
    for at, message in (1, "not int"), (3, "absent.mp4"), (4, "rising seconds"):
        assert message in str(results[at])
    assert list(recognizer.predict_many([])) == []


def test_a_table_becomes_a_row_for_each_of_its_own(videos, tmp_path, capsys):
    model = write_model(tmp_path / "model.safetensors", classes=["=a", "b"])
    table, out = videos / "rows.csv", tmp_path / "results.csv"
    table.write_text(
        "path,label,start,end\nred/s0.mp4,x,0.5,1.5\ngreen/s2.mp4,,,\nblue/s0.mp4,y,,\n"
    )
    assert main(["predict", str(model), str(table), "--json", "--out", str(out)]) == 1
    printed = capsys.readouterr()
    with out.open(newline="") as file, (FIXTURES / "results_v1.csv").open(newline="") as stored:
        part, bad, whole = rows = list(csv.DictReader(file))
        assert list(part) == next(csv.reader(stored))
    assert [Path(row["video"]).parent.name for row in rows] == ["red", "green", "blue"]
    assert (part["start"], part["end"], whole["end"]) == ("0.5", "1.5", "")
    assert {whole["prediction"], whole["prediction_2"]} == {"'=a", "b"}
    assert not bad["prediction"] and bad["error"] in printed.err and not whole["error"]
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert (len(lines), lines[0]["end"]) == (2, 1.5)
    assert float(part["probability"]) == round(lines[0]["predictions"][0]["probability"], 6)


def test_a_folder_without_videos_is_named_and_the_rest_go_on(recognizer, videos, tmp_path):
    (folder, error), (_, ranking) = recognizer.predict_many([tmp_path, videos / "red/s0.mp4"])
    assert folder == tmp_path and "holds no videos" in str(error) and ranking[0][0] == "red"


def test_a_lone_span_and_a_table_whose_videos_lie_elsewhere(recognizer, videos, tmp_path):
    span = str(videos / "red/s0.mp4"), 0, 1
    (table := tmp_path / "rows.csv").write_text("path,start,end\nred/s0.mp4,0,1\n")
    expected = [(span, recognizer.predict(span))]
    assert list(recognizer.predict_many(span)) == expected
    assert list(recognizer.predict_many(table, root=videos)) == expected


def test_an_interruption_keeps_the_rows_so_far(videos, tmp_path, monkeypatch):
    def interrupted(*arguments, **options):
        yield "first.mp4", [("a", 0.5)]
        raise KeyboardInterrupt

    monkeypatch.setattr(Recognizer, "predict_many", interrupted)
    model, out = write_model(tmp_path / "model.safetensors"), tmp_path / "results.csv"
    assert main(["predict", str(model), str(videos), "--out", str(out)]) == 130
    assert out.read_text().splitlines()[1:] == ["first.mp4,,,a,0.5,"]
