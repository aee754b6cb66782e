"""Finding a step at which a line says something, and making sure of a mismatch before it is believed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof.checking.bench import Bench
from gradproof.checking.tensors import Cotangents, narrow, typical, wide
from gradproof.checking.truth.line import SIGMAS, Line, Measurement, Scale

POLICY = 2.0**-16
"""A relative error that finite differences never report: a solver stopped at a tolerance is correct."""
CONFIRMATIONS = (0.73, 0.41)
"""A mismatch must show again with the step times each of these."""
ROUGHEST = 2.0**-7
"""Steps in the output up to this share of its size may be rounding in a format that could not be seen."""


@dataclass(frozen=True)
class Plan:
    scales: tuple[Scale, ...]
    """In the order to try them."""
    goal: float
    """The search stops at a line that would show this relative error."""


def _plan(goal: float, *exponents: int) -> Plan:
    """Each exponent gives a step of two to its negative; one written negative is relative to each entry."""
    return Plan(tuple(Scale(2.0 ** -abs(exponent), exponent < 0) for exponent in exponents), goal)


DOUBLE = _plan(2.0**-12, 24, -24, 17, 31, 10, 38, -10, 45, -38, 5)
SINGLE = _plan(2.0**-9, 7, -8, 11, 4, 15, -14, 19)
HALF = _plan(2.0**-4, 4, -5, 6, 2, 8)
BFLOAT = _plan(2.0**-3, 3, -4, 5, 2, 7, 1)


def plan_for(bench: Bench, index: int) -> Plan:
    eps = bench.precision.eps
    plan = DOUBLE if eps < 1e-10 else SINGLE if eps < 1e-5 else HALF if eps < 5e-3 else BFLOAT
    # Small values may be far below the scale on which the layer turns.
    size = typical(bench.call.point[index])
    if not 0 < size < 0.25:
        return plan
    uniform = [scale.spacing for scale in plan.scales if not scale.relative]
    return Plan((*plan.scales, Scale(uniform[0] / size), Scale(max(uniform) / size)), plan.goal)


class Search:
    """Lines along one direction, at as many scales as it takes."""

    def __init__(self, bench: Bench, index: int, cotangents: Cotangents, direction: Tensor) -> None:
        self.bench, self.index, self.cotangents, self.direction = bench, index, cotangents, direction
        self.plan = plan_for(bench, index)
        self.tolerance = POLICY + 1.5 * bench.approx
        self.matches: list[Measurement] = []
        self.mismatch: Measurement | None = None
        self._seen: dict[Scale, Measurement | None] = {}

    def run(self, is_enough: Callable[[Measurement], bool], scales: tuple[Scale, ...] | None = None) -> None:
        for scale in scales or self.plan.scales:
            if (found := self.at(scale, is_enough)) is None:
                continue
            if found.margin <= 1:
                self.matches.append(found)
                if is_enough(found):
                    return
            elif self._is_confirmed(found) and not self._is_excused(found):
                self.mismatch = found
                return

    def at(self, scale: Scale, is_enough: Callable[[Measurement], bool] = lambda _: False) -> Measurement | None:
        """The line at a scale. If a few outputs drown the rest, it is measured again with less weight on those."""
        if scale not in self._seen:
            found = Line(self.bench, self.index, scale, self.direction).measure(self.cotangents, self.tolerance)
            if found is not None and found.margin <= 1 and not is_enough(found) and (calmer := _reweighted(found)):
                found = found.line.measure(calmer, self.tolerance) or found
            self._seen[scale] = found
        return self._seen[scale]

    def _is_confirmed(self, found: Measurement) -> bool:
        for factor in CONFIRMATIONS:
            scale = found.line.scale._replace(spacing=found.line.scale.spacing * factor)
            line = Line(self.bench, self.index, scale, self.direction)
            again = line.measure(found.cotangents, self.tolerance)
            if again is not None and again.margin <= 1 and (calmer := _reweighted(again)):
                again = line.measure(calmer, self.tolerance)
            if again is None or again.margin <= 0.75 * factor:
                return False
        return True

    def _is_excused(self, found: Measurement) -> bool:
        """Whether another scale rules the mismatch out. A true error is the same at every scale; a staircase is not."""
        eps, spacing = self.bench.precision.eps, found.line.scale.spacing
        others = sorted(scale for scale in self.plan.scales if scale.relative == found.line.scale.relative)
        finer = [scale for scale in reversed(others) if scale.spacing < spacing][:2]
        coarser = [scale for scale in others if scale.spacing > spacing][:2]
        if not self.bench.precision.is_half and found.roughness < 8:
            finer = []  # The line is as smooth as its dtype allows: it spans no steps.
        error = abs(found.residual) / found.line.length
        for scale in (*finer, *coarser):
            other = self.at(scale, lambda match: match.allowance < error * match.line.length / 2)
            if other is None or other.margin > 1 or other.allowance >= error * other.line.length / 2:
                continue
            # The finer line sees a tread that the mismatched one stepped over. The coarser one sees steps as large
            # as the mismatch, which is then the tread of some hidden rounding.
            hides = abs(found.residual) <= SIGMAS * other.forward_noise and other.roughness * eps / 3.5 <= ROUGHEST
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
    usual = typical(torch.cat([trace.noise[k][trace.change[k].abs() > SIGMAS * trace.noise[k]] for k in used]))
    weights = [
        (rounding.mul(4).clamp_(min=usual) / noise).clamp_(max=1)
        for noise, rounding in zip(trace.noise, trace.rounding, strict=True)
    ]
    calm = found.weighted([weight * noise for weight, noise in zip(weights, trace.noise, strict=True)])
    if not 3 * calm < found.weighted(trace.noise) or math.isnan(calm):
        return None
    return [v if v is None else narrow(wide(v) * w, v) for v, w in zip(found.cotangents, weights, strict=True)]
