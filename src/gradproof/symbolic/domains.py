"""Where a formula's arguments may lie, and where its kinks are: what generated test values need."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import sympy
from sympy import Expr

from .formula import Definition, Formula
from .functions import RULES, Abs
from .indices import fresh_name, on_axes, ordered_indices
from .nodes import Compare, Det, Element, LogDet, Stop, Surrogate, Where, compare, evaluated, names_in, parts_of
from .sums import Guard, guarded

MAX_UNFOLDINGS = 6
"""How many definitions back a kink is traced to an argument."""


@dataclass(frozen=True)
class Domain:
    """What is known of an argument's entries one by one. `Derivation.admits` tests all the assumptions."""

    low: float = -math.inf
    high: float = math.inf
    """The bounds themselves may be excluded."""
    kinks: tuple[float, ...] = ()


def domain(formula: Formula, name: str, values: Mapping[str, float]) -> Domain:
    """`values` gives the constants, and any scalar arguments or sizes that are already chosen."""
    low, high = (0.0, 1.0) if getattr(formula.arrays[name], "kind", "") == "noise" else (-math.inf, math.inf)
    for test in formula.assumptions:
        gap = {">": 1, "<": -1}.get(test.operator[0], 0) * (test.left - test.right)
        for root, rising in _roots(gap, formula, name, values):
            if rising is not None:
                low, high = (max(low, root), high) if rising else (low, min(high, root))
    bodies = [definition.body for definition in formula.definitions]
    gaps = [test.left - test.right for body in bodies for test in body.atoms(Compare)]
    gaps += [gap for body in bodies for node in body.atoms(*RULES) for gap in RULES[type(node)].kinks(*node.args)]
    kinks = {root for gap in gaps for root, _ in _roots(gap, formula, name, values)}
    return Domain(low, high, tuple(sorted(root for root in kinks if low <= root <= high)))


def _roots(
    gap: Expr, formula: Formula, name: str, values: Mapping[str, float], depth: int = 0
) -> Iterator[tuple[float, bool | None]]:
    """Values of one entry at which `gap` is zero, each with whether it rises there, if it is linear throughout."""
    entries = gap.atoms(Element)
    known = {each: each.name for each in (*entries, *gap.free_symbols) if each.name in values and each.name != name}
    gap = gap.xreplace({each: sympy.Rational(float(values[label])) for each, label in known.items()})
    if depth > MAX_UNFOLDINGS or name not in formula.needed_by(names_in(gap)):
        return
    unfolded = {
        each: formula.defined[each.name].body_at(each.subscripts) for each in entries if each.name in formula.defined
    }
    piecewise = sorted(filter(_pieces, gap.atoms(*RULES, Stop, Surrogate)), key=sympy.default_sort_key)
    if unfolded:
        yield from _roots(gap.xreplace(unfolded), formula, name, values, depth + 1)
    elif piecewise:
        node = piecewise[0]
        # |x| < 1 bounds x on both sides; |x| > 1 on neither.
        bounds = isinstance(node, Abs) and bool(gap.coeff(node).is_negative)
        for piece in _pieces(node):
            for root, rising in _roots(gap.xreplace({node: piece}), formula, name, values, depth + 1):
                yield root, rising if bounds else None
    elif len(unknowns := gap.atoms(Element)) == 1:
        unknown = sympy.Dummy()
        line = gap.xreplace({unknowns.pop(): unknown})
        offset, term = sympy.expand(line).as_independent(unknown, as_Add=True)
        if (slope := term / unknown).is_Rational and slope and offset.is_number and offset.is_real:
            yield float(-offset / slope), bool(slope > 0)


def _pieces(node: Expr) -> tuple[Expr, ...]:
    return tuple(node.args[:1]) if isinstance(node, Stop | Surrogate) else RULES[type(node)].pieces(*node.args)


def without_determinants(test: Compare) -> Compare:
    """With `det(...) != 0` as a test of `logdet`, which generated code has and which does not underflow."""
    if (
        isinstance(test, Compare)
        and isinstance(test.left, Det)
        and test.operator == "!="
        and evaluated(test.right) == 0
    ):
        test = compare(LogDet(*test.left.args, evaluate=False), ">", -(10**30))
    return test.func(*map(without_determinants, test.args), evaluate=False) if parts_of(test, Det) else test


def violations(formula: Formula) -> Formula:
    """A formula with one output for each assumption: 1 at the entries where it fails."""
    tests: list[Definition] = []
    for test in formula.assumptions:
        indices = ordered_indices(test)
        name = fresh_name("violated", {*formula.names, *(each.name for each in tests)})
        applies = (Guard(limit, True) for limit in on_axes(test, lambda name: formula.arrays[name].sizes))
        tests.append(
            Definition(name, indices, guarded(applies, Where(without_determinants(test), 0, 1)), (1,) * len(indices))
        )
    return replace(formula, definitions=(*formula.definitions, *tests), outputs=tuple(each.name for each in tests))
