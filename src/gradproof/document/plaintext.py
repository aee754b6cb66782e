"""Equations as rows of text."""

import re
from itertools import accumulate, pairwise

from .layout import broken
from .model import Equation, Tex

_GAP = re.compile(r" (?=[-+*/] )(?![-+] \d+ [<>=!])|(?<=,) ")
"""Before an operator or after a comma, but not within a test such as `t + 1 < T`."""
NARROWEST, INDENT = 24, 2


def equation_rows(equation: Equation, columns: int) -> list[tuple[str, str]]:
    """Each row with its note. The equals signs stand one above the other."""
    rows, head = [], f"{equation.left.text} "
    if len(head) > columns // 4 and any(len(f"{head}= {line.right.text}") > columns for line in equation.lines):
        rows, head = [(row, "") for row in _wrapped(equation.left.text, columns)], " " * INDENT
    for line in equation.lines:
        first, *rest = _wrapped(line.right.text, columns - len(head) - 2)
        rows.append((f"{head}= {first}", line.note))
        head = " " * len(head)
        rows += [(f"{head}  {row}", "") for row in rest]
    return rows


def _wrapped(text: str, columns: int) -> list[str]:
    """Break outside as many brackets as possible, and at a sum rather than a product."""
    depths = list(accumulate((c in "([") - (c in ")]") for c in text))
    costs = {gap.start(): (depths[gap.start()], text[gap.end()] not in "+-") for gap in _GAP.finditer(text)}

    def piece(start: int, end: int, gaps: list[int]) -> Tex:
        if not gaps or end - start < NARROWEST // 2:
            return Tex(text[start:end], end - start + 1)
        least = min(map(costs.__getitem__, gaps))
        cuts = [start - 1, *(gap for gap in gaps if costs[gap] == least), end]
        parts = (piece(a + 1, b, [gap for gap in gaps if a < gap < b]) for a, b in pairwise(cuts))
        return Tex(text[start:end], end - start + 1, tuple(parts))

    first, *rest = broken(piece(0, len(text), list(costs)), max(columns, NARROWEST) + 1, INDENT)
    return [first, *(" " * INDENT + row for row in rest)]
