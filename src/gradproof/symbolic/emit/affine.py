"""Subscripts and tests that are linear in their indices. Such a read is a strided view, and its guard a padding."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import sympy
from sympy import Expr, S

from .. import steps
from ..functions import Floor
from ..indices import Vacant, extent, free_indices, is_integral, is_never_negative, is_subscript, limits, substitute
from ..nodes import Element, Index, Node, Where, parts_of
from ..notation import Arrays
from ..sums import Guard, is_finite, product


class Line(NamedTuple):
    """`start + step * index + ...`, where the start and the steps are whole numbers that the sizes give."""

    start: Expr
    steps: dict[Index, Expr]


class Padded(Node):
    """`Padded(entry, filler)`: the entry where it is on its array, and the filler elsewhere."""


class Edge(NamedTuple):
    """A subscript that may leave an axis of this size."""

    subscript: Expr
    size: Expr

    @property
    def margins(self) -> set[Expr | None]:
        return {margin(Guard(test, True)) for test in limits(*self)}


@lru_cache(maxsize=4096)
def line(expr: Expr) -> Line | None:
    may_be_undefined = any(not part.args[0].as_numer_denom()[1].is_number for part in parts_of(expr, Floor))
    if parts_of(expr, Element) or not is_integral(expr) or may_be_undefined:
        return None
    indices = sorted(free_indices(expr), key=lambda index: (index.size.sort_key(), index.name))
    strides = {index: sympy.expand(substitute(expr, {index: index + 1}) - expr) for index in indices}
    if any(map(free_indices, strides.values())):
        return None
    return Line(substitute(expr, dict.fromkeys(indices, S.Zero)), strides)


@lru_cache(maxsize=4096)
def slack(guard: Guard) -> Expr | None:
    """A linear expression in indices that is negative exactly where the guard fails."""
    gap = steps.slack(guard)
    return gap if gap is not None and free_indices(gap) and line(gap) else None


def margin(guard: Guard) -> Expr | None:
    """As `slack`, also for subscripts that are read or computed. Where one is undefined, the guard fails."""
    test = guard.test
    if guard.holds and test.operator[0] in "<>" and is_subscript(test.left) and is_subscript(test.right):
        gap = sympy.expand(test.left - test.right, deep=False) if parts_of(test, Element) else None
        if gap is not None and parts_of(gap, Element) == parts_of(test, Element):
            return (gap if test.operator[0] == ">" else -gap) - int(test.operator in "<>")
    return slack(guard)


def doubtful(guards: Iterable[Guard]) -> list[Guard]:
    """Those that can fail."""

    def is_certain(gap: Expr | None) -> bool:
        return gap is not None and (bounds := extent(gap)) is not None and is_never_negative(bounds[0], gap)

    return [guard for guard in guards if not is_certain(slack(guard))]


def peeled(expr: Expr, filler: Expr) -> tuple[list[Guard], Expr]:
    """The guards under which `expr` is not the filler, and what it is there."""
    guards = []
    while isinstance(expr, Where) and filler in expr.args[1:]:
        guards.append(Guard(expr.args[0], expr.args[2] == filler))
        expr = expr.args[1 if guards[-1].holds else 2]
    return guards, expr


def filled_in(guards: Iterable[Guard], value: Expr, filler: Expr) -> Expr:
    """The inverse of `peeled`."""
    for test, holds in reversed(list(guards)):
        value = Where(test, value, filler) if holds else Where(test, filler, value)
    return value


def padded(
    guards: Sequence[Guard], value: Expr, filler: Expr, arrays: Arrays, vacant: Vacant
) -> tuple[list[Guard], Expr, dict[Edge, bool]]:
    """Trade the guards that only keep a factor on its array for padding. With a filler of 0, `value` is a product.

    Returns the other guards, the value, and for each padded edge whether a factor that may be infinite meets its zeros.
    """
    margins = set(map(margin, guards)) - {None}
    factors = sympy.Mul.make_args(value) if filler is S.Zero else [value]
    own = {factor: _guarded_edges(factor, margins, arrays) for factor in factors}
    edges = {}
    for edge in (edge for each in own.values() for edge in each):
        others = [factor for factor in factors if edge not in own[factor] and not is_finite(factor, vacant)]
        is_spanned = any(free_indices(edge.subscript) <= free_indices(factor) for factor in others)
        if not others or (line(edge.subscript) and not is_spanned):
            edges[edge] = bool(others)
    traded = {each for edge in edges for each in edge.margins}
    value = product(*(Padded(factor, filler) if own[factor] else factor for factor in factors))
    return [guard for guard in guards if margin(guard) not in traded], value, edges


def _guarded_edges(factor: Expr, margins: set[Expr | None], arrays: Arrays) -> list[Edge]:
    """The edges of an entry, if the guards keep it within all of them."""
    if not isinstance(factor, Element) or factor.choices:
        return []
    edges = [edge for edge in map(Edge, factor.subscripts, arrays[factor.name].sizes) if edge.margins]
    return edges if all(edge.margins <= margins for edge in edges) else []
