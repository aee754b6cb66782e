"""Proving or refuting one claim. The algebra and the search for a counterexample check each other."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..algebra.budget import OutOfSteps, Unsupported, budget
from ..algebra.derivatives import Derivatives
from ..algebra.identities import attempt
from ..algebra.theory import theory_of
from ..closed import difference
from ..formula import Claim, Formula, with_gradients
from ..nodes import Expect
from ..notation import show, show_claim
from .proof import Counterexample, Proof
from .search import Search

PROOF_STEPS = 600_000
FIRST_PROOF_STEPS = 80_000
"""Enough for nearly every true claim. A false one would use them all, so the search comes before the rest."""
FIRST_LOOK = 3, 6_000
"""Trials and steps. Most false claims fail at the first points tried, long before the algebra would give up."""
SECOND_LOOK = 12, 15_000
"""After a proof: is the claim defined anywhere, are its assumptions harmless, and do the numbers agree?"""
LAST_GLANCE = 12, 3_000
"""The same, after a proof that assumes nothing."""
FULL_SEARCH = 400, 120_000


def prove(formula: Formula, claim: Claim, *, explain: bool = True, has_points: bool = False) -> Proof:
    """Prove or refute a claim, for all sizes, values and free indices. Every machine gives the same answer.

    With `explain`, a refutation has the difference of the two sides, if that is short. With `has_points`, the
    assumptions are known to hold somewhere, if only at sizes too large for the search.
    """
    text = show_claim(formula, claim)
    if claim.steps:
        return _of_chain(text, (prove(formula, each, explain=explain, has_points=has_points) for each in claim.steps))
    try:
        proof = _verdict(formula, claim, Proof("undecided", text), has_points)
        gap = difference(formula, claim.left, claim.right) if explain and proof.counterexample else None
        return proof if gap is None else replace(proof, difference=show(gap, with_gradients(formula.arrays)))
    except (OutOfSteps, RecursionError):
        return Proof("undecided", text, reason="the claim is too large to work through")
    except Unsupported as error:
        return Proof("undecided", text, reason=str(error))


def _of_chain(text: str, links: Iterable[Proof]) -> Proof:
    before: list[Proof] = []
    for number, link in enumerate(links, 1):
        if link.status == "refuted":
            doubts = "".join(f" (step {n} is undecided)" for n, each in enumerate(before, 1) if not each)
            return replace(link, claim=text, step=f"step {number} is wrong{doubts}: {link.claim.splitlines()[-1]}")
        before.append(link)
    for number, link in enumerate(before, 1):
        if not link:
            return replace(link, claim=text, step=f"step {number} is undecided: {link.claim.splitlines()[-1]}")
    return Proof("proved", text, tuple(dict.fromkeys(condition for link in before for condition in link.assumes)))


def counterexamples(formula: Formula, claim: Claim) -> Iterator[Counterexample]:
    """All that a full search finds."""
    with budget(PROOF_STEPS):
        search = Search(Derivatives(theory_of(formula)), claim)
    return iter(lambda: search.run(*FULL_SEARCH), None)


def _verdict(formula: Formula, claim: Claim, proof: Proof, has_points: bool) -> Proof:
    derivatives = Derivatives(theory_of(formula))
    theory = derivatives.theory
    if any(side.has(Expect) for side in claim.written) and any(map(theory.is_noisy, formula.assumptions)):
        raise Unsupported("expect takes the noise as uniform, but the formula assumes something else of it")
    with budget(PROOF_STEPS):
        search = Search(derivatives, claim)
        derivatives.expanded(claim.left - claim.right)
    if found := search.run(*FIRST_LOOK):
        return _refuted(proof, found)
    outcome = attempt(derivatives.theory, *claim.written, FIRST_PROOF_STEPS)
    if not outcome.proved:
        if found := search.run(*FULL_SEARCH):
            return _refuted(proof, found)
        outcome = attempt(derivatives.theory, *claim.written, PROOF_STEPS)
    proved, assumes, reason = outcome
    if proved and (found := search.run(*(SECOND_LOOK if assumes else LAST_GLANCE))):
        return _refuted(proof, found)
    if proved and has_points and not assumes:
        return replace(proof, status="proved")
    if proved and search.nowhere_defined and (found := search.run(*FULL_SEARCH)):
        return _refuted(proof, found)
    if search.nowhere_defined:
        return replace(proof, reason=f"no point was found at which the claim is defined: {search.obstacle}")
    if not proved:
        return replace(proof, reason=reason + "; no counterexample was found" * search.defined)
    if search.unreal:
        where = " and ".join(assumes)
        reason = f"it holds where {where}, but takes a root or logarithm of a negative number at {search.unreal.point}"
        return replace(proof, reason=f"{reason}; state the domain with assume")
    return replace(proof, status="proved", assumes=assumes)


def _refuted(proof: Proof, found: Counterexample) -> Proof:
    return replace(proof, status="refuted", counterexample=found)
