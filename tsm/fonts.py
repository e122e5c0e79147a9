"""Finds installed fonts for the characters that matplotlib's own font lacks."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

log = logging.getLogger(__name__)


def fonts_for(text: str) -> dict[str, str]:
    """The font file for each character of `text`. Says which will be drawn as boxes."""
    default = str(font_manager.findfont("DejaVu Sans"))
    fonts = dict.fromkeys(text, default)
    missing = {*filter(str.isprintable, text)} - _drawn_by(default, {*text})
    # Not matplotlib's cached list, which would lack a font that was installed after this notice.
    files = font_manager.findSystemFonts() if missing else []
    offers = {file: _drawn_by(file, missing) for file in files}
    # As few fonts as may be, and the regular weight of each.
    for file in sorted(offers, key=lambda f: (-len(offers[f]), "Regular" not in f, len(f), f)):
        fonts |= dict.fromkeys(offers[file] & missing, file)
        missing -= offers[file]
    if missing:
        log.warning(
            "No installed font has %s, so boxes are drawn instead. Install one that does, "
            "such as Noto Sans CJK (fonts-noto-cjk) for Chinese, Japanese and Korean.",
            " ".join(sorted(missing)[:10]),
        )
    return fonts


@contextmanager
def font_families(text: str) -> Iterator[list[str]]:
    """The `family` with which matplotlib draws `text`, for a figure that is saved in the block."""
    families = ["DejaVu Sans"]
    for file in dict.fromkeys(fonts_for(text).values()):
        if (family := FT2Font(file).family_name) not in families:
            font_manager.fontManager.addfont(file)
            families.append(family)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # there has been one notice for all
        yield families


def _drawn_by(file: str, characters: set[str]) -> set[str]:
    with suppress(OSError, RuntimeError):  # a damaged font
        # macOS's last resort has a box for everything, and emoji fonts hold bitmaps of one size.
        if (font := FT2Font(file)).scalable and "LastResort" not in Path(file).name:
            return {character for character in characters if font.get_char_index(ord(character))}
    return set()
