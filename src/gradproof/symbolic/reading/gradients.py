"""A backward pass as claims about the gradient of a forward pass, for one region of sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, combinations, islice, product
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..algebra.budget import OutOfSteps, Unsupported
from ..algebra.conditions import Condition
from ..algebra.identities import conditions_of_each, listed
from ..algebra.knowledge import Contradiction
from ..algebra.linear import ANY
from ..algebra.theory import theory_of
from ..formula import Argument, Claim, Formula
from ..nodes import Element, element, rebuilt, size_symbol
from ..notation import show
from ..prove import Counterexample, counterexamples, prove
from ..prove.verdict import PROOF_STEPS
from ..sums import Guard, guarded
from .draft import Draft, finite
from .entries import Array, flat, indicator
from .given import Given
from .operators.elementwise import BORDER
from .program import Program, Unreadable
from .reader import Conventions, Reader, Site, settled
from .sizes import Region, declare

MAX_POINTS = 6
MAX_CONVENTIONS = 18
"""The most ways of taking the slopes at the kinks that are tried."""


class Bound(NamedTuple):
    """A formula, and for each of its arguments the name of a tensor of the call, or a number."""

    formula: Formula
    arguments: Mapping[str, str | float]


class Point(NamedTuple):
    """Where the prover finds the two gradients different."""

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


@dataclass(frozen=True)
class Reading:
    formula: Formula
    claims: dict[str, Claim]
    """By the name of the variable."""
    unchanged: list[Claim]
    """That the outputs are the same, with borders on their other side."""
    draft: Draft
    sites: dict[Site, int]
    scale: str
    """The cotangent of the formula's one output."""


