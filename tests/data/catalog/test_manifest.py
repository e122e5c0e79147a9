"""What prepared data keeps of intervals, groups and several labels."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import tsm
from tests.data.catalog.reading import blank_video, read
from tsm.data.catalog.listing import Example

FIXTURE = Path(__file__).parents[2] / "fixtures/prepared_v2"
EVENTS = "path,label,start,end,who\np/a.mp4,hop,0.5,1,x\nq/b.mp4,,,,y"
CLIPS = "path,label,who\np/a.mp4,hop,x\nq/b.mp4,sit,y"
SEVERAL = CLIPS.replace("hop", "hop;sit")


def prepared(folder, text, **settings):
    """The catalog of the source, and the prepared folder."""
    for name in "p/a.mp4", "q/b.mp4":
        blank_video(folder / "source" / name, 2)
    catalog = read(folder / "source", {"x.csv": text}, **settings)
    tsm.prepare(folder / "source/x.csv", folder / "out", config={"data": settings | {"workers": 0}})
    return replace(catalog, root=folder / "out", prepared=True), folder / "out"


@pytest.mark.parametrize(
    ("text", "settings", "version"),
    [
        (CLIPS, {}, 1),
        (CLIPS, {"multi_label": True}, 1),
        (CLIPS, {"group_by": "who"}, 2),
        (SEVERAL, {"multi_label": True}, 2),
        (EVENTS, {"window": "auto"}, 2),
    ],
)
def test_the_version_rises_only_if_it_must(tmp_path, text, settings, version):
    catalog, out = prepared(tmp_path, text, **settings)
    assert json.loads((out / "prepared.json").read_text())["version"] == version
    assert read(out, {}, multi_label="multi_label" in settings) == catalog


def test_settings_apply_to_prepared_data_as_to_its_source(tmp_path):
    _, out = prepared(tmp_path, SEVERAL)
    catalog = read(out, {}, multi_label=True, group_by="folder")
    assert catalog.classes == ["hop", "sit"] and len(catalog.splits["all"]) == 3
    assert catalog.groups == {"p/a.mp4": "p", "q/b.mp4": "q"} and catalog.background == "no action"
    with pytest.raises(tsm.TSMError, match="not prepared with the column 'who'"):
        read(out, {}, group_by="who")


def test_several_labels_are_not_taken_for_one_in_silence(tmp_path, caplog):
    _, out = prepared(tmp_path, SEVERAL, multi_label=True)
    read(out, {})
    assert "--data.multi_label" in caplog.text


def test_version_2():
    """Never regenerate its fixture."""
    catalog = read(FIXTURE, {}, background="calm", group_by="who")
    assert catalog.splits == {
        "all": [Example("p/a.mp4", "hop", 0.5, 1), Example("q/b.mp4", "calm")]
    }
    assert catalog.has_intervals and catalog.classes == ["hop"] and not catalog.missing()
    assert catalog.groups == {"p/a.mp4": "x", "q/b.mp4": "y"}
