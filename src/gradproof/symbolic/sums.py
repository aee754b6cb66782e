"""Sums of guarded products: contracting Kronecker deltas and moving factors out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy
from sympy import Expr, S

from .indices import Vacant, free_indices, is_integral, is_positive, limits, may_be_empty, substitute, within
from .nodes import Chain, Compare, Delta, Index, Sum, Where, compare

LARGEST_FINITE = 10**18
"""A product of two such numbers is still finite in float32."""


class Guard(NamedTuple):
    """A test and the outcome under which a term counts. Negating the test itself would go wrong at NaN."""

    test: Compare
    holds: bool


def product(*factors: Expr) -> Expr:
    """Like `Mul`, but `2 * (x - mu)` stays as it is: multiplied out, it would no longer share `x - mu`."""
    number, others = S.One, []
    for factor in factors:
        coefficient, other = factor.as_coeff_Mul()
        number = number if coefficient is S.One else number * coefficient
        others += [other] * (other is not S.One)
    gathered, rest = (others[0] if len(others) == 1 else sympy.Mul(*others)).as_coeff_Mul()
    number *= gathered
    if number is S.Zero or S.One in (number, rest):
        return rest if number is S.One else number
    return sympy.Mul(number, *sympy.Mul.make_args(rest), evaluate=False)


def guarded(guards: Iterable[Guard], value: Expr) -> Expr:
    """`value` where every guard is met, and exactly zero elsewhere."""
    for test, holds in reversed(dict.fromkeys(guards)):
        value = Where(test, value, 0) if holds else Where(test, 0, value)
    return value


def unguarded(term: Expr) -> tuple[list[Guard], Expr]:
    """Split a product into the guards of its factors and the product of what they guard."""
    guards: list[Guard] = []
    factors = []
    for factor in sympy.Mul.make_args(term):
        if isinstance(factor, Where) and S.Zero in factor.args[1:]:
            holds = factor.args[2] is S.Zero
            inner, factor_value = unguarded(factor.args[1 if holds else 2])
            guards += [Guard(factor.args[0], holds), *inner]
            factors.append(factor_value)
        else:
            factors.append(factor)
    return list(dict.fromkeys(guards)), product(*factors) if guards else term


def total(indices: Sequence[Index], term: Expr, vacant: Vacant = frozenset()) -> Expr:
    """The sum of `term` over `indices`, with deltas contracted and whatever lacks the indices moved in front.

    `sum(p, delta(p, i) * c * x[p, j])` becomes `c * x[i, j]`.
    """
    remaining = list(indices)
    guards, value = unguarded(term)
    while remaining and (solved := solve_for_an_index(remaining, guarded(guards, value))):
        index, solution, in_range = solved
        remaining.remove(index)
        guards, value = unguarded(substitute(guarded([*in_range, *guards], value), {index: solution}))
        guards = [guard for guard in guards if not (is_match(guard) and guard.test.left == guard.test.right)]

    used = free_indices(guarded(guards, value))
    count = sympy.Mul(*(index.size for index in remaining if index not in used))
    summed = [index for index in remaining if index in used]
    inside: list[Expr] = []
    deltas: list[Expr] = []
    outside = [count]
    for factor in sympy.Mul.make_args(value):
        if free_indices(factor).isdisjoint(summed):
            (deltas if isinstance(factor, Delta) else outside).append(factor)
        else:
            inside.append(factor)
    inner = [guard for guard in guards if not free_indices(guard.test).isdisjoint(summed)]
    if inner:
        # A factor that can be infinite must stay under the guard: outside, it would meet the zero.
        inside += [factor for factor in outside if not is_finite(factor, within(vacant, remaining))]
        outside = [factor for factor in outside if is_finite(factor, within(vacant, remaining))]
    # Without terms a sum is zero, whatever stands in front of it, and a size below zero is no count.
    is_safe = bool(remaining) and all(is_finite(factor, vacant) for factor in outside)
    filled = not_empty((index for index in remaining if index not in used or not is_safe), vacant)
    value = product(*outside, Sum(guarded(inner, sympy.Mul(*inside)), *summed))
    return product(*deltas, guarded([*filled, *(guard for guard in guards if guard not in inner)], value))


def not_empty(indices: Iterable[Index], vacant: Vacant) -> list[Guard]:
    return [Guard(compare(index.size, ">", 0), True) for index in indices if may_be_empty(index, vacant)]


def is_finite(expr: Expr, vacant: Vacant) -> bool:
    """Whether `expr` is finite in floats for all values: it is a low power of sizes and indices, and no pole."""
    if expr.is_number:
        return bool(expr.is_real and abs(expr) <= LARGEST_FINITE)
    if expr.is_Pow:
        is_low = expr.exp.is_Rational and abs(expr.exp) <= 2
        return bool(is_low and (expr.exp == 2 or is_positive(expr.base, vacant))) and is_finite(expr.base, vacant)
    if isinstance(expr, (sympy.Add, sympy.Mul, Chain)):
        return all(is_finite(arg, vacant) for arg in expr.args)
    return bool(expr.is_Symbol and expr.is_integer)


def is_scatter(term: Expr) -> bool:
    """Whether a delta in the term says where its values go."""
    body = term.body if isinstance(term, Sum) else term
    return any(isinstance(factor, Delta) for factor in sympy.Mul.make_args(body))


def is_match(guard: Guard) -> bool:
    """Whether the guard says what a delta says: that two integers are equal."""
    test = guard.test
    return test.operator == ("==" if guard.holds else "!=") and is_integral(test.left) and is_integral(test.right)


def solve_for_an_index(indices: Sequence[Index], term: Expr) -> tuple[Index, Expr, list[Guard]] | None:
    """An index that a delta fixes, its value, and the guards that keep that value within the index's size."""
    guards, value = unguarded(term)
    matches = [factor.args for factor in sympy.Mul.make_args(value) if isinstance(factor, Delta)]
    fallback = None
    for sides in matches + [(guard.test.left, guard.test.right) for guard in guards if is_match(guard)]:
        gap = sides[0] - sides[1]
        for index in indices:
            sign = gap.coeff(index)
            solution = index - sign * gap
            if abs(sign) != 1 or index in free_indices(solution):
                continue
            if not (needed := limits(solution, index.size)):
                return index, solution, []
            # Solving `j = 2*t + k` for k would pair every j with every t; left alone, it is a scatter.
            if index in sides and fallback is None:
                fallback = index, solution, [Guard(test, True) for test in needed]
    return fallback
