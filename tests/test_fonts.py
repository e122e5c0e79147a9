import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from tests.inference.model_files import noise, write_model, write_timed_video
from tsm.cli import main
from tsm.data import open_video
from tsm.fonts import fonts_for

CHINESE, KOREAN = "\u52d5", "\uac00"


def write_font(path, character):
    """A font of one character, which is a filled square."""
    square = TTGlyphPen(None)
    square.moveTo((0, 0))
    for corner in (0, 900), (900, 900), (900, 0):
        square.lineTo(corner)
    square.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "square": square.glyph()}
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(character): "square"})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=900, descent=-100)
    font.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.safetensors"
    return write_model(path, classes=[CHINESE + digit for digit in "123"])


@pytest.fixture
def installed(monkeypatch):
    files, manager = [], font_manager.fontManager
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: files)
    monkeypatch.setattr(manager, "ttflist", list(manager.ttflist))
    return files


def test_each_character_gets_a_font_that_has_it(installed, tmp_path, caplog):
    (tmp_path / "damaged.ttf").write_text("no font")
    one, two = write_font(tmp_path / "one.ttf", CHINESE), write_font(tmp_path / "two.ttf", KOREAN)
    installed += [str(tmp_path / "damaged.ttf"), one, two]
    latin, *others = fonts_for(f"a{CHINESE}{KOREAN}").values()
    assert latin.endswith("DejaVuSans.ttf") and others == [one, two] and not caplog.text


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize(
    ("command", "suffix"),
    [("timeline", ".mp4"), ("timeline", ".png"), ("inspect", ".png")],
)
def test_a_label_is_drawn_in_an_installed_font_or_else_with_a_notice(
    command, suffix, installed, model, tmp_path, caplog
):
    def draw(name):
        (out := tmp_path / name / f"1{suffix}").parent.mkdir()
        given = [model, video, "--out"] if command == "timeline" else [data, "--sheet"]
        assert main([command, *map(str, given), str(out)]) == 0
        return open_video(out if suffix == ".mp4" else out.parent).read([0]).numpy().astype(int)

    data = tmp_path / "data"
    (data / CHINESE).mkdir(parents=True)
    video = write_timed_video(data / CHINESE / "v.mkv", noise(4), range(4))
    boxes = draw("before")
    assert caplog.text.count(f"No installed font has {CHINESE}") == 1
    caplog.clear()
    installed.append(write_font(tmp_path / f"{command}.ttf", CHINESE))
    assert np.abs(draw("after") - boxes).max() > 100 and not caplog.text
