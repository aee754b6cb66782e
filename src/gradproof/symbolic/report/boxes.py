"""Pieces of LaTeX that know their size, how tightly they bind, and where a line may break."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from ...document.model import Tex

LETTER_EM, OPERATOR_EM, BRACKET_EM, THIN_EM = 0.58, 1.3, 0.45, 0.17
SCRIPT_SCALE = 0.75


class Binding(IntEnum):
    TERMS = 0
    """A sum of terms, or a term with a sign."""
    OPEN = 1
    """Ends in the body of a big operator, which would swallow a further factor."""
    PRODUCT = 2
    POWER = 3
    ATOM = 4


class Height(IntEnum):
    """Named after the command that makes a bracket this high. Unlike \\left, it needs no partner on its line."""

    plain = 0
    big = 1
    Big = 2
    bigg = 3
    Bigg = 4


@dataclass(frozen=True)
class Box(Tex):
    parts: tuple["Box", ...] = ()
    binding: Binding = Binding.ATOM
    height: Height = Height.plain

    def between(self, before: str, after: str, widths: tuple[float, float]) -> "Box":
        """With marks that stay with its first and its last piece."""
        parts = list(self.parts)
        if parts and before:
            parts[0] = parts[0].between(before, "", (widths[0], 0))
        if parts and after:
            parts[-1] = parts[-1].between("", after, (0, widths[1]))
        return replace(self, source=before + self.source + after, width=self.width + sum(widths), parts=tuple(parts))

    def after(self, mark: str, width: float) -> "Box":
        return self.between(f"{mark} ", "", (width, 0))

    def bound(self, binding: Binding) -> "Box":
        return replace(self, binding=binding)


def row(parts: Sequence[Box], binding: Binding) -> Box:
    """Side by side. A line may break between them."""
    if len(parts) == 1:
        return parts[0].bound(binding)
    source, width = " ".join(part.source for part in parts), sum(part.width for part in parts)
    return Box(source, width, tuple(parts), binding, max(part.height for part in parts))


def commas(parts: Sequence[Box]) -> Box:
    return row([*(part.between("", ",", (0, BRACKET_EM)) for part in parts[:-1]), parts[-1]], Binding.TERMS)


def fenced(box: Box, opening: str = "(", closing: str = ")") -> Box:
    if box.height:
        opening, closing = rf"\{box.height.name}l{opening}", rf"\{box.height.name}r{closing}"
    width = BRACKET_EM + 0.1 * box.height
    gap = " " * opening[-1].isalpha()
    # A bracket around a bracket is a size larger.
    height = max(box.height, Height.big) if box.binding == Binding.TERMS else box.height
    return replace(box.between(opening + gap, gap + closing + gap, (width, width)), binding=Binding.ATOM, height=height)


def tight(box: Box, binding: Binding) -> Box:
    """In brackets, unless it binds at least this tightly."""
    return box if box.binding >= binding else fenced(box)


def argument(source: str) -> str:
    """Braces are left out where possible, because GitHub allows a page only so many."""
    return source if len(source) == 1 else f"{{{source}}}"


def scripted(base: Box, mark: str, script: Box) -> Box:
    return base.between("", mark + argument(script.source), (0, SCRIPT_SCALE * script.width))


def fraction(top: Box, bottom: Box) -> Box:
    height = Height.Bigg if max(top.height, bottom.height) > Height.big else Height.bigg
    source = rf"\frac{{{top.source}}}{{{bottom.source}}}"
    return Box(source, max(top.width, bottom.width) + 2 * THIN_EM, (), Binding.PRODUCT, height)
