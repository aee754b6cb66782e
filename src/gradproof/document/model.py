"""What a document holds. Every `str` is plain text: each renderer escapes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .pictures import Heatmap, Plot

Tone = Literal["good", "bad", "unsure"]


@dataclass(frozen=True)
class Tex:
    """Mathematics in the subset of LaTeX that pdflatex, GitHub and math-core share."""

    source: str
    width: float
    """An estimate, in em."""
    parts: tuple["Tex", ...] = ()
    """The same source in pieces that are each valid alone, if a line may break between them."""


@dataclass(frozen=True)
class Math:
    tex: Tex
    text: str
    """For where nothing can be typeset."""


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Link:
    text: str
    target: str
    """A relative path."""


@dataclass(frozen=True)
class Badge:
    text: str
    tone: Tone


Inline = str | Math | Code | Link | Badge
Text = Sequence[Inline]


@dataclass(frozen=True)
class Heading:
    level: Literal[2, 3]
    text: Text


@dataclass(frozen=True)
class Paragraph:
    text: Text


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Text]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Inline]]


@dataclass(frozen=True)
class Line:
    right: Math
    note: str = ""
    """A word or two of ASCII on how this line follows from the one above."""


@dataclass(frozen=True)
class Equation:
    """`left` equals each line in turn."""

    left: Math
    lines: Sequence[Line]


@dataclass(frozen=True)
class Listing:
    text: str


@dataclass(frozen=True)
class Figure:
    path: str
    """Where Markdown expects the picture as an SVG file."""
    picture: Plot | Heatmap
    caption: Text


Block = Heading | Paragraph | Bullets | Table | Equation | Listing | Figure


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]

    @property
    def figures(self) -> list[Figure]:
        return [block for block in self.blocks if isinstance(block, Figure)]


def say(template: str, *parts: Inline | list[Inline] | list[Math] | list[Code] | list[Badge]) -> list[Inline]:
    """The template with a part for each `{}`. A list is written out as in "a, b and c"."""
    first, *rest = template.split("{}")
    text: list[Inline] = [first]
    for part, words in zip(parts, rest, strict=True):
        text += [*(_listed(part) if isinstance(part, list) else [part]), words]
    return text


def _listed(items: Sequence[Inline]) -> Iterator[Inline]:
    for position, item in enumerate(items):
        if position:
            yield " and " if position == len(items) - 1 else ", "
        yield item


def printable(text: str) -> str:
    """One line of text, in which no character can steer a terminal or reorder what is around it."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\N{REPLACEMENT CHARACTER}" for c in text)


def plain(text: Text) -> str:
    return printable("".join(each if isinstance(each, str) else each.text for each in text))
