"""HTML with MathML: no script, and nothing to fetch."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import cache, lru_cache
from html import escape
from importlib.resources import files
from urllib.parse import quote

from math_core import LatexToMathML

from ..generated import MARK
from . import svg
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
    Tex,
    Text,
    plain,
    printable,
)

PHONE_EM = 14
"""Wider mathematics is set in pieces, between which the browser breaks lines."""
POLICY = "default-src 'none'; style-src 'unsafe-inline'{}; img-src data:; font-src data:"

_INFIX = re.compile(r"([-+<>=]|\\(le|ge|ne|in|land|lor|cdot|times)) ")
_SCRIPTED_BRACKET = re.compile(r"\\[Bb]igg?r ?(?:[)\]]|\\[a-z]+ )(?=[\^_])")
_CONVERTER = LatexToMathML()


def page(document: Document, links: Sequence[Link] = (), *, font: str | None = None) -> str:
    """A whole page. `links` stand at its top, before those to its own sections.

    It holds its font, unless `font` is the relative path of a `font_file` that several pages share.
    """
    content = _content(document)
    # To some browsers, the file beside a local page is not of the same origin.
    policy = POLICY.format(" 'self' file:" if font else "")
    shared = f'<link rel="stylesheet" href="{quote(font)}">\n' if font else ""
    sections = [
        f'<a href="#s{n}">{escape(plain(block.text))}</a>'
        for n, block in enumerate(document.blocks)
        if isinstance(block, Heading) and block.level == 2
    ]
    return f"""<!doctype html>
<!-- {MARK}. Do not edit. -->
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{_inline(document.title)}</title>
{shared}<style>
{_style("page")}{_style("content")}{"" if font else _font_for(content)}</style>
</head>
<body>
<nav>{"".join([*map(_inline, links), *sections])}</nav>
<main class="gradproof">
{content}
</main>
</body>
</html>
"""


def fragment(document: Document) -> str:
    """For a notebook: its style touches nothing else, and the notebook's MathJax is told to pass it by."""
    classes, content = "gradproof tex2jax_ignore mathjax_ignore", _content(document)
    return f'<div class="{classes}"><style>{_style("content")}{_font_for(content)}</style>\n{content}\n</div>'


def font_file() -> str:
    """A style sheet with the font for mathematics."""
    return f"/* {MARK}. Do not edit. */\n{_font()}"


def _font_for(content: str) -> str:
    return _font() if "<math" in content else ""


@cache
def _font() -> str:
    data = b64encode(files(__package__).joinpath("math.woff").read_bytes()).decode()
    return f"""/* A renamed subset of Latin Modern Math (CTAN: lm-math), under the GUST Font License.
   Copyright 2012-2014 B. Jackowski, P. Strzelczyk and P. Pianowski. */
@font-face {{ font-family: "Gradproof Math"; src: url(data:font/woff;base64,{data}); }}
"""


@cache
def _style(name: str) -> str:
    return files(__package__).joinpath(f"{name}.css").read_text("utf-8")


def _content(document: Document) -> str:
    return "\n".join(
        [f"<h1>{_inline(document.title)}</h1>", *map(_block, document.blocks, range(len(document.blocks)))]
    )


def _block(block: Block, position: int) -> str:
    match block:
        case Heading(level, text):
            return f'<h{level} id="s{position}">{_text(text)}</h{level}>'
        case Paragraph(text):
            return f"<p>{_text(text)}</p>"
        case Bullets(items):
            return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>"
        case Table(header, rows):
            head = "".join(f"<th>{_inline(cell)}</th>" for cell in header)
            body = "\n".join(f"<tr>{''.join(f'<td>{_inline(cell)}</td>' for cell in row)}</tr>" for row in rows)
            return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>'
        case Listing(text):
            return "<pre>" + "\n".join(map(_inline, text.splitlines())) + "</pre>"
        case Figure(_, picture, caption):
            drawing = f'<div role="img" aria-label="{escape(plain(caption))}">{svg.inline(picture)}</div>'
            return f"<figure>{drawing}<figcaption>{_text(caption)}</figcaption></figure>"
    return _equation(block)


def _equation(equation: Equation) -> str:
    equals = _mathml(r"\displaystyle {}={}")
    lines = "".join(
        f'<div class="line">{equals}{_pieces(line.right.tex)}{f"<small>{escape(line.note)}</small>" * bool(line.note)}'
        "</div>"
        for line in equation.lines
    )
    kind = "chain" if len(equation.lines) > 1 else "single"
    return f'<div class="equation {kind}">{_pieces(equation.left.tex)}<div class="lines">{lines}</div></div>'


def _pieces(tex: Tex, style: str = r"\displaystyle ") -> str:
    if tex.parts and tex.width > PHONE_EM:
        return f'<span class="pieces">{"".join(_pieces(part, style) for part in tex.parts)}</span>'
    # An empty group stands in for the neighbouring piece, so that a sign or comma keeps its spacing.
    before, after = bool(_INFIX.match(tex.source)), tex.source.endswith(",")
    return _mathml(style + "{}" * before + tex.source + "{}" * after)


@lru_cache(maxsize=1024)
def _mathml(source: str) -> str:
    # A font's prime is small and raised already. As a superscript, Chromium would make a speck of it.
    source = source.replace("'", r"\text{′}")
    # Nor does it stretch a bracket that is the base of a script, unless the bracket stands in a row.
    source = _SCRIPTED_BRACKET.sub(r"{\g<0>{}}", source)
    return _CONVERTER.convert_with_local_state(source, displaystyle=False)


def _text(text: Text) -> str:
    return "".join(map(_inline, text))


def _inline(inline: Inline) -> str:
    match inline:
        case Math(tex, _):
            return _pieces(tex, "")
        case Code(text):
            return f"<code>{_inline(text)}</code>"
        case Link(text, target):
            return f'<a href="{quote(target)}">{_inline(text)}</a>'
        case Badge(text, tone):
            return f'<span class="badge {tone}">{_inline(text)}</span>'
    return escape(printable(inline))
