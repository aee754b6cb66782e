"""LaTeX for pdflatex. The body defines no macro, reads no file and needs only amsmath and amssymb."""

import math
import re
from itertools import pairwise

from ..generated import MARK
from .characters import spelled
from .layout import tex_rows
from .model import (
    Badge,
    Block,
    Bullets,
    Code,
    Document,
    Equation,
    Figure,
    Heading,
    Inline,
    Link,
    Listing,
    Math,
    Paragraph,
    Table,
    Text,
    printable,
)
from .pictures import Axis, Panel, Plot, Point

PAGE_EM = 44
"""The text is 47 em wide; the rest allows for the error of the estimates."""
LONGEST_LINE = 1000
"""In characters of text. TeX reads a line of source whole, into a buffer of fixed size."""
LEFT, BOTTOM, FRAME_WIDTH, FRAME_HEIGHT = 24, 14, 110, 75
"""Of a panel, in points."""
DOT_SPACING, MAX_DOTS = 0.4, 4000
"""TeX draws a curve as dots, and holds all those of a page in its memory."""

_PREAMBLE = rf"""% {MARK}. Do not edit.
\documentclass{{article}}
\usepackage[a4paper, margin=22mm]{{geometry}}
\usepackage{{amsmath, amssymb}}
\allowdisplaybreaks
\raggedbottom
\sloppy
\setlength{{\parindent}}{{0pt}}
\setlength{{\parskip}}{{1ex}}
\begin{{document}}
"""


def latex(document: Document) -> str:
    body = rf"\section*{{{_inline(document.title)}}}"
    for block in document.blocks:
        # After a blank line, a display would open an empty paragraph.
        body += ("\n" if isinstance(block, Equation) else "\n\n") + _block(block)
    return f"{_PREAMBLE}\n{body}\n\n\\end{{document}}\n"


def _environment(name: str, lines: list[str], argument: str = "") -> str:
    return "\n".join([rf"\begin{{{name}}}{argument}", *lines, rf"\end{{{name}}}"])


def _block(block: Block) -> str:
    match block:
        case Heading(level, text):
            return rf"\{'sub' * (level - 1)}section*{{{_text(text)}}}"
        case Paragraph(text):
            return _text(text)
        case Bullets(items):
            return _environment("itemize", [rf"\item[$\bullet$] {_text(item)}" for item in items]) if items else ""
        case Table(header, rows):
            lines = [" & ".join(map(_inline, row)) + r" \\" for row in (header, *rows)]
            return _environment("tabular", [lines[0], r"\hline", *lines[1:]], f"{{{'l' * len(header)}}}")
        case Listing(text):
            return _environment("flushleft", [rf"\mbox{{}}{_inline(Code(line))}\par" for line in text.splitlines()])
        case Figure(_, picture, caption):
            panels = [_panel(picture.x, each) for each in picture.panels] if isinstance(picture, Plot) else []
            return _environment("center", [*panels, "", rf"\small {_text(caption)}"])
    rows = tex_rows(block, PAGE_EM)
    return _environment("align*", [_ascii(" \\\\\n".join(rows))])


def _ascii(source: str) -> str:
    """Mathematics has other characters only within \\text."""
    return re.sub(r"[^\x00-\x7f]", lambda found: spelled(found[0]), source)


def _text(text: Text) -> str:
    return "".join(map(_inline, text))


def _inline(inline: Inline) -> str:
    match inline:
        case Math(tex, _):
            return f"${_ascii(tex.source)}$"
        case Code(text):
            return rf"\texttt{{{_inline(text)}}}"
        case Link(text, _):
            return _inline(text)
        case Badge(text, _):
            return rf"\textbf{{{_inline(text)}}}"
    text = printable(inline)
    lines = ("".join(map(spelled, text[n : n + LONGEST_LINE])) for n in range(0, len(text), LONGEST_LINE))
    return re.sub(r"([-'])(?=\1)", r"\1{}", "%\n{}".join(lines))


def _panel(axis: Axis, panel: Panel) -> str:
    def scaled(x: float, y: float) -> Point:
        return axis.fraction(x) * FRAME_WIDTH, panel.y.fraction(y) * FRAME_HEIGHT

    def at(x: float, y: float) -> str:
        return "({:.1f},{:.1f})".format(*scaled(x, y))

    lines = [
        rf"\put(0,0){{\framebox({FRAME_WIDTH},{FRAME_HEIGHT}){{}}}}",
        rf"\put(0,{FRAME_HEIGHT + 4}){{\makebox[{FRAME_WIDTH}pt]{{\small {_inline(panel.title)}}}}}",
    ]
    for x in axis.ticks:
        lines.append(rf"\put{at(x, panel.y.low)}{{\line(0,1){{3}}\makebox(0,-14){{\scriptsize ${x:g}$}}}}")
    for y in panel.y.ticks:
        lines.append(rf"\put{at(axis.low, y)}{{\makebox(0,0)[r]{{\scriptsize ${y:g}$\ }}\line(1,0){{3}}}}")
    lines.append(r"\linethickness{1pt}")
    # Without further packages, a curve is the only way to draw a segment of any slope.
    segments = [segment for curve in panel.curves for segment in pairwise(curve)]
    lengths = [math.dist(scaled(*start), scaled(*end)) for start, end in segments]
    spacing = max(DOT_SPACING, sum(lengths) / MAX_DOTS)
    for ((x0, y0), (x1, y1)), length in zip(segments, lengths, strict=True):
        middle = at((x0 + x1) / 2, (y0 + y1) / 2)
        lines.append(rf"\qbezier[{1 + int(length / spacing)}]{at(x0, y0)}{middle}{at(x1, y1)}")
    lines += [rf"\put{at(x, y)}{{\circle*{{4}}}}" for x, y in panel.dots]
    size = f"({FRAME_WIDTH + LEFT + 8},{FRAME_HEIGHT + 2 * BOTTOM + 4})(-{LEFT},-{BOTTOM})"
    return _environment("picture", lines, size)
