"""Cuts Latin Modern Math down to what a report can typeset.

python tools/cut_math_font.py latinmodern-math.otf
"""

import string
import sys
import unicodedata
from pathlib import Path

from fontTools import subset
from fontTools.ttLib import TTFont

TARGET = Path(__file__).parents[1] / "src/gradproof/document/math.woff"
FAMILY = "Gradproof Math"
SIGNS = " \xa0_.,;'!+-−=<>≤≥≠∈∧∨×⋅/|()[]{}⌊⌋√∑∏∂…′ˆ˜¯‾\u0302\u0303\u0304\u0305∞ℓℎℒ𝒥𝒞ℰℝ𝔼𝕀"
ITALIC_LATIN, ITALIC_GREEK, UPRIGHT_GREEK = range(0x1D434, 0x1D468), range(0x1D6FC, 0x1D71C), range(0x391, 0x3AA)
COPYRIGHT, FAMILY_NAME, STYLE, FULL_NAME, POSTSCRIPT_NAME = 0, 1, 2, 4, 6


def main(source: str) -> None:
    font = TTFont(source, recalcTimestamp=False)
    letters = [chr(n) for n in (*ITALIC_LATIN, *ITALIC_GREEK, *UPRIGHT_GREEK) if unicodedata.name(chr(n), "")]
    # The shapes drawn for subscripts would double the size.
    options = subset.Options(layout_features=[], hinting=False, desubroutinize=True, name_IDs=[COPYRIGHT, STYLE])
    cutter = subset.Subsetter(options)
    cutter.populate(text="".join([string.ascii_letters, string.digits, SIGNS, *letters]))
    cutter.subset(font)
    # The licence asks that a changed font take another name.
    compact = FAMILY.replace(" ", "")
    for field, name in (FAMILY_NAME, FAMILY), (FULL_NAME, FAMILY), (POSTSCRIPT_NAME, compact):
        font["name"].setName(name, field, 3, 1, 0x409)
    outlines = font["CFF "].cff
    outlines.fontNames, outlines[0].FullName, outlines[0].FamilyName = [compact], FAMILY, FAMILY
    font.flavor = "woff"
    font.save(TARGET)


if __name__ == "__main__":
    main(*sys.argv[1:])