class Gradients:
    def __init__(
        self, program: Program, truth: Program | Bound, region: Region, try_out: Callable[[Point], str]
    ) -> None:
        """`truth` may be the program itself. `try_out` raises if the real layer fails at a point, or says why not."""
        self.program, self.truth, self.region, self.try_out = program, truth, region, try_out

    def outcomes(self) -> dict[str, Outcome]:
        """By variable. A gradient is right if it is the true one for some valid choice of slopes at the kinks."""
        first = self._reading({})
        found = {name: self._outcome(first, name) for name in first.claims}
        for conventions in islice(_other_conventions(first.sites), MAX_CONVENTIONS):
            if not any(each.is_refuted for each in found.values()):
                break
            # The choice must serve all gradients, or a tie could be paid to both sides.
            reading, others = self._reading(conventions), {}
            proofs = (prove(reading.formula, claim, explain=False) for claim in reading.unchanged)
            if all(proof and not proof.assumes for proof in proofs):
                for name in sorted(found, key=lambda name: not found[name].reason):
                    others[name] = self._outcome(reading, name)
                    if others[name].reason:
                        break
                else:
                    return {name: others[name] for name in found}
        return {
            name: self._outcome(first, name, is_last=True) if each.is_refuted else each for name, each in found.items()
        }

    def _outcome(self, reading: Reading, name: str, is_last: bool = False) -> Outcome:
        formula, claim = reading.formula, reading.claims[name]
        proof = prove(formula, claim, explain=False, has_points=True)
        if proof.counterexample:
            return Outcome(reason=self._tried(reading, claim, proof.counterexample, is_last), is_refuted=True)
        if not proof:
            return Outcome(reason=proof.reason or "")
        domain = self._domain(reading, claim) if proof.assumes else Outcome()
        ranges = [
            _range(each, reading.draft.origins[each.name].name)
            for each in formula.arguments
            if each.name in reading.draft.findings.ranges
        ]
        return replace(domain, assumes=(*domain.assumes, *ranges, *reading.draft.notes))

    def _tried(self, reading: Reading, claim: Claim, found: Counterexample, is_last: bool) -> str:
        """One on a kink, or lost in rounding, may hide another that is real."""
        point = self._point(reading, found)
        why = self.try_out(point)
        for other in islice(counterexamples(reading.formula, claim), MAX_POINTS * is_last):
            self.try_out(self._point(reading, other))
        origins = reading.draft.origins
        if all(name in origins and origins[name].role != "local" for name, _ in found.values if name != reading.scale):
            return f"as exact mathematics it is wrong at {point.text}, but {why}"
        return "it does not hold for all values of the tensors that the code draws, holds or sorts"

    def _domain(self, reading: Reading, claim: Claim) -> Outcome:
        """A proof may assume what the true gradient needs to be defined, but not what only the backward pass needs."""
        formula = reading.formula
        try:
            needed, further = conditions_of_each(theory_of(formula), claim.left, claim.right, PROOF_STEPS)
        except (OutOfSteps, Unsupported, Contradiction):
            return Outcome(reason="the backward pass was not shown to be defined wherever the gradient is")
        for condition in further:
            fails = sympy.Add(
                *(indicator(condition.expr, "<=>"[sign + 1] + "=" * (not sign), 0) for sign in ANY - condition.signs)
            )
            proof = prove(
                formula,
                reading.draft.builder.claim(guarded((Guard(each, True) for each in condition.guards), fails), S.Zero),
                explain=False,
            )
            if proof.counterexample:
                self.try_out(self._point(reading, proof.counterexample))
            if not proof:
                text = _in_its_own_names(reading, condition).text(formula.arrays)
                return Outcome(reason=f"the backward pass needs {text}, which the gradient does not")
        return Outcome(listed([_in_its_own_names(reading, each) for each in needed], formula.arrays))

    def _reading(self, conventions: Conventions) -> Reading:
        programs = [self.program, *([self.truth] if isinstance(self.truth, Program) else [])]
        return settled(self.region, programs, lambda draft: self._read(draft, conventions), for_proof=True)

    def _read(self, draft: Draft, conventions: Conventions) -> Reading:
        program, shared = self.program, dict[str, Array]()
        layer = Reader(program, draft, shared)
        arguments = layer.arguments()
        layer.run(program.forward)
        outputs, usual, sites = self._true_outputs(draft, layer, shared, conventions)
        pairs = list(zip(outputs, map(layer.array, program.cotangents), strict=True))
        # Definitions cannot read cotangents. So these are data, and the loss is their product with the outputs.
        terms = (draft.summed(y.shape, lambda *at, y=y, v=v: y.at(*at) * v.at(*at)) for y, v in pairs)
        body = sympy.Add(*terms)
        scale = element(f"d{draft.output('loss', Array((), lambda: body)).name}")
        sites = dict(sites)
        layer.run(program.backward)
        claims, names = {}, {source.name: name for name, source in draft.origins.items() if source.role == "input"}
        for value, gradient in program.gradients.items():
            shape = arguments[name := program.sources[value].name].shape
            indices, at = draft.subscripts(shape)
            claimed = S.Zero if gradient is None else finite(layer.array(gradient).at(*at))
            true = element(f"d{names[name]}", tuple(draft.apart(at, shape)))
            claims[name] = _claim(draft, indices, true, scale * claimed)
        unchanged = []
        for y, other in zip(outputs, usual, strict=False):
            indices, at = draft.subscripts(y.shape)
            unchanged.append(_claim(draft, indices, y.at(*at), other.at(*at)))
        for test in self.region.tests:
            draft.builder.assume(test)
        declare(draft.builder, self.region.free)
        return Reading(draft.builder.formula(), claims, unchanged, draft, sites, scale.name)

    def _true_outputs(
        self, draft: Draft, layer: Reader, shared: dict[str, Array], conventions: Conventions
    ) -> tuple[list[Array], list[Array], dict[Site, int]]:
        """The outputs; the same as written, if a border was moved; and the kinks, which fill as entries are read."""
        shapes = [layer.shape(value) for value in self.program.outputs]
        if isinstance(self.truth, Bound):
            formula, sources = self.truth
            given = Given(formula, draft, {k: shared[v] if isinstance(v, str) else v for k, v in sources.items()})
            return [given.output(*each) for each in zip(formula.outputs, shapes, strict=True)], [], {}

        def read(conventions: Conventions, truth: Program = self.truth) -> tuple[list[Array], dict[Site, int]]:
            reader = Reader(truth, draft, shared, conventions, layer.reads_positions)
            reader.run(truth.forward)
            return [reader.array(value) for value in truth.outputs], reader.sites

        outputs, sites = read(conventions)
        if [y.shape for y in outputs] != shapes:
            raise Unreadable("the outputs of the reference have other shapes")
        return outputs, read({})[0] if any(name == BORDER for _, name in conventions) else [], sites

    def _point(self, reading: Reading, found: Counterexample) -> Point:
        sizes = {size_symbol(name): sympy.Integer(size) for name, size in found.sizes.items()}
        values: dict[str, dict[int, float]] = {}
        shown: dict[tuple[str, tuple[int, ...]], Fraction] = {}
        origins = {name: source for name, source in reading.draft.origins.items() if source.role in ("input", "data")}
        for (name, at), value in found.values.items():
            if name in origins:
                lengths = [size.xreplace(sizes) for size in reading.formula.arrays[name].sizes]
                values.setdefault(origins[name].name, {})[int(flat(at, lengths))] = float(value)
                shown[name, at] = value
        ranges = reading.draft.findings.ranges.items()
        limits = {origins[name].name: int(size.xreplace(sizes)) for name, size in ranges if name in origins}
        return Point(found.sizes, values, limits, replace(found, values=shown, indices={}).point)


def _claim(draft: Draft, indices: Sequence[Expr], left: Expr, right: Expr) -> Claim:
    return draft.builder.claim(*draft.lettered(indices, sympy.Tuple(left, right))[1])


def _in_its_own_names(reading: Reading, condition: Condition) -> Condition:
    """With the definitions that the code has no name for written out."""

    def known(expr: Expr) -> Expr:
        if isinstance(expr, Element) and expr.name in reading.formula.defined.keys() - reading.draft.variables:
            return known(reading.formula.defined[expr.name].body_at(expr.subscripts))
        return rebuilt(expr, known)

    return replace(condition, expr=known(condition.expr), guards=tuple(map(known, condition.guards)))


def _range(argument: Argument, name: str) -> str:
    assert argument.choices
    other = argument.choices.sentinel
    return f"{name} is in range({show(argument.choices.size)})" + f" or {other}" * (other is not None)


def _other_conventions(sites: Mapping[Site, int]) -> Iterator[Conventions]:
    """The same change at all kinks first, as when a clamp is open at both ends; then at the fewest."""
    groups = chain([tuple(sites)] * bool(sites), *(combinations(sites, count) for count in range(1, len(sites))))
    for group in groups:
        ways = sorted(product(*(range(1, sites[site]) for site in group[:4])), key=lambda each: len(set(each)))
        yield from ({site: each[min(n, 3)] % sites[site] for n, site in enumerate(group)} for each in ways)
