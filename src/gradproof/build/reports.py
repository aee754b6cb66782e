"""The files of reports/."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from ..document import svg
from ..document.html import font_file, page
from ..document.latex import latex
from ..document.markdown import markdown
from ..document.model import Badge, Document, Inline, Link, Paragraph, Table
from ..symbolic.derivation import Derivation
from ..symbolic.report import summary, tally

MARKDOWN_INDEX, HTML_INDEX = "README.md", "index.html"
FONT = "math-font.css"


def compared_reports(derivations: Sequence[Derivation]) -> dict[str, str]:
    """By path within reports/: the files that are the same on every machine, which `build --check` compares."""
    paths = [_markdown_path(each.name) for each in derivations]
    pages = {path: markdown(each.document) for path, each in zip(paths, derivations, strict=True)}
    return {MARKDOWN_INDEX: markdown(_index(derivations, paths)), **pages}


def other_reports(derivations: Sequence[Derivation]) -> dict[str, str]:
    """By path within reports/: the files that `build --check` leaves alone."""
    paths = [f"html/{each.name}.html" for each in derivations]
    files = {HTML_INDEX: page(_index(derivations, paths)), f"html/{FONT}": font_file()}
    for path, each in zip(paths, derivations, strict=True):
        files[path] = page(each.document, [Link("← All derivations", f"../{HTML_INDEX}")], font=FONT)
        files[f"latex/{each.name}.tex"] = latex(each.document)
        files |= {figure.path: svg.file(figure.picture) for figure in each.document.figures}
    return files


def is_listed(path: Path, index: str) -> bool:
    """Whether the Markdown index links to the formula that a module, page or plot is named after."""
    return f"]({quote(_markdown_path(path.stem.partition('-')[0]))})" in index


def _markdown_path(name: str) -> str:
    # No formula has a hyphen in its name.
    return f"{name}-formula.md" if f"{name}.md".casefold() == MARKDOWN_INDEX.casefold() else f"{name}.md"


def _index(derivations: Sequence[Derivation], paths: Sequence[str]) -> Document:
    rows: list[list[Inline]] = []
    for each, path in zip(derivations, paths, strict=True):
        badges = tally(each.proofs)
        claims = Badge(", ".join(badge.text for badge in badges), badges[0].tone) if badges else "none"
        rows.append([Link(each.name, path), summary(each.formula), claims])
    about = "Each page derives the gradients of one formula step by step, and proves or refutes the claims about it."
    return Document("Derivations", [Paragraph([about]), Table(["Formula", "What it is", "Claims"], rows)])
