"""Proving or refuting one claim. The algebra and the search for a counterexample check each other."""

from collections.abc import Sequence
from dataclasses import replace

from ..algebra.budget import OutOfSteps, Unsupported, budget
from ..algebra.conditions import Condition
from ..algebra.identities import conditions_for
from ..algebra.knowledge import Contradiction
from ..algebra.theory import Derivatives, theory_of
from ..formula import Claim, Formula
from ..indices import free_indices, substitute
from ..nodes import Index
from ..notation import show
from .proof import Counterexample, Proof
from .search import Search

PROOF_STEPS = 600_000
FIRST_LOOK = 3, 6_000
"""Trials and steps. Most false claims fail at the first points tried, long before the algebra would give up."""
SECOND_LOOK = 12, 15_000
"""After a proof that assumes something: is the claim defined anywhere, and is the assumption harmless?"""
FULL_SEARCH = 400, 300_000


def prove(formula: Formula, claim: Claim) -> Proof:
    """Prove or refute a claim, for all sizes, values and free indices. Every machine gives the same answer."""
    text = " = ".join(show(side, as_written=True) for side in claim.written)
    try:
        with budget(PROOF_STEPS + FIRST_LOOK[1] + SECOND_LOOK[1] + 2 * FULL_SEARCH[1]):
            return _verdict(formula, claim, Proof("undecided", text))
    except (OutOfSteps, RecursionError):
        return Proof("undecided", text, reason="the claim is too large to work through")
    except Unsupported as error:
        return Proof("undecided", text, reason=str(error))


def _verdict(formula: Formula, claim: Claim, proof: Proof) -> Proof:
    derivatives = Derivatives(theory_of(formula))
    with budget(PROOF_STEPS):
        search = Search(derivatives, claim)
        derivatives.expanded(claim.left - claim.right)
    if found := search.run(*FIRST_LOOK):
        return _refuted(formula, claim, proof, found)
    assumed, reason = _attempt(derivatives, claim)
    if assumed and (found := search.run(*SECOND_LOOK)):
        return _refuted(formula, claim, proof, found)
    if (assumed is None or (search.obstacle and not search.defined)) and (found := search.run(*FULL_SEARCH)):
        return _refuted(formula, claim, proof, found)
    if search.obstacle and not search.defined:
        return replace(proof, reason=f"no point was found at which the claim is defined: {search.obstacle}")
    if assumed is None:
        return replace(proof, reason=reason + "; no counterexample was found" * search.defined)
    assumes = _listed(assumed)
    if search.unreal:
        where = " and ".join(assumes)
        reason = f"it holds where {where}, but takes a root or logarithm of a negative number at {search.unreal.point}"
        return replace(proof, reason=f"{reason}; state the domain with assume")
    return replace(proof, status="proved", assumes=assumes)


def _attempt(derivatives: Derivatives, claim: Claim) -> tuple[Sequence[Condition] | None, str]:
    """What a proof assumes, or None and why there is none."""
    try:
        with budget(PROOF_STEPS):
            return conditions_for(derivatives, *claim.written), "the two sides were not brought to the same form"
    except (OutOfSteps, RecursionError):
        return None, f"the proof was given up after {PROOF_STEPS:,} steps"
    except Contradiction:
        return None, "the assumptions and the conditions for the claim to be defined contradict each other"
    except Unsupported as error:
        return None, str(error)


def _listed(assumed: Sequence[Condition]) -> tuple[str, ...]:
    """Without a condition that another states for all indices, or in every branch."""

    def pattern(condition: Condition) -> object:
        blank = {index: Index("#", index.size) for index in free_indices(condition.expr)}
        return substitute(condition.expr, blank), len(blank)

    def covers(a: Condition, b: Condition) -> bool:
        general = free_indices(a.expr) <= a.indices and pattern(a) == pattern(b)
        return not a.guards and a.signs <= b.signs and (general or a.expr == b.expr)

    kept: list[Condition] = []
    for condition in assumed:
        if not any(covers(each, condition) for each in kept):
            kept = [each for each in kept if not covers(condition, each)] + [condition]
    return tuple(dict.fromkeys(map(str, kept)))


def _refuted(formula: Formula, claim: Claim, proof: Proof, found: Counterexample) -> Proof:
    return replace(proof, status="refuted", counterexample=found)
