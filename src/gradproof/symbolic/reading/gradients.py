"""The verdict on each gradient of a program, for one region of sizes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice, product
from typing import NamedTuple

import sympy
from sympy import Expr

from ..algebra.budget import OutOfSteps, Unsupported
from ..algebra.conditions import Condition
from ..algebra.identities import conditions_of_each, listed
from ..algebra.knowledge import Contradiction
from ..algebra.linear import SIGNS_OF
from ..algebra.theory import theory_of
from ..formula import Claim
from ..nodes import Element, rebuilt, size_symbol
from ..notation import show
from ..prove import Counterexample, Proof, counterexamples, prove
from ..prove.verdict import PROOF_STEPS
from ..sums import Guard, guarded
from .claims import Bound, Claims, claims_of
from .draft import ANY_LENGTH
from .entries import flat, indicator
from .program import Program
from .reader import Conventions, Site
from .sizes import Region

MAX_POINTS = 6
"""The most counterexamples to one claim that are run on the real layer."""
MAX_CONVENTIONS = 18
"""The most ways of taking the slopes at the kinks that are tried."""
OFF_BORDERS = "no two kinks meet and no test for equality holds; there it is checked, not proved"


class Point(NamedTuple):
    sizes: dict[str, int]
    values: dict[str, dict[int, float]]
    """By the name of a tensor, and the position among all its entries."""
    limits: dict[str, int] | None
    """For the integer tensors that hold positions, the end of their range."""
    text: str


@dataclass(frozen=True)
class Outcome:
    assumes: tuple[str, ...] = ()
    reason: str = ""
    """Why there is no proof; empty if there is one."""
    is_refuted: bool = False


class Gradients:
    def __init__(
        self, program: Program, truth: Program | Bound, region: Region, try_out: Callable[[Point], str]
    ) -> None:
        """`try_out` raises if the real layer fails at a point, or says why it does not."""
        self.program, self.truth, self.region, self.try_out = program, truth, region, try_out

    def outcomes(self) -> dict[str, Outcome]:
        """By variable. A gradient is right if it is the true one for some valid choice of slopes at the kinks."""
        first = claims_of(self.program, self.truth, self.region, {})
        if not all(self._proof(first, claim) for claim in first.on_axes):
            return dict.fromkeys(first.gradients, Outcome(reason="a subscript of the backward pass may leave its axis"))
        for claim in first.borders:
            if found := next(counterexamples(first.formula, claim), None):
                self.try_out(_point(first, found))
        outcomes = {name: self._outcome(first, name) for name in first.gradients}
        if not (refuted := [name for name, each in outcomes.items() if each.is_refuted]):
            return outcomes
        for conventions in islice(_other_conventions(first.sites), MAX_CONVENTIONS):
            if others := self._with_other_slopes(conventions, [*refuted, *(outcomes.keys() - refuted)]):
                return {name: others[name] for name in outcomes}
        # A counterexample on a kink, or lost in rounding, may hide one that is real.
        for name in refuted:
            for other in islice(counterexamples(first.formula, first.gradients[name]), MAX_POINTS):
                self.try_out(_point(first, other))
        return outcomes

    def _with_other_slopes(self, conventions: Conventions, names: list[str]) -> dict[str, Outcome] | None:
        """The choice must serve all gradients, or a tie could be paid to both sides."""
        claims, found = claims_of(self.program, self.truth, self.region, conventions), {}
        proofs = (prove(claims.formula, claim, explain=False) for claim in claims.unchanged)
        if not all(proof and not proof.assumes for proof in proofs):
            return None
        for name in names:
            found[name] = self._outcome(claims, name)
            if found[name].reason:
                return None
        return found

    def _proof(self, claims: Claims, claim: Claim) -> Proof:
        """A counterexample is run on the real layer. The reason then says why that is no failure."""
        proof = prove(claims.formula, claim, explain=False, has_points=True)
        if (found := proof.counterexample) is None:
            return proof
        why, origins = self.try_out(point := _point(claims, found)), claims.draft.origins
        read = (origins.get(name) for name, _ in found.values if name != claims.scale.name)
        if all(source and source.role != "local" for source in read):
            return replace(proof, reason=f"it differs from the derived gradient at {point.text}, but {why}")
        return replace(proof, reason="it does not hold for all values of what the code draws, holds or sorts")

    def _outcome(self, claims: Claims, name: str) -> Outcome:
        if not (proof := self._proof(claims, claims.gradients[name])):
            return Outcome(reason=proof.reason or "", is_refuted=proof.status == "refuted")
        domain = self._domain(claims, claims.gradients[name]) if proof.assumes else Outcome()
        others = (*_ranges(claims), *[OFF_BORDERS] * bool(claims.borders), *claims.draft.notes)
        return replace(domain, assumes=(*domain.assumes, *others))

    def _domain(self, claims: Claims, claim: Claim) -> Outcome:
        """A proof may assume what the true gradient needs to be defined, but not what only the backward pass needs."""
        arrays = claims.formula.arrays
        try:
            needed, further = conditions_of_each(theory_of(claims.formula), claim.left, claim.right, PROOF_STEPS)
        except (OutOfSteps, Unsupported, Contradiction):
            return Outcome(reason="the backward pass was not shown to be defined wherever the gradient is")
        for condition in further:
            outside = (operator for operator in ("<", "==", ">") if not SIGNS_OF[operator] <= condition.signs)
            fails = sympy.Add(*(indicator(condition.expr, operator, 0) for operator in outside))
            if not self._proof(claims, claims.never(guarded((Guard(each, True) for each in condition.guards), fails))):
                text = _in_its_own_names(claims, condition).text(arrays)
                return Outcome(reason=f"the backward pass needs {text}, which the gradient does not")
        return Outcome(listed([_in_its_own_names(claims, each) for each in needed], arrays))


def _point(claims: Claims, found: Counterexample) -> Point:
    sizes = {size_symbol(name): sympy.Integer(size) for name, size in found.sizes.items()}
    names = {name: source.name for name, source in claims.draft.origins.items() if source.role in ("input", "data")}
    shown = {cell: value for cell, value in found.values.items() if cell[0] in names}
    values: dict[str, dict[int, float]] = {}
    for (name, at), value in shown.items():
        lengths = [size.xreplace(sizes) for size in claims.formula.arrays[name].sizes]
        values.setdefault(names[name], {})[int(flat(at, lengths))] = float(value)
    ranges = claims.draft.findings.ranges.items()
    limits = {names[name]: int(size.xreplace(sizes)) for name, size in ranges if name in names and size != ANY_LENGTH}
    own = {name: size for name, size in found.sizes.items() if name != ANY_LENGTH.name}
    text = replace(found, sizes=own, values=shown, indices={}).point
    return Point(own, values, limits, text or "the example's values")


def _in_its_own_names(claims: Claims, condition: Condition) -> Condition:
    """With the definitions that the code has no name for written out."""

    def known(expr: Expr) -> Expr:
        if isinstance(expr, Element) and expr.name in claims.formula.defined.keys() - claims.draft.variables:
            return known(claims.formula.defined[expr.name].body_at(expr.subscripts))
        return rebuilt(expr, known)

    return replace(condition, expr=known(condition.expr), guards=tuple(map(known, condition.guards)))


def _ranges(claims: Claims) -> Iterator[str]:
    findings = claims.draft.findings
    for name, size in findings.ranges.items():
        span = "not negative" if size == ANY_LENGTH else f"in range({show(size)})"
        other = f" or {findings.sentinels[name]}" if name in findings.sentinels else ""
        yield f"{claims.draft.origins[name].name} is {span}{other}"


def _other_conventions(sites: Mapping[Site, int]) -> Iterator[Conventions]:
    """The same change at all kinks first, as when a clamp is open at both ends; then at the fewest."""
    for group in chain([tuple(sites)] * bool(sites), *(combinations(sites, count) for count in range(1, len(sites)))):
        ways = islice(product(*(range(1, sites[site]) for site in group)), MAX_CONVENTIONS)
        yield from (dict(zip(group, each, strict=True)) for each in sorted(ways, key=lambda each: len(set(each))))
