"""Tests that say which step of a recurrence it is."""

from collections.abc import Mapping

import sympy
from sympy import Expr, S

from .indices import extent, is_integral, is_never_negative, limits, substitute
from .nodes import Element, Index
from .sums import Guard, guarded, unguarded

_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def slack(guard: Guard) -> Expr | None:
    """Indices and sizes that add up to zero or more just where the guard is met: `t - 1` for `t > 0` and `t != 0`."""
    test = guard.test
    gap = sympy.expand(test.left - test.right)
    if test.has(Element) or not (is_integral(test.left) and is_integral(test.right)) or not gap.is_polynomial():
        return None
    operator = test.operator if guard.holds else _OPPOSITES[test.operator]
    if operator in ("==", "!="):
        # At one end of its range, a number can differ only to one side.
        distance = next((each for each in (gap, -gap) if _is_certain(each)), None)
        return None if distance is None else -distance if operator == "==" else distance - 1
    return (gap if operator[0] == ">" else -gap) - int(not operator.endswith("="))


def _is_certain(margin: Expr | None) -> bool:
    bounds = None if margin is None else extent(margin)
    return bounds is not None and is_never_negative(bounds[0], margin)


def moved(term: Expr, steps: Mapping[Index, Expr]) -> Expr:
    """The guarded product at another step, and zero if there is no such step. No test is left that cannot fail."""
    if not steps:
        return term
    guards, value = unguarded(substitute(term, steps))
    exists = [Guard(test, True) for index, step in steps.items() for test in limits(step, index.size)]
    known = {slack(guard) for guard in exists} - {None}
    return guarded(
        [*exists, *(each for each in guards if not (slack(each) in known or _is_certain(slack(each))))], value
    )


def only_step(term: Expr, step: Index) -> Expr | None:
    """If a guard of the product is met at the first step alone, or at the last: the product there."""
    guards, value = unguarded(term)
    for guard in guards:
        for edge, margin in (S.Zero, -step), (step.size - 1, step - step.size + 1):
            if slack(guard) == margin:
                return substitute(guarded([each for each in guards if each != guard], value), {step: edge})
    return None
