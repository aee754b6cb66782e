"""Proving or refuting one claim. The algebra and the search for a counterexample check each other."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import sympy

from ..algebra.budget import OutOfSteps, Unsupported, budget
from ..algebra.derivatives import Derivatives
from ..algebra.identities import attempt
from ..algebra.theory import theory_of
from ..closed import difference
from ..formula import Claim, Formula, with_gradients
from ..nodes import Expect
from ..notation import show, show_claim
from .kinks import exception
from .proof import Counterexample, Proof
from .search import Search
from .shrink import Shrinker

PROOF_STEPS = 600_000
FIRST_PROOF_STEPS = 80_000
"""Enough for nearly every true claim. A false one would use them all, so the search comes before the rest.

A recurrence gets three times as many, since they are shared among unfolding, induction and the tactics.
"""
FIRST_LOOK = 3, 6_000
"""Trials and steps. Most false claims fail at the first points tried, long before the algebra would give up."""
SECOND_LOOK = 12, 15_000
"""After a proof: is the claim defined anywhere, are its assumptions harmless, and do the numbers agree?"""
LAST_GLANCE = 12, 3_000
"""The same, after a proof that assumes nothing."""
FULL_SEARCH = 400, 120_000


def prove(formula: Formula, claim: Claim, *, explain: bool = True, has_points: bool = False) -> Proof:
    """Prove or refute a claim, for all sizes, values and free indices. Every machine gives the same answer.

    With `explain`, a refutation has a plain counterexample and says how the sides differ. With `has_points`, the
    assumptions are known to hold somewhere, if only at sizes too large for the search.
    """
    text = show_claim(formula, claim)
    try:
        if claim.steps:
            links = (prove(formula, each, explain=explain, has_points=has_points) for each in claim.steps)
            return _of_chain(formula, claim, text, links)
        search = _search(formula, claim)
        proof = _verdict(search, Proof("undecided", text), has_points)
        return _explained(formula, search, proof) if explain and proof.counterexample else proof
    except (OutOfSteps, RecursionError):
        return Proof("undecided", text, reason="the claim is too large to work through")
    except Unsupported as error:
        return Proof("undecided", text, reason=str(error))


def _of_chain(formula: Formula, chain: Claim, text: str, links: Iterable[Proof]) -> Proof:
    before: list[Proof] = []
    for number, link in enumerate(links, 1):
        if link.status == "refuted":
            doubts = "".join(f" (step {n} is undecided)" for n, each in enumerate(before, 1) if not each)
            return replace(link, claim=text, step=f"step {number} is wrong{doubts}: {link.claim.splitlines()[-1]}")
        before.append(link)
    for number, link in enumerate(before, 1):
        if not link:
            return replace(link, claim=text, step=f"step {number} is undecided: {link.claim.splitlines()[-1]}")
    assumes = tuple(dict.fromkeys(condition for link in before for condition in link.assumes))
    if not any(len(link.assumes) == len(assumes) for link in before):  # What two steps assume may be contradictory.
        left, right = (sympy.Add(*(each.written[side] for each in chain.steps), evaluate=False) for side in (0, 1))
        search = _search(formula, replace(chain, written=(left, right)))
        search.run(*SECOND_LOOK)
        if search.nowhere_defined:
            search.run(*FULL_SEARCH)
        if search.nowhere_defined:
            return Proof("undecided", text, reason=_without_points(search))
    return Proof("proved", text, assumes)


def _without_points(search: Search) -> str:
    return f"no point was found at which the claim is defined: {search.obstacle}"


def counterexamples(formula: Formula, claim: Claim) -> Iterator[Counterexample]:
    """All that a full search finds."""
    search = _search(formula, claim)
    return iter(lambda: search.run(*FULL_SEARCH), None)


def _search(formula: Formula, claim: Claim) -> Search:
    derivatives = Derivatives(theory_of(formula))
    with budget(PROOF_STEPS):
        search = Search(derivatives, claim)
        derivatives.expanded(claim.left - claim.right)
    return search


def _explained(formula: Formula, search: Search, proof: Proof) -> Proof:
    if search.found is not None:
        failure = Shrinker(search, *search.found).run()
        with suppress(OutOfSteps, Unsupported), budget(PROOF_STEPS):
            if plainer := search.confirmed(failure.point, failure.at, continued=False):
                except_on = exception(search, failure) if failure.is_on_kink else None
                proof = replace(proof, counterexample=plainer, exception=except_on)
    gap = difference(formula, search.claim.left, search.claim.right)
    return proof if gap is None else replace(proof, difference=show(gap, with_gradients(formula.arrays)))


def _verdict(search: Search, proof: Proof, has_points: bool) -> Proof:
    claim, theory = search.claim, search.derivatives.theory
    if any(side.has(Expect) for side in claim.written) and any(map(theory.is_noisy, theory.forward.assumptions)):
        raise Unsupported("expect takes the noise as uniform, but the formula assumes something else of it")
    if found := search.run(*FIRST_LOOK):
        return _refuted(proof, found)
    outcome = attempt(theory_of(theory.forward), *claim.written, FIRST_PROOF_STEPS * (3 if theory.states else 1))
    if not outcome.proved:
        if found := search.run(*FULL_SEARCH):
            return _refuted(proof, found)
        outcome = attempt(theory_of(theory.forward), *claim.written, PROOF_STEPS)
    proved, assumes, reason = outcome
    if proved and (found := search.run(*(SECOND_LOOK if assumes else LAST_GLANCE))):
        return _refuted(proof, found)
    if proved and has_points and not assumes:
        return replace(proof, status="proved")
    if proved and search.nowhere_defined and (found := search.run(*FULL_SEARCH)):
        return _refuted(proof, found)
    if search.nowhere_defined:
        return replace(proof, reason=_without_points(search))
    if not proved:
        return replace(proof, reason=reason + "; no counterexample was found" * search.defined)
    if search.unreal:
        where = " and ".join(assumes)
        reason = f"it holds where {where}, but takes a root or logarithm of a negative number at {search.unreal.point}"
        return replace(proof, reason=f"{reason}; state the domain with assume")
    return replace(proof, status="proved", assumes=assumes)


def _refuted(proof: Proof, found: Counterexample) -> Proof:
    return replace(proof, status="refuted", counterexample=found)
