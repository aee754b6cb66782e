"""Markdown for GitHub.

Mathematics stands in `math` fences and between $` and `$, the two forms that GitHub hands on without reading
backslashes and underscores as Markdown. Neither is put in a link, in emphasis or in a collapsed section.
"""

import re
from collections.abc import Sequence
from itertools import zip_longest
from urllib.parse import quote

from ..generated import MARK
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
    plain,
    printable,
)
from .plaintext import equation_rows

PAGE_EM, PAGE_COLUMNS = 44, 100
PAGE_BUDGET, EXPRESSION_BUDGET = 2000, 1000
"""GitHub charges one for each expression and each `{`, and past these limits it shows an error instead."""

_MARKUP = re.compile(r"[\\`*_\[\]|~#]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_BLOCK_START = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?=\s|$))")
# A backslash does not keep a dollar from opening mathematics.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "<span>$</span>"})


def markdown(document: Document, *, figures: bool = True) -> str:
    """Without `figures`, the page refers to no other file."""
    blocks = document.blocks if figures else _without_figures(document.blocks)
    # The first section is what a reader comes for, so it is the last to go without typesetting.
    sections = [n for n, block in enumerate(blocks) if isinstance(block, Heading) and block.level == 2]
    split = sections[1] if sections[1:] else 0
    first, spent = _within(blocks[:split], PAGE_BUDGET)
    parts = first + _within(blocks[split:], PAGE_BUDGET - spent)[0]
    return "\n\n".join([f"<!-- {MARK}. Do not edit. -->", f"# {_escaped(document.title)}", *parts]) + "\n"


def _within(blocks: Sequence[Block], budget: int) -> tuple[list[str], int]:
    """The blocks and their price. A first pass learns the prices; over the budget, the dearest expressions are text."""
    writer = _Writer(EXPRESSION_BUDGET)
    parts, prices = list(map(writer.block, blocks)), sorted(writer.prices)
    if sum(prices) > budget:
        while sum(prices) > budget:
            dearest = prices.pop()
        writer = _Writer(dearest - 1)
        parts = list(map(writer.block, blocks))
    return parts, sum(writer.prices)


def _without_figures(blocks: Sequence[Block]) -> list[Block]:
    """Nor the headings that stand right above one."""
    pairs = zip_longest(blocks, blocks[1:])
    return [a for a, b in pairs if not isinstance(a, Figure) and not (isinstance(a, Heading) and isinstance(b, Figure))]


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence, pad = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{pad}{printable(text)}{pad}{fence}" if text else ""


def _listing(lines: list[str]) -> str:
    text = "\n".join(map(printable, lines))
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


class _Writer:
    def __init__(self, highest_price: int) -> None:
        self.highest_price = highest_price
        self.prices: list[int] = []

    def affords(self, source: str) -> bool:
        price = 1 + source.count("{")
        self.prices += [price] * (price <= self.highest_price)
        return price <= self.highest_price

    def block(self, block: Block) -> str:
        match block:
            case Heading(level, text):
                return f"{'#' * level} {self.text(text)}"
            case Paragraph(text):
                return self.text(text)
            case Bullets(items):
                return "\n".join(f"- {self.text(item)}" for item in items)
            case Table(header, rows):
                cells = [map(self.cell, header), ["---"] * len(header), *(map(self.cell, row) for row in rows)]
                return "\n".join(f"| {' | '.join(row)} |" for row in cells)
            case Listing(text):
                return _listing(text.splitlines())
            case Figure(path, _, caption):
                return f"![{_escaped(plain(caption))}]({quote(path)})\n\n{self.text(caption)}"
        return self.equation(block)

    def equation(self, equation: Equation) -> str:
        # The row break starts a line: at the end of one, Markdown may take it for a hard line break.
        source = "\n\\\\ ".join(tex_rows(equation, PAGE_EM))
        if "&" in source:
            source = f"\\begin{{aligned}}\n{source}\n\\end{{aligned}}"
        if self.affords(source):
            return f"```math\n{source}\n```"
        return _listing([row + f"  # {note}" * bool(note) for row, note in equation_rows(equation, PAGE_COLUMNS)])

    def text(self, text: Text) -> str:
        return _BLOCK_START.sub(r"\1\\\2", "".join(map(self.inline, text)).strip())

    def cell(self, inline: Inline) -> str:
        return self.inline(inline).replace("|", r"\|") if isinstance(inline, Code) else self.inline(inline)

    def inline(self, inline: Inline) -> str:
        match inline:
            case Math(tex, text):
                return f"$`{tex.source}`$" if self.affords(tex.source) else _code(text)
            case Code(text):
                return _code(text)
            case Link(text, target):
                return f"[{_escaped(text)}]({quote(target)})"
            case Badge(text, _):
                return f"**{_escaped(text)}**"
        return _escaped(inline)
