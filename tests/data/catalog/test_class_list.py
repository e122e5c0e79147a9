import pytest

from tsm import TSMError
from tsm.data.catalog.class_list import read_class_list

NAMES = ["wave, then bow", "3 point shot", "café"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "wave, then bow\n3 point shot\ncafé"),
        ("a.txt", "\ufeffwave, then bow \r\n\r\n 3 point shot\r\ncafé\r\n\r\n"),
        ("a.csv", '"wave, then bow",\n3\xa0point shot,\ncafé,\n,\n'),
        ("a.txt", "1 wave, then bow\n2 3 point shot\n3 café\n"),
        ("a.csv", '2,café\n0,"wave, then bow"\n1,3 point shot\n'),
        ("a.csv", '"2","café"\n"0","wave, then bow"\n"1","3 point shot"\n'),
        ("a.csv", "2.0;café\n0.0;wave, then bow\n1.0;3 point shot\n"),
        ("a.csv", "2E+00;café\n0E+00;wave, then bow\n1.00E+00;3 point shot\n"),
        ("a.json", '{"café": 2.0, "wave, then bow": 0.0, "3 point shot": 1.0}'),
        ("a.txt", "\uff11 wave, then bow\n2 3 point shot\n3 café\n"),
        ("a.json", '["wave, then bow", "3 point shot", "cafe\u0301"]'),
        ("a.JSON", '{"café": "2", "wave, then bow": 0, "3 point shot": "1"}'),
    ],
)
def test_each_spelling_gives_the_same_names(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_list(tmp_path / name) == NAMES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a\nb\na", "line 3: 'a' is listed twice"),
        ("a.txt", b"1 a\n3 b", "'b' has the number 3, where 2 is next"),
        ("a.csv", b"id,name\n1,b\n0,a", "line 1: unlike most lines, 'id,name' has no number"),
        ("a.txt", "a\nb".encode("utf-16"), "as UTF-8"),
        ("a.txt", b"\n,\n", "names no classes"),
        ("a.json", b'{"a": 0, "a": 1}', "twice"),
        ("a.json", b'{"a": "b"}', "map each name to its number"),
        ("a.json", b"a", "line 1"),
        ("a.txt", b"a\nb\x07", "line 2: .*control character"),
        ("a.json", rb'["caf\udce9"]', "control character"),
        pytest.param("a.json", b"[" * 100_000, "not JSON", id="nested"),
    ],
)
def test_an_ambiguous_list_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TSMError, match=message):
        read_class_list(tmp_path / name)


def test_quotes_keep_a_number_in_its_name(tmp_path):
    (tmp_path / "a.txt").write_text('"1 finger"\n"2 fingers"')
    assert read_class_list(tmp_path / "a.txt") == ["1 finger", "2 fingers"]
