"""Finding a step at which a line says something, and making sure of a mismatch before it is believed."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradproof.checking.bench import Bench, Itself
from gradproof.checking.call import Call
from gradproof.checking.tensors import Cotangents, Tensors, finite, narrow, norm, typical, wide
from gradproof.checking.truth.line import CLEAR, SIGMAS, Line, Measurement, Scale

POLICY = 2.0**-16
"""A relative error that finite differences never report: a solver stopped at a tolerance is correct."""
CONFIRMATIONS = (0.73, 1.31, 0.41)
"""A mismatch must show again with the step times the first two of these that stay in the domain."""
ROUGHEST = 2.0**-7
"""Steps in the output up to this share of its size may be rounding in a format that could not be seen."""


@dataclass(frozen=True)
class Plan:
    scales: tuple[Scale, ...]
    """In the order to try them."""
    goal: float
    """The search stops at a line that would show this relative error."""
    smooth: float
    """Noise below this many units of rounding hides no tread that the finest scale could see."""


def _plan(goal: float, steps: str, smooth: float = 0.0) -> Plan:
    """Each number n is a step of 2^-n; "r" marks it as relative and ">" as a ray."""
    return Plan(tuple(Scale(2.0 ** -int(n.strip("r>")), "r" in n, ">" in n) for n in steps.split()), goal, smooth)


DOUBLE = _plan(2.0**-12, "24 r24 17 31 10 38 r10 45 r38 5", smooth=64)
SINGLE = _plan(2.0**-9, "7 r8 11 >8 4 15 r14 19", smooth=4)
HALF = _plan(2.0**-4, "4 >5 r5 6 2 8 10")
BFLOAT = _plan(2.0**-3, "3 >4 r4 5 2 7 1")


def plan_for(bench: Bench, index: int) -> Plan:
    eps = bench.precision.eps
    plan = DOUBLE if eps < 1e-10 else SINGLE if eps < 1e-5 else HALF if eps < 5e-3 else BFLOAT
    # Small values may be far below the scale on which the layer turns.
    size = typical(bench.call.point[index])
    if not 0 < size < 0.25:
        return plan
    uniform = [scale.spacing for scale in plan.scales if not scale.relative]
    return replace(plan, scales=(*plan.scales, Scale(uniform[0] / size), Scale(max(uniform) / size)))


class Search:
    """Lines along one direction, at as many scales as it takes."""

    def __init__(
        self, bench: Bench, index: int, cotangents: Cotangents, direction: Tensor, aligned: bool = False
    ) -> None:
        self.bench, self.index, self.cotangents, self.direction = bench, index, cotangents, direction
        self.plan, self.aligned = plan_for(bench, index), aligned
        self.tolerance = POLICY + 1.5 * bench.approx
        self.matches: list[Measurement] = []
        self.mismatch: Measurement | None = None
        self._seen: dict[Scale, Measurement | None] = {}
        self._frozen: tuple[Cotangents, Tensors] | None = None

    def run(self, is_enough: Callable[[Measurement], bool], scales: tuple[Scale, ...] | None = None) -> None:
        for scale in scales or self.plan.scales:
            if (found := self.at(scale, is_enough)) is None:
                continue
            if found.margin <= 1:
                self.matches.append(found)
                if is_enough(found):
                    return
            elif self._is_confirmed(found) and not self._is_excused(found):
                seen = [other for other in self._seen.values() if other and other.is_flat == found.is_flat]
                self.mismatch = max(seen, key=lambda other: other.margin)
                return

    def at(self, scale: Scale, is_enough: Callable[[Measurement], bool] = lambda _: False) -> Measurement | None:
        """The line at a scale. If a few outputs drown the rest, it is measured again with less weight on those."""
        if scale not in self._seen:
            found = Line(self.bench, self.index, scale, self.direction).measure(
                self.cotangents, self.tolerance, self.aligned
            )
            if found is not None and found.margin <= 1 and not is_enough(found) and (calmer := _reweighted(found)):
                found = found.line.measure(calmer, self.tolerance, self.aligned) or found
            if found is not None and found.margin > 1 and not self.bench.precision.is_half:
                found.noise += self._frozen_noise(found)
            self._seen[scale] = found
        return self._seen[scale]

    def on_a_tread(self) -> Measurement | None:
        """If the output is a staircase, the shortest line for those outputs that stay on one tread."""
        found = self.mismatch or next(iter(self.matches), None)
        roughness = replace(found, cotangents=self.cotangents).roughness if found else 0.0
        if found is None or roughness < max(2, ROUGHEST / 2 / self.bench.precision.eps):
            return None
        line = Line(self.bench, self.index, min(self.plan.scales), self.direction)
        if not line.length or (still := line.still(found)) is None:
            return None
        masked = [v if v is None else v * mask.to(v) for v, mask in zip(self.cotangents, still, strict=True)]
        tread = line.measure(masked, self.tolerance, self.aligned)
        calmer = tread and _reweighted(tread)
        return line.measure(calmer, self.tolerance, self.aligned) if calmer else tread

    def _frozen_noise(self, found: Measurement) -> float:
        """Rounding in the backward pass that is the same at every node, and so is not seen along the line."""
        if self._frozen is None or self._frozen[0] is not found.cotangents:
            self._frozen = (found.cotangents, self._backward_roundings(found.cotangents))
        anew, *sizes = (norm(finite(sample * found.line.step)) for sample in self._frozen[1])
        # The first counts only so far, since a backward pass that is not linear differs too.
        most = found.spread / 2 * math.sqrt(self.bench.precision.eps)
        return SIGMAS * 8 * max(statistics.median(sizes or [0.0]), min(anew, most))

    def _backward_roundings(self, cotangents: Cotangents) -> Tensors:
        """The change from another scale of the cotangent, which rounds anew even in logarithms; then from moves."""
        itself = Itself(self.bench, Call.gradients, cotangents)
        samples = [deviations[self.index] for _ in range(3) if (deviations := itself.rounding())]
        plain = wide(self.bench.backward(cotangents)[self.index]).clone()
        scaled = wide(self.bench.backward([v if v is None else v * 0.75 for v in cotangents])[self.index]) / 0.75
        return [scaled - plain, *samples]

    def _is_confirmed(self, found: Measurement) -> bool:
        seen = 0
        for factor in CONFIRMATIONS:
            scale = found.line.scale._replace(spacing=found.line.scale.spacing * factor)
            line = Line(self.bench, self.index, scale, self.direction)
            again = line.measure(found.cotangents, self.tolerance, self.aligned)
            if again is not None and again.margin <= 1 and (calmer := _reweighted(again)):
                again = line.measure(calmer, self.tolerance, self.aligned)
            if again is not None and again.margin <= 0.9 * min(factor, 1):
                return False
            if (seen := seen + (again is not None)) == 2:
                return True
        return False

    def _is_excused(self, found: Measurement) -> bool:
        """Whether another scale rules the mismatch out. A true error is the same at every scale.

        That of a staircase is not, and nor is that of a backward pass which is right only as it nears the given point.
        """
        eps, spacing = self.bench.precision.eps, found.line.scale.spacing
        others = sorted(scale for scale in self.plan.scales if scale.relative == found.line.scale.relative)
        finer = [scale for scale in reversed(others) if scale.spacing < spacing]
        coarser = [scale for scale in others if scale.spacing > spacing][:2]
        error = abs(found.residual) / found.line.length
        for scale in (*finer, *coarser):
            other = self.at(scale, lambda match: match.allowance < error * match.line.length / 2)
            # A second scale that sees the same error on a smooth output settles it.
            is_smooth = other is not None and max(found.roughness, other.roughness) < self.plan.smooth
            if other and is_smooth and other.margin > 1 and abs(other.residual) > error * other.line.length / 2:
                return False
            if other is None or other.margin > 1 or other.allowance >= error * other.line.length / 2:
                continue
            # The finer line sees a tread that the mismatched one stepped over. The coarser one sees steps as large
            # as the mismatch, which is then the tread of some hidden rounding.
            hides = abs(found.residual) <= CLEAR * other.forward_noise and other.roughness * eps / 2 <= ROUGHEST
            if scale in finer or hides:
                self.matches.append(other)
                return True
        return False


def _reweighted(found: Measurement) -> Cotangents | None:
    """The cotangents with less weight on outputs that crossed a kink or are far noisier than most.

    None if that would gain little.
    """
    trace = found.trace
    used = [k for k, v in enumerate(found.cotangents) if v is not None]
    usual = typical(torch.cat([trace.noise[k][trace.change[k].abs() > CLEAR * trace.noise[k]] for k in used]))
    weights = [
        (rounding.mul(3).clamp_(min=usual) / noise).clamp_(max=1)
        for noise, rounding in zip(trace.noise, trace.rounding, strict=True)
    ]
    calm = found.weighted([weight * noise for weight, noise in zip(weights, trace.noise, strict=True)])
    if not 3 * calm < found.weighted(trace.noise) or math.isnan(calm):
        return None
    return [v if v is None else narrow(wide(v) * w, v) for v, w in zip(found.cotangents, weights, strict=True)]
