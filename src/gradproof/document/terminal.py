"""A document in a terminal."""

from collections.abc import Iterator
from itertools import pairwise

from rich import box, text
from rich import table as tables
from rich.columns import Columns
from rich.console import Console, RenderableType
from rich.padding import Padding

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
    Listing,
    Math,
    Paragraph,
    Table,
    Text,
    printable,
)
from .pictures import Axis, Panel, Plot
from .plaintext import equation_rows

WIDEST, INDENT = 120, 4
TONES = {"good": "bold green", "bad": "bold red", "unsure": "bold yellow"}
HIGHLIGHTS = {r"(?<![\w.])\d[\d.]*(e[-+]?\d+)?": "cyan", r"\w+(?=\()|∂": "magenta", r"\[[^][]*\]": "dim"}
PANEL_COLUMNS, PANEL_ROWS = 24, 6
_BRAILLE_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
"""By column and row of the dots in one character."""


def terminal(document: Document, *, columns: int = 100, colour: bool = False) -> str:
    columns = min(columns, WIDEST)
    console = Console(
        width=columns, force_terminal=colour, force_jupyter=False, color_system="standard" if colour else None
    )
    with console.capture() as captured:
        console.print(text.Text(printable(document.title), "bold"))
        for block in document.blocks:
            console.print()
            for part in _block(block, columns):
                console.print(part)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _block(block: Block, columns: int) -> Iterator[RenderableType]:
    match block:
        case Heading(level, words):
            heading = _text(words)
            yield text.Text(heading.plain, "bold blue" if level == 2 else "bold")
            if level == 2:
                yield text.Text("─" * min(heading.cell_len, columns), "blue")
        case Paragraph(words):
            yield _text(words)
        case Bullets(items):
            grid = tables.Table.grid(tables.Column(), tables.Column(overflow="fold"))
            for item in items:
                grid.add_row("  • ", _text(item))
            yield grid
        case Table(header, rows):
            heads = (tables.Column(_inline(name), overflow="fold") for name in header)
            table = tables.Table(*heads, box=box.SIMPLE_HEAD, show_edge=False)
            for row in rows:
                table.add_row(*map(_inline, row))
            yield table
        case Listing(lines):
            yield from (Padding.indent(_inline(line), INDENT) for line in lines.splitlines())
        case Figure(_, picture, caption):
            if isinstance(picture, Plot):
                yield Columns([_panel(picture.x, panel) for panel in picture.panels], padding=(1, 2))
            yield _text(caption)
        case Equation():
            yield from _equation(block, columns)


def _equation(equation: Equation, columns: int) -> Iterator[text.Text]:
    margin = max(len(line.note) + 2 if line.note else 0 for line in equation.lines)
    for row, note in equation_rows(equation, columns - INDENT - margin):
        line = _formula(" " * INDENT + row)
        if note:
            line.append(" " * max(2, columns - margin + 2 - line.cell_len) + note, "dim italic")
        yield line


def _formula(source: str) -> text.Text:
    formula = text.Text(printable(source))
    for pattern, style in HIGHLIGHTS.items():
        formula.highlight_regex(pattern, style)
    return formula


def _text(words: Text) -> text.Text:
    return text.Text().join(map(_inline, words))


def _inline(inline: Inline) -> text.Text:
    match inline:
        case str():
            return text.Text(printable(inline))
        case Math() | Code():
            return _formula(inline.text)
    return text.Text(printable(inline.text), TONES[inline.tone] if isinstance(inline, Badge) else "")


def _panel(axis: Axis, panel: Panel) -> text.Text:
    wide, high = 2 * PANEL_COLUMNS - 1, 4 * PANEL_ROWS - 1
    cells = [[0] * PANEL_COLUMNS for _ in range(PANEL_ROWS)]
    for (x0, y0), (x1, y1) in (segment for curve in panel.curves for segment in pairwise(curve)):
        for share in (n / wide for n in range(wide + 1)):
            across = round(axis.fraction(x0 + share * (x1 - x0)) * wide)
            down = high - round(panel.y.fraction(y0 + share * (y1 - y0)) * high)
            cells[down // 4][across // 2] |= _BRAILLE_BITS[across % 2][down % 4]
    labels = {(high - round(panel.y.fraction(y) * high)) // 4: f"{y:g}" for y in panel.y.ticks}
    drawing = text.Text.assemble((f"{'':6}{printable(panel.title)}\n", "bold"))
    for row, bits in enumerate(cells):
        drawing.append(f"{labels[row]:>5}┤" if row in labels else f"{'':5}│", "dim")
        drawing.append("".join(chr(0x2800 + each) if each else " " for each in bits) + "\n", "blue")
    low = f"{axis.low:g}"
    return drawing.append(f"{'':6}{low}{axis.high:>{PANEL_COLUMNS - len(low)}g}", "dim")
