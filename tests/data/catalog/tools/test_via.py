import json

import pytest

from tests.data.catalog.reading import read, rows_of
from tsm import TSMError
from tsm.data.catalog.listing import Example

GAIT = {"aname": "gait", "type": 4, "options": {"0": "hop", "1": "sit"}}
BOTH = {"aname": "also", "type": 2, "options": {"0": "eat", "1": "look"}}
TITLE = "# Exported using VGG Image Annotator\n"
SEGMENTS = (
    f"{TITLE}# CSV_HEADER = metadata_id,file_list,temporal_segment_start,temporal_segment_end,"
    'metadata\n"1_a","[""a, 1.mp4""]",1,2.5,"{""gait"":""sit""}"\n'
)
GENERAL = (
    f'{TITLE}# SHAPE_ID = {{"POINT":1,"RECTANGLE":2}}\n# ATTRIBUTE = {json.dumps({"1": GAIT})}\n'
    "# CSV_HEADER = metadata_id,file_list,flags,temporal_coordinates,spatial_coordinates,metadata\n"
    '"1_a","[""a, 1.mp4""]",0,"[1,2.5]","[]","{""1"":""1""}"\n'
)


def project(*entries):
    files = {"1": {"fname": "a.mp4", "type": 4, "src": ""}, "2": {"fname": "b.mp4", "type": 4}}
    return {
        "attribute": {"1": GAIT, "2": BOTH},
        "file": files | {"3": {"fname": "c.jpg", "type": 2}},
        "view": {key: {"fid_list": [int(key)]} for key in "123"},
        "metadata": {str(n): {"vid": "1", "z": z, "av": av} for n, (z, av) in enumerate(entries)},
    }


def test_a_project_with_option_ids(tmp_path, caplog):
    entries = ([1, 2], {"1": "0"}), ([3], {"1": "1"}), ([4, 5], {}), ([], {"2": "0"})
    catalog = read(tmp_path, {"x.json": project(*entries)})
    assert rows_of(catalog) == [("a.mp4", "hop", 1, 2), Example("b.mp4", "no action")]
    assert "1 video(s), such as b.mp4, have no interval" in caplog.text
    reasons = "pictures and sound files", "point events", "intervals without a label"
    assert catalog.tally.left_out == dict.fromkeys(reasons, 1)


def test_two_attributes_need_a_choice(tmp_path):
    files = {"x.json": project(([1, 2], {"1": "0", "2": "0,1"}))}
    with pytest.raises(
        TSMError, match=r"(?s)--data\.labels_from.*gait: 'hop'.*also: 'eat', 'look'"
    ):
        read(tmp_path, files)
    assert read(tmp_path, files, labels_from="also").classes == ["eat", "look"]


@pytest.mark.parametrize(
    "text",
    [
        SEGMENTS,
        SEGMENTS.replace("CSV_HEADER", "Csv Header"),
        GENERAL,
        "\ufeff" + GENERAL.replace("\n", "\r\n"),
    ],
)
def test_both_kinds_of_csv(tmp_path, text):
    assert rows_of(read(tmp_path, {"x.csv": text})) == [("a, 1.mp4", "sit", 1, 2.5)]
    with pytest.raises(TSMError, match=r"x\.csv, line \d: "):
        read(tmp_path, {"x.csv": text[:-9]})
