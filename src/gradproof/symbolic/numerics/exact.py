"""Arithmetic on indices, sizes and numerals, in whole numbers: `i < 7 * N / 100` becomes `100 * i < 7 * N`."""

from functools import lru_cache

import sympy
from sympy import Expr, S

from ..functions import RULES, Floor
from ..indices import is_integral
from ..nodes import Compare, Element, Index, compare, rebuilt

INT64_LIMIT = 2**63
LONGEST_AXIS = 2**31
LONG_AXIS = 2**20


@lru_cache(maxsize=4096)
def as_fraction(expr: Expr) -> tuple[Expr, Expr] | None:
    """`expr` as one whole-number expression over another, if it can be written so."""
    if not all(entry.choices for entry in expr.atoms(Element)):
        return None
    top, bottom = _denominators_outside(expr).as_numer_denom()
    return (top, bottom) if is_integral(top) and is_integral(bottom) else None


def _denominators_outside(expr: Expr) -> Expr:
    """`abs(i - N / 3)` as `abs(3 * i - N) / 3`."""
    expr = rebuilt(expr, _denominators_outside)
    if type(expr) in RULES and RULES[type(expr)].scales:
        common = sympy.Mul(*{arg.as_numer_denom()[1] for arg in expr.args})
        if common.is_positive and common != 1:
            return expr.func(*(_times(arg, common) for arg in expr.args)) / common
    return expr


def _times(fraction: Expr, multiple: Expr) -> Expr:
    top, bottom = fraction.as_numer_denom()
    return top * (multiple / bottom)


def whole_test(test: Compare) -> Compare | None:
    """The same test between whole numbers, if its sides are fractions of them with positive denominators."""
    left, right = as_fraction(test.left), as_fraction(test.right)
    if left is None or right is None or not (left[1].is_positive and right[1].is_positive):
        return None
    whole = compare(left[0] * right[1], test.operator, right[0] * left[1])
    return whole if needs_integers(whole.left) and needs_integers(whole.right) else None


def needs_integers(expr: Expr, length: int = LONG_AXIS) -> bool:
    """Whether to compute `expr` in int64: it is whole, and has a remainder to keep or fits on axes of this length."""
    return is_integral(expr) and (expr.has(Floor) or fits_int64(expr, length))


def fits_int64(expr: Expr, length: int) -> bool:
    largest = bound(expr)
    return bool(largest.xreplace(dict.fromkeys(largest.free_symbols, length)) < INT64_LIMIT)


@lru_cache(maxsize=4096)
def bound(expr: Expr) -> Expr:
    """A polynomial in the sizes that no step in computing a whole-number expression exceeds."""
    if isinstance(expr, Index):
        return bound(expr.size)
    if isinstance(expr, Element) and expr.choices:
        return bound(expr.choices.size) + abs(expr.choices.sentinel or S.Zero)
    if expr.is_Atom:
        return abs(expr)
    if expr.is_Mul or expr.is_Pow:
        return expr.func(*map(bound, expr.args))
    return sympy.Add(*map(bound, expr.args[0].as_numer_denom() if isinstance(expr, Floor) else expr.args))
