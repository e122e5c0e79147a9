import pytest

from tests.data.catalog.reading import read, touch
from tsm import TSMError

PEOPLE = "path,label,Person ID\na,hop,1\na,hop,1.0\nb,sit,2\n"


@pytest.mark.parametrize(
    "settings", [{"group_by": "person_id"}, {"columns": {"group": "Person ID"}}]
)
def test_by_a_column(tmp_path, settings):
    assert read(tmp_path, {"x.csv": PEOPLE}, **settings).groups == {"a": "1", "b": "2"}


def test_by_a_column_of_kinetics(tmp_path):
    text = "label,youtube_id,time_start,time_end\nhop,x,0,10\nhop,x,10,20"
    assert [*read(tmp_path, {"x.csv": text}, group_by="youtube_id").groups.values()] == ["x", "x"]


def test_by_folder_leaves_out_classes_and_splits(tmp_path):
    touch(tmp_path, "train/hop/site/p1/a.mp4", "train/sit/site/p1/b.mp4", "Test/sit/p2/c.mp4")
    assert [*read(tmp_path, {}, group_by="folder").groups.values()] == ["site/p1", "site/p1", "p2"]


def test_a_folder_that_shares_its_name_with_one_of_its_labels(tmp_path):
    catalog = read(tmp_path, {"x.csv": "path,label\np/1/a,1\np/1/b,2"}, group_by="folder")
    assert set(catalog.groups.values()) == {"p/1"}


@pytest.mark.parametrize(
    ("text", "group_by", "message"),
    [
        (PEOPLE + "b,hop,3", "Person ID", "line 5: b is in the groups '2' and '3'"),
        (PEOPLE + "c,hop,", "Person ID", "line 5: the group of c is missing"),
        (PEOPLE, "who", "no column 'who'; the header has 'path', 'label', 'Person ID'"),
        ("path,label\ntrain/Hop/a,hop", "folder", "finds no group for train/Hop/a"),
        ("a.mp4 0", "who", "a.mp4 is not listed in a table with a column 'who'"),
        ("id,subject,actions\nA,s,", "who", "can be folder, id, subject"),
    ],
)
def test_mistakes(tmp_path, text, group_by, message):
    with pytest.raises(TSMError, match=message):
        read(tmp_path, {"x.csv": text}, group_by=group_by)
