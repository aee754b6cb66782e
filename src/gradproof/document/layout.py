"""Breaking equations into rows, for pages of a fixed width."""

import re

from .model import Equation, Tex

NOTE_EM_PER_LETTER = 0.5
RELATION_EM, INDENT_EM, NOTE_GAP_EM = 1.4, 2.0, 2.0
WIDEST_LEFT = 0.3
"""A left side that takes more of the page gets rows of its own."""
SHORTEST_ROW = 0.25
"""A row that is emptier than this is filled, even by splitting a part that would fit whole on the next."""


def tex_rows(equation: Equation, width: float) -> list[str]:
    """The rows of an alignment, or a single row without any `&`."""
    left, first = equation.left.tex, equation.lines[0]
    longest_note = max(len(line.note) for line in equation.lines)
    room = width - RELATION_EM - (NOTE_GAP_EM + longest_note * NOTE_EM_PER_LETTER if longest_note else 0)
    if len(equation.lines) == 1 and not first.note and left.width + first.right.tex.width <= room:
        return [f"{left.source} = {first.right.tex.source}"]

    rows, head = [], f"{left.source} "
    if left.width > WIDEST_LEFT * width:
        rows, head = _indented("& ", left, room), ""
    else:
        room -= left.width
    for line in equation.lines:
        own = _indented(f"{head}&= ", line.right.tex, room)
        if line.note:
            own[0] += rf" && \text{{{line.note}}}"
        rows, head = rows + own, ""
    return rows


def _indented(start: str, tex: Tex, width: float) -> list[str]:
    first, *rest = broken(tex, width, INDENT_EM)
    # A product that goes on in the next row needs its sign.
    return [start + first, *(r"&\qquad " + re.sub(r"^\\,", r"\\cdot", row) for row in rest)]


def broken(tex: Tex, width: float, indent: float) -> list[str]:
    """Rows that fit, all but the first less an indent. A part is split only if moving it whole would not do."""
    rows: list[list[str]] = [[]]
    used = 0.0

    def place(part: Tex, follows_split: bool = False) -> bool:
        """Returns whether the part was split. A term that is, shares no row with the terms around it."""
        nonlocal used
        overflows, is_term = used + part.width > width, part.source.startswith(("+ ", "- "))
        splits = overflows and bool(part.parts) and (indent + part.width > width or used < SHORTEST_ROW * width)
        moves = overflows and (not splits or used > (1 - SHORTEST_ROW) * width)
        if rows[-1] and (moves or (is_term and (splits or follows_split))):
            rows.append([])
            used = indent
        if splits:
            was_split = False
            for inner in part.parts:
                was_split = place(inner, was_split)
        else:
            rows[-1].append(part.source)
            used += part.width
        return splits

    place(tex)
    return [" ".join(row) for row in rows]
