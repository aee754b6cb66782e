"""Moves a factor back into a sum that would overflow without it, as that of `sum(i, a[i]^4) / s^4` does."""

from collections.abc import Collection
from functools import cache

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..functions import RULES
from ..indices import free_indices, rebound
from ..nodes import Chain, Element, Inverse, Reduction, Stop, Sum, Surrogate, Where, parts_of, rebuilt
from ..notation import Arrays
from ..numerics.hoisting import shape_of
from ..sums import guarded, is_scatter, product, total, unguarded

MAX_DEGREE = 2
"""A sum of products of two arguments is formed as it stands: its factors leave it, and it can go through BLAS."""


class Degrees:
    """The power by which a value grows when the formula's own arguments and their tangents all grow alike."""

    def __init__(self, formula: Formula, forward: Arrays, tangents: Collection[str]) -> None:
        self.of = cache(self._of)
        scaled, typed = {*forward, *tangents}, [each for each in forward.values() if isinstance(each, Definition)]
        self._known = {each.name: S.One for each in formula.arguments if each.name in scaled and not each.choices}
        for definition in (*typed, *formula.definitions):
            self._known[definition.name] = self.of(definition.body)
        sums = [part for each in typed for part in parts_of(each.body, sympy.Add)]
        self._typed = {shape_of(part) for part in sums if abs(self.of(part)) > MAX_DEGREE}
        """The forward pass holds these, and their terms may cancel."""

    def _of(self, expr: Expr) -> Expr:
        if isinstance(expr, Element):
            return self._known.get(expr.name, S.Zero)
        if expr.is_Mul:
            return sympy.Add(*map(self.of, expr.args))
        if expr.is_Pow:
            return self.of(expr.base) * expr.exp if expr.exp.is_Rational else S.Zero
        if isinstance(expr, Inverse):
            return -self.of(expr.entry)
        is_linear = isinstance(expr, (sympy.Add, Chain, Reduction, Stop, Surrogate, Where))
        if is_linear or (type(expr) in RULES and RULES[type(expr)].scales):
            return max(map(self.of, expr.args), key=abs)
        return S.Zero

    def balanced(self, expr: Expr) -> Expr:
        """`expr`, with as much of the factors of each extreme sum moved into it as tempers it."""
        if isinstance(expr, Where):
            return Where(expr.args[0], *map(self.balanced, expr.args[1:]))
        if expr.is_Add or isinstance(expr, Sum):
            return rebuilt(expr, self.balanced)
        if not expr.is_Mul:
            return expr
        factors = list(expr.args)
        for position, summed in enumerate(factors):
            others = [*factors[:position], *factors[position + 1 :]]
            if self._is_extreme(summed) and (moved := self._tempering(summed, others)) is not S.One:
                factors = [*sympy.Mul.make_args(product(*others, 1 / moved)), _times(summed, moved)]
                break
        factors = list(map(self.balanced, factors))
        return expr if tuple(factors) == expr.args else product(*factors)

    def _is_extreme(self, expr: Expr) -> bool:
        if not isinstance(expr, (sympy.Add, Sum)) or abs(self.of(expr)) <= MAX_DEGREE:
            return False
        if isinstance(expr, Sum):
            return not is_scatter(expr)
        return shape_of(expr) not in self._typed

    def _tempering(self, summed: Expr, factors: list[Expr]) -> Expr:
        moved = S.One
        for factor in factors:
            degree = self.of(summed) + self.of(moved)
            if degree * self.of(factor) < 0 and free_indices(factor) <= free_indices(summed):
                base, exponent = factor.as_base_exp()
                times = min(abs(exponent), round(abs(degree / self.of(base))))
                moved *= base ** (times * sympy.sign(exponent))
        return moved


def _times(summed: Expr, factor: Expr) -> Expr:
    if summed.is_Add:
        return sympy.Add(*(total((), product(term, factor)) for term in summed.args))
    summed = rebound(summed, {index.name for index in free_indices(factor)})
    guards, body = unguarded(summed.body)
    return Sum(guarded(guards, product(body, factor)), *summed.indices)
