"""The local derivatives of one expression: a path from its root to each array entry that it reads."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, S

from .functions import rule_of
from .indices import free_indices, rebound
from .nodes import (
    Chain,
    Delta,
    Element,
    Index,
    Picked,
    Reduction,
    Stop,
    Sum,
    Surrogate,
    Where,
    compare,
    is_bracket,
    names_in,
)
from .reducers import reducer_of
from .sums import Guard, guarded, product, unguarded


@dataclass(frozen=True)
class Path:
    """Summed over `bound`, and where `guards` are met, the expression changes by `slope` per unit of `entry`."""

    entry: Element
    slope: Expr = S.One
    bound: tuple[Index, ...] = ()
    guards: tuple[Guard, ...] = ()

    def deltas(self, target: Element) -> Expr:
        """One where the entry is `target`."""
        return sympy.Mul(*map(Delta, target.subscripts, self.entry.subscripts))

    def term(self, target: Element, weight: Expr = S.One) -> Expr:
        """The summand of the derivative in `target`, times a weight that the guards also cover."""
        return product(self.deltas(target), guarded(self.guards, product(weight, self.slope)))


def paths(expr: Expr, names: Collection[str], avoid: Collection[str] = ()) -> list[Path]:
    """The paths to the entries of the named arrays. No index that they bind is named as in `avoid`."""
    slopes: dict[Path, Expr] = {}
    scope = {*avoid, *(index.name for index in free_indices(expr))}
    for path in _walk(expr, names, scope):
        route = replace(path, slope=S.One)
        slopes[route] = slopes[route] + path.slope if route in slopes else path.slope
    return [replace(route, slope=slope) for route, slope in slopes.items() if slope is not S.Zero]


def _walk(expr: Expr, names: Collection[str], scope: set[str]) -> Iterator[Path]:
    if isinstance(expr, Element):
        if expr.name in names:
            yield Path(expr)
        return
    bound: tuple[Index, ...] = ()
    if isinstance(expr, Reduction):
        expr = rebound(expr, scope)
        bound = expr.indices
        scope = scope | {index.name for index in bound}
    whole, expr = (expr, expr.args[0]) if is_bracket(expr) and expr.args[0].is_Mul else (None, expr)
    for position, child in enumerate(expr.args):
        if names_in(child).isdisjoint(names):
            continue
        if whole is not None and child.is_Pow and child.exp == -1:
            # From the quotient itself: a / s / s is finite wherever a / s is moderate, and a / s^2 need not be.
            child, slope = child.base, product(S.NegativeOne, whole, child)
        else:
            slope = _slope(expr, position, scope)
        if slope is S.Zero:
            continue
        # The other factors of a product are values, not branches: their own `where`s guard nothing here.
        guards, slope = ([], slope) if expr.is_Mul else unguarded(slope)
        for path in _walk(child, names, scope):
            yield Path(path.entry, product(slope, path.slope), bound + path.bound, (*guards, *path.guards))


def _slope(expr: Expr, position: int, scope: set[str]) -> Expr:
    """The derivative of one operation in one of its arguments."""
    if isinstance(expr, (sympy.Add, Chain)):
        return S.One
    if expr.is_Mul:
        return product(*expr.args[:position], *expr.args[position + 1 :])
    if expr.is_Pow:
        return _power_slope(expr, position)
    if isinstance(expr, Where):
        return guarded([Guard(expr.args[0], position == 1)], S.One) if position else S.Zero
    if isinstance(expr, (Stop, Delta)):
        return S.Zero
    if isinstance(expr, Surrogate):
        return S.One if position == 1 else S.Zero
    if isinstance(expr, Picked):
        return S.Zero if position else S.One
    if isinstance(expr, Reduction):
        return reducer_of(expr).slope(expr, expr if isinstance(expr, Sum) else rebound(expr, scope))
    return rule_of(expr).slopes(*expr.args)[position]


def _power_slope(power: Expr, position: int) -> Expr:
    base, exponent = power.args
    if position == 1:
        slope = power * sympy.log(base)
        return slope if base.is_positive else Where(compare(base, "!=", 0), slope, 0)
    slope = product(exponent, base ** (exponent - 1))
    # In a polynomial, x^0 is flat at x = 0 too.
    counts = free_indices(exponent) and all(entry.choices for entry in exponent.atoms(Element))
    return Where(compare(exponent, "!=", 0), slope, 0) if counts else slope
