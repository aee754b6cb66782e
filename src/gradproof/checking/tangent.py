"""Forward mode. Without a reference, it must be the transpose of the backward pass, which has been judged."""

import math
import statistics
from dataclasses import replace

from torch import Tensor

from gradproof.checking.bench import Bench, Itself
from gradproof.checking.call import Call, LayerError
from gradproof.checking.compare import outright
from gradproof.checking.evidence import Evidence, Reading, bounded
from gradproof.checking.tensors import Cotangents, Tensors, all_finite, finite, narrow, norm, wide
from gradproof.checking.truth.reference import Reference, widened
from gradproof.checking.truth.search import POLICY
from gradproof.results import Finding

NEIGHBOURS, SIGMAS = 12, 4


def judge_tangents(bench: Bench, reference: Reference | None) -> list[Reading]:
    """A reading for each variable alone. With several, they are then moved together."""
    draws = [narrow(bench.draws.signed(x), x) for x in bench.call.point]
    readings = []
    for index, slot in enumerate(bench.call.variables):
        tangents = [draw if k == index else None for k, draw in enumerate(draws)]
        readings.append(_named(_judge(bench, reference, tangents), slot.name))
    if len(draws) > 1 and not any(reading.failed for reading in readings):
        together = _judge(bench, reference, draws)
        readings += [_named(together, "all arguments")] if together.failed else []
    return readings


def _named(reading: Reading, name: str) -> Reading:
    return replace(reading, key=f"{name} (jvp)", finding=replace(reading.finding, label=f"jvp in {name}"))


def _judge(bench: Bench, reference: Reference | None, tangents: Cotangents) -> Reading:
    claimed = [t.clone() for t in bench.call.tangents(bench.call.point, tangents)]
    if reference is not None:
        try:
            expected = reference.call.tangents(reference.call.point, widened(tangents))
        except LayerError:
            pass  # The reference has no forward mode; the layer's backward pass stands in.
        else:
            pairs = zip(expected, bench.used, strict=True)
            return reference.judge_outputs("tangent", claimed, [t * used for t, used in pairs], Call.tangents, tangents)
    # The second cotangent follows the claim, so that an error common to all entries adds up.
    aligned = bench.as_cotangents([bench.draws.signed(t).copysign(finite(wide(t))) for t in claimed])
    readings = [_transposed(bench, tangents, claimed, cotangents) for cotangents in (bench.cotangents, aligned)]
    return next((reading for reading in readings if reading.failed), None) or _at_the_point(
        bench, tangents, claimed, readings[1]
    )


def _sides(
    outputs: Tensors, cotangents: Cotangents, gradients: Tensors, tangents: Cotangents
) -> tuple[float, float, float]:
    """v . (J t), (J' v) . t, and the size of their terms."""

    def product(tensors: Tensors, seeds: Cotangents) -> list[Tensor]:
        return [(wide(a) * wide(b)).where(b != 0, 0.0) for a, b in zip(tensors, seeds, strict=True) if b is not None]

    forward, backward = product(outputs, cotangents), product(gradients, tangents)
    terms = math.hypot(*map(norm, (*forward, *backward)))
    return sum(p.sum().item() for p in forward), sum(p.sum().item() for p in backward), terms


def _transposed(bench: Bench, tangents: Cotangents, claimed: Tensors, cotangents: Cotangents) -> Reading:
    gradients = bench.backward(cotangents)
    forward, backward, terms = _sides(claimed, cotangents, gradients, tangents)
    unit = outright(bench.precision)
    allowance = (unit + POLICY + bench.approx) * (terms + abs(forward) / 2) + bench.precision.tiny
    residual = forward - backward
    if math.isfinite(residual) and abs(residual) > allowance:
        # Rounding, or another choice at a kink, does not persist at the neighbours; an error does.
        residuals = []
        for _ in range(NEIGHBOURS):
            moves = [bench.draws.signed(x) for x in bench.call.point]
            outputs = Itself(bench, Call.tangents, tangents).nearby(moves)
            if outputs and (nearby := Itself(bench, Call.gradients, cotangents).nearby(moves)):
                a, b, _ = _sides(outputs, cotangents, nearby, tangents)
                residuals += [a - b] if math.isfinite(a - b) else []
        if len(residuals) > 2:
            residual, allowance = statistics.fmean(residuals), allowance + SIGMAS * statistics.stdev(residuals)
    if abs(residual) <= allowance:
        resolution = allowance / abs(forward) if allowance < abs(forward) else None
        return Reading("", Finding("", "pass", margin=abs(residual) / allowance, resolution=resolution))
    detail = (
        f"forward mode gives a slope of {forward:.6g} where the backward pass gives {backward:.6g} ± {allowance:.1g}"
    )
    index = next((k for k, tangent in enumerate(claimed) if not all_finite(tangent)), 0)
    evidence = Evidence("tangent", index, tangents, wide(claimed[index]))
    return Reading("", Finding("", "fail", detail, margin=bounded(abs(residual) / allowance)), evidence)


def _at_the_point(bench: Bench, tangents: Cotangents, claimed: Tensors, passed: Reading) -> Reading:
    itself = Itself(bench, Call.tangents, tangents)
    if nearby := itself.nearby([bench.draws.signed(x) for x in bench.call.point]):
        for index, comparison in enumerate(bench.compare_with_itself(claimed, nearby, Call.tangents, tangents)):
            if not comparison.agrees:
                return bench.wrong(comparison, "tangent", index, tangents)
    return passed
