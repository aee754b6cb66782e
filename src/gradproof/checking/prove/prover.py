"""Proving each gradient of a call along each path, and trying the prover's counterexamples on the real layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradproof.checking.api import explain
from gradproof.checking.explore.conditions import NOT_MEANT
from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.failure import Spelling, written_out
from gradproof.checking.explore.sizes import ANY_SIZE
from gradproof.checking.explore.spaces import Space
from gradproof.checking.judge import SECOND_ORDER, judge
from gradproof.checking.layers.pytorch.preparing.against import bound_arguments, reference_for
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.checking.options import Options
from gradproof.checking.prove.naming import signature_of
from gradproof.checking.reading.paths import Path, paths
from gradproof.results import GradientProof, Result
from gradproof.symbolic.reading.claims import Bound
from gradproof.symbolic.reading.gradients import Gradients, Outcome, Point
from gradproof.symbolic.reading.program import Program, Unreadable
from gradproof.symbolic.reading.sizes import Region, Sizes

MAX_LISTED = 16
"""Up to this many combinations of the sizes that the user lists are proved one by one."""
MAX_UNPROVED = 2
"""After this many paths without a proof, the others are not looked at."""


class Refuted(Exception):
    def __init__(self, result: Result, call: LayerCall) -> None:
        self.result, self.call = result, call

    def reproduced(self, said: Callable[[], Spelling]) -> Result:
        text = written_out(said(), self.call)
        return replace(self.result, notes=[*self.result.notes, *[f"reproduce: {text}"] * bool(text)])


class Prover:
    def __init__(self, space: Space, draw: Draw, call: LayerCall, options: Options) -> None:
        self.signature, self.options, self.call = signature_of(space, draw, call), options, call
        limited = {name: options for name, options in space.maker.axes.items() if options is not ANY_SIZE}
        self.allowed = {name: options for name, options in limited.items() if name in self.signature.named}
        self.knows_domain = space.request.inputs is None and len(self.allowed) == len(limited)
        self.reference = None if options.against is None else reference_for(self.call, options.against)

    def proofs(self) -> dict[str, GradientProof]:
        """Raises `Refuted` if the real layer fails at a counterexample."""
        found = self._of_order(1, [slot.name for slot in self.call.variables])
        if self.options.order == 2:
            found |= {name + SECOND_ORDER: proof for name, proof in self._of_order(2, list(found)).items()}
        return {name: replace(each, assumes=[*each.assumes, *self.signature.options]) for name, each in found.items()}

    def _of_order(self, order: int, names: Sequence[str]) -> dict[str, GradientProof]:
        outcomes: dict[str, list[tuple[str, Outcome]]] = {name: [] for name in names}
        failures = 0
        for path in paths(self.signature, self._start(), partial(self._programs, order)):
            found = self._along(path, names)
            for name in names:
                # At second order, the gradient for a cotangent has no name of its own, and counts for all.
                others = [each for key, each in found.items() if key not in names and each.reason]
                outcomes[name].append((self.signature.text(path.region), [*others, found[name]][0]))
            if (failures := failures + any(each.reason for each in found.values())) == MAX_UNPROVED:
                break
        return {name: _joined(each) for name, each in outcomes.items()}

    def _start(self) -> list[Region]:
        regions = [self.signature.whole]
        for name, options in self.allowed.items():
            is_listed = len(regions) * len(options) <= MAX_LISTED
            hull = options if isinstance(options, range) else range(options[0], options[-1] + 1)
            regions = [part for each in regions for part in each.within(name, list(options) if is_listed else hull)]
        return regions

    def _programs(self, order: int, region: Region, sizes: Sizes) -> list[Program]:
        reference = self.reference
        with isolated(self.options.seed, self.call, reference):
            programs = [self.signature.program(self.call, region, sizes, order)]
            if reference and not reference.formula and order == 1 and not programs[0].error:
                programs.append(self.signature.program(reference, region, sizes, as_autograd=True))
        return programs

    def _along(self, path: Path, names: Sequence[str]) -> dict[str, Outcome]:
        region, programs, obstacle = path
        found = self._outcomes(path, names)
        # At unnamed sizes, a backward pass that raises only says which sizes it is for.
        is_named = {name for test in region.tests for name in region.sizes_in(test)} <= set(self.signature.named)
        is_open = programs and (is_named or not obstacle) and any(each.reason for each in found.values())
        if is_open and (sizes := region.example()):
            self._try_out(region, Point(dict(sizes), {}, None, ", ".join(f"{k} = {n}" for k, n in sizes.items())))
        return found

    def _outcomes(self, path: Path, names: Sequence[str]) -> dict[str, Outcome]:
        region, programs, obstacle = path
        try:
            if obstacle:
                raise Unreadable(obstacle)
            truth: Program | Bound = programs[-1]
            if programs[-1].has_own_rule and len(programs) > 1:
                raise Unreadable("the reference has a hand-written backward pass, a hook or a padding row itself")
            if self.reference and self.reference.formula and not programs[0].is_second_order:
                truth = Bound(self.reference.formula.formula, bound_arguments(self.call, self.reference.formula))
            return Gradients(programs[0], truth, region, partial(self._try_out, region)).outcomes()
        except Unreadable as error:
            return dict.fromkeys(names, Outcome(reason=f"it cannot be read: {error}"))

    def _try_out(self, region: Region, point: Point) -> str:
        """Why the point is no failure of the real layer."""
        is_allowed = all(region.length(name, point.sizes) in options for name, options in self.allowed.items())
        if not (is_allowed and self.knows_domain):
            return "that may be outside what inputs= or sizes= allow"
        if not self.signature.is_like_the_example(region, point):
            return "the example has no such values among its arguments without a gradient"
        call = self.signature.resized(region, point.sizes, point.values, point.limits)
        if (report := judge(call, replace(self.options, probes=[]))).failures:
            result = explain(report)
            raise Refuted(
                replace(result, notes=[f"found by the prover, at {point.text}", NOT_MEANT, *result.notes]), call
            )
        return "`check` does not fail there"


def _joined(outcomes: Sequence[tuple[str, Outcome]]) -> GradientProof:
    proved = [(sizes, outcome) for sizes, outcome in outcomes if not outcome.reason]
    assumes = list(dict.fromkeys(each for _, outcome in proved for each in outcome.assumes))
    gaps = [
        outcome.reason if not proved else f"for {sizes}, {outcome.reason}"
        for sizes, outcome in outcomes
        if outcome.reason
    ]
    gaps += ["the forward pass refuses all the sizes that were traced"] * (not outcomes)
    return GradientProof("undecided" if gaps else "proved", [sizes for sizes, _ in proved], assumes, "".join(gaps[:1]))
