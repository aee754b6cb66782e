"""Proving that a claim fails nowhere but on its kinks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import sympy
from sympy import S

from ..algebra.budget import OutOfSteps, Unsupported, budget
from ..algebra.conditions import Condition, Kinks
from ..algebra.identities import attempt_given
from ..algebra.linear import NULL
from ..algebra.theory import theory_of
from ..functions import Abs, Floor
from ..indices import free_indices
from ..nodes import Index
from ..notation import Arrays, show
from .evaluate import At, Evaluator, Gap, Undefined
from .search import Search
from .shrink import GENERIC, Failure

STEPS = 300_000
STEPS_PER_PROOF = 80_000
GENERIC_POINTS = 4


def exception(search: Search, failure: Failure) -> str | None:
    """Such as "holds except where x[i] = 0". Numbers only choose the kinks: the sentence rests on a proof."""
    claim, theory = search.claim, theory_of(search.derivatives.theory.forward)
    with suppress(OutOfSteps, Unsupported), budget(STEPS):
        avoided = _rare(search, Kinks(search.derivatives, claim.indices, ()).of_claim(*claim.written))
        evaluator = search.evaluator(failure.point)
        avoided.sort(key=lambda each: each.expr.has(Floor))  # A staircase excepts the most, so it comes last.
        met = [each for each in avoided if not _holds(evaluator, each, failure.at)]
        if not met:
            return None
        for kept in dict.fromkeys([(met[0],), tuple(met), tuple(avoided)]):
            if (outcome := attempt_given(theory, *claim.written, STEPS_PER_PROOF, kept)).proved:
                break
        else:
            return None
        for each in reversed(kept):
            fewer = tuple(other for other in kept if other != each)
            if (
                set(fewer) & set(met)
                and (spared := attempt_given(theory, *claim.written, STEPS_PER_PROOF // 4, fewer))[0]
            ):
                kept, outcome = fewer, spared
        places = ", or ".join(dict.fromkeys(_text(each, theory.formula.arrays) for each in kept))
        return f"holds except where {places}" + f", assuming {', '.join(outcome.assumes)}" * bool(outcome.assumes)
    return None


def _rare(search: Search, conditions: Sequence[Condition]) -> list[Condition]:
    """Those that ordinary points meet. `max(x, 0) = 0` is no kink, but half of all points."""
    evaluators: list[tuple[Evaluator, list[At]]] = []
    pools = GENERIC, [value for value in GENERIC if value > 0]
    defaults = {each.symbol: Fraction(each.default.p, each.default.q) for each in search.formula.constants}
    for n in range(4 * GENERIC_POINTS):
        sizes = {size: Fraction(search.pick((2, 2, 3)) + n // 8) for size in search.sizes}
        evaluator = search.evaluator(search.drawn(defaults | sizes, pools[n % 4 == 3]))
        with suppress(Undefined):
            if len(evaluators) < GENERIC_POINTS and search.has_values(evaluator):
                search.admit(evaluator)
                evaluators.append((evaluator, search.places(evaluator)))

    def is_met(condition: Condition) -> bool:
        return bool(evaluators) and all(_holds(each, condition, at) for each, places in evaluators for at in places)

    # A condition is of more use to a proof without the guards that it can spare.
    options = ([_unguarded(each), each] for each in conditions)
    return list(dict.fromkeys(filter(None, (next(filter(is_met, each), None) for each in options))))


def _unguarded(condition: Condition) -> Condition:
    return replace(condition, guards=(), indices=condition.indices & free_indices(condition.expr))


def _holds(evaluator: Evaluator, condition: Condition, at: At) -> bool:
    try:
        return all(
            evaluator.sign(evaluator.gap(Gap(condition.expr, S.Zero, place))) in condition.signs
            for place in evaluator.all_values(tuple(sorted(condition.indices, key=Index.sort_key)), at)
            if all(evaluator.holds(guard, place) for guard in condition.guards)
        )
    except Undefined:
        return False


def _text(condition: Condition, arrays: Arrays) -> str:
    """Where it fails."""
    if condition.signs == NULL:
        is_attained = (condition.expr + 1).body.args[0]
        text = f"{show(is_attained.right, arrays)} is tied"
    else:
        gap = condition.expr.replace(Abs, lambda u: Abs(-u if u.could_extract_minus_sign() else u))
        terms = sympy.Add.make_args(gap)
        moved = [term for term in terms if (term.is_number or term.could_extract_minus_sign()) and len(terms) > 1]
        moved = [term for term in moved if term.is_number] if len(moved) == len(terms) else moved
        left, right = gap - sympy.Add(*moved), -sympy.Add(*moved)
        left, right = (-left, -right) if left.could_extract_minus_sign() else (left, right)
        text = f"{show(left, arrays)} = {show(right, arrays)}"
    text = " and ".join([text, *(show(guard, arrays) for guard in condition.guards)])
    names = sorted(index.name for index in condition.indices if index.name != "...")
    return text + f" for some {', '.join(names)}" * bool(names)
