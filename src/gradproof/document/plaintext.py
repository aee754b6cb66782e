"""Equations as rows of text."""

import re
from itertools import accumulate

from .model import Equation

_OPERATOR = re.compile(r" (?=[-+*/] )|(?<=,) ")
NARROWEST = 24


def equation_rows(equation: Equation, columns: int) -> list[tuple[str, str]]:
    """Each row with its note. The equals signs stand one above the other."""
    rows, head = [], f"{equation.left.text} "
    if len(head) > columns // 3 and len(head + equation.lines[0].right.text) + 2 > columns:
        rows, head = [(row, "") for row in wrapped(equation.left.text, columns)], "  "
    for line in equation.lines:
        first, *rest = wrapped(line.right.text, columns - len(head) - 2)
        rows.append((f"{head}= {first}", line.note))
        head = " " * len(head)
        rows += [(f"{head}  {row}", "") for row in rest]
    return rows


def wrapped(text: str, columns: int) -> list[str]:
    """Break outside as many brackets as possible, and at a sum rather than a product."""
    columns = max(columns, NARROWEST)
    depths = list(accumulate((c in "([") - (c in ")]") for c in text))
    rows, start, indent = [], 0, ""
    while len(text) - start > (room := columns - len(indent)):
        breaks = [found.start() for found in _OPERATOR.finditer(text, start + room // 4, start + room + 3)]
        if not (breaks := [at for at in breaks if at <= start + room]):
            if not (later := _OPERATOR.search(text, start + room)):
                break
            breaks = [later.start()]
        end = min(breaks, key=lambda at: (depths[at] + 1.5 * (text[at + 1] not in "+-"), -at))
        rows.append(indent + text[start:end])
        start, indent = end + 1, "  " * min(depths[end], 4)
    return [*rows, indent + text[start:]]
