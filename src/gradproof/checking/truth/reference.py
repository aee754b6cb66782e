"""A float64 reference as the truth. It gets the layer's own rounded inputs and cotangents."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradproof.checking.bench import Bench, Itself, Kind
from gradproof.checking.call import Call, LayerError, Pass, Quantity
from gradproof.checking.compare import NOISE_RUNS, NOISE_SIGMAS, Comparison, begin
from gradproof.checking.evidence import Estimate, Reading, or_failed
from gradproof.checking.precision import OVERFLOW_ROOM, Precision
from gradproof.checking.tensors import Cotangents, Tensors, all_finite, dot, finite, norm, peak, typical, wide
from gradproof.checking.truth.differences import DOUBLED, Differences
from gradproof.checking.truth.rounding import Rounding
from gradproof.checking.truth.tails import tail_slack
from gradproof.errors import UsageError
from gradproof.results import FORWARD, Finding

LINEAR_ULPS, LINEAR_AMPLITUDE = 256, 2.0**-32
"""The amplitude of the noise that is scaled up or down to the working precision, in the reference's own units;
and as it is where the layer is coarser, since it must then also part ties for certain."""
OWN_ULPS = 1024
"""The most of a layer's own scatter that counts, in units of the largest values involved."""


class Simulation:
    """The reference as an oracle: what it gives when it is made to round as the layer may."""

    def __init__(self, truth: "Reference", quantity: Quantity, seeds: Cotangents = ()) -> None:
        self.truth, self.quantity, self.seeds = truth, quantity, widened(seeds)
        self.precision, self.call = truth.bench.precision, truth.call
        self.draws, self.point = truth.bench.draws, truth.call.point
        self.per_variable = quantity is Call.gradients

    @property
    def is_exact(self) -> bool:
        return self.truth.bench.hasty or self.precision.dtype == torch.float64

    def rounding(self, backward_only: bool = False) -> Tensors | None:
        # Two runs with one pattern lie on one side of any kink, so their difference is the smooth part alone.
        amplitude = max(LINEAR_ULPS * self.truth.own_eps(), min(self.precision.eps / LINEAR_ULPS, LINEAR_AMPLITUDE))
        seed = self.draws.random.getrandbits(32)
        try:
            near, far = (self._disturbed(Rounding(k * amplitude, self.precision, seed), backward_only) for k in (1, 2))
        except LayerError:
            return None
        return [(wide(b) - wide(a)) * (self.precision.eps / amplitude) for a, b in zip(near, far, strict=True)]

    def _disturbed(self, mode: Rounding, backward_only: bool) -> Tensors:
        seeds = [mode.disturb(v) for v in self.seeds]
        if backward_only:
            run = self.call.forward()
            with mode:
                return run.backward(seeds)
        point = [mode.disturb(x) for x in self.point]
        with mode:
            return self.quantity(self.call, point, seeds)

    def nearby(self, moves: Tensors, rounded: bool) -> Tensors | None:
        precision, point = self.precision, list(self.point)
        is_double = precision.dtype == torch.float64
        # The value at a jump is as defined, and so is a surrogate's slope: their exact arguments stay.
        if self.quantity is not Call.values:
            reach = precision.eps * (4096 if is_double else 0.5)
            for k, x in enumerate(self.point):
                if k not in self.truth.fixed:
                    size = finite(x).abs().where(x != 0, (typical(x) or 1.0) * 2.0**-40 / reach)
                    point[k] = torch.addcmul(x, size, moves[k], value=reach)
        exact_in = torch.float32 if is_double else precision.dtype
        mode = Rounding(precision.eps * (1 + is_double), precision, self.draws.random.getrandbits(32), exact_in)
        try:
            with mode if rounded else nullcontext():
                return self.quantity(self.call, point, self.seeds)
        except LayerError:
            return None


def widened(seeds: Cotangents) -> list[Tensor | None]:
    return [v if v is None else wide(v) for v in seeds]


class Reference:
    def __init__(self, bench: Bench, call: Call, fixed: Collection[int] = (), with_forward: bool = True) -> None:
        self.bench, self.call, self.fixed, self.with_forward = bench, call, fixed, with_forward
        self.first = self._checked_pass()
        self._own = Precision(call, self.first.outputs)
        self._lower()

    def _checked_pass(self) -> Pass:
        try:
            run = self.call.forward()
        except LayerError as error:
            raise UsageError(f"the {self.call.name} must run in float64, but its {error}") from error.error
        ours, theirs = ([list(y.shape) for y in outputs] for outputs in (self.bench.outputs, run.outputs))
        if ours != theirs:
            raise UsageError(
                f"the layer's floating outputs have shapes {ours}, but the {self.call.name} gives {theirs}"
            )
        return run

    def _lower(self) -> None:
        # A layer cannot be held to more than its reference's precision.
        self.bench.precision.lower(self._own.dtype)

    def own_eps(self) -> float:
        if self._own.measure():
            self._lower()
        return min(self._own.eps, 2.0**-4 / LINEAR_ULPS)

    def expected(self, cotangents: Cotangents) -> Tensors:
        try:
            return self.first.backward(widened(cotangents), retain=True)
        except LayerError as error:
            raise UsageError(f"the {self.call.name} must be differentiable, but its {error}") from error.error

    def compare(self, claimed: Tensors, expected: Tensors, quantity: Quantity, seeds: Cotangents) -> list[Comparison]:
        before = self.bench.precision.eps
        comparisons = self.bench.compare(claimed, expected, Simulation(self, quantity, seeds))
        if self.bench.precision.eps > before and not all(comparison.agrees for comparison in comparisons):
            return self.compare(claimed, expected, quantity, seeds)
        if not all(comparison.agrees for comparison in comparisons) and not self.bench.precision.is_half:
            self._allow_own_rounding(comparisons, quantity, seeds)
        return comparisons

    def _allow_own_rounding(self, comparisons: list[Comparison], quantity: Quantity, seeds: Cotangents) -> None:
        """A correct layer may use another algorithm, which rounds where the reference is exact.

        Its own scatter counts up to a limit, so that an unstable layer cannot excuse itself.
        """
        sizes = [
            peak(finite(x)) for x in (*(c.expected for c in comparisons), *(seeds or self.call.point)) if x is not None
        ]
        limit = OWN_ULPS * self.bench.precision.eps * max(sizes)
        near = {
            k: c for k, c in enumerate(comparisons) if not c.agrees and (c.error.abs() <= c.allowance + limit).all()
        }
        itself = Itself(self.bench, quantity, seeds)
        samples = [found for _ in range(NOISE_RUNS if near else 0) if (found := itself.rounding())]
        for k, comparison in near.items() if samples else ():
            scatter = torch.stack([finite(found[k]).abs() for found in samples]).amax(0)
            comparison.allow((NOISE_SIGMAS * scatter.clamp(min=typical(scatter))).clamp(max=limit))

    def judge(self) -> list[Reading]:
        if not self.with_forward:
            return self.judge_gradients()
        forward = self.judge_outputs("forward", self.bench.outputs, self.first.outputs, Call.values, ())
        if forward.finding.verdict == "pass" and (detached := self._detached()):
            return [forward, *self.judge_gradients(), detached]
        return [forward, *self.judge_gradients()] if forward.finding.verdict == "pass" else [forward]

    def _detached(self) -> Reading | None:
        """An output that only the reference differentiates, unless an `autograd.Function` may have declared it so."""
        nodes = [y.grad_fn for y in self.bench.first.native]
        if any(isinstance(node, BackwardCFunction) and len(getattr(node, "_input_metadata", ())) > 1 for node in nodes):
            return None
        for index, (used, theirs) in enumerate(zip(self.bench.used, self.first.native, strict=True)):
            if theirs.requires_grad and not used:
                name = self.bench.output_name(index)
                detail = f"{name} has a gradient in the {self.call.name}; if it should have none, detach it there too"
                return Reading(name, Finding(name, "fail", detail, summary=f"the output {name} does not require grad"))
        return None

    def judge_outputs(self, kind: Kind, ours: Tensors, theirs: Tensors, what: Quantity, seeds: Cotangents) -> Reading:
        comparisons = self.compare(ours, theirs, what, seeds)
        for index, comparison in enumerate(comparisons):
            if comparison.agrees or self._overflows(comparisons):
                continue
            if not self._is_in_a_tail(comparison, what, seeds, index):
                return self.bench.wrong(comparison, kind, index, seeds)
            self.bench.not_checked[f"the relative accuracy of the {kind}"] = "it is below the layer's absolute accuracy"
        if self._overflows(comparisons) or any(map(_has_unjudged, comparisons)):
            return Reading(FORWARD, Finding(FORWARD, "inconclusive", self._not_finite("value"), cause="not finite"))
        return Reading(FORWARD, Finding(FORWARD, "pass", margin=max(min(c.margin, 1.0) for c in comparisons)))

    def _is_in_a_tail(self, comparison: Comparison, quantity: Quantity, seeds: Cotangents, index: int) -> bool:
        slack = tail_slack(self.bench, self.call, quantity, widened(seeds), index, comparison.expected)
        return comparison.margin > 1 and bool((comparison.error.abs() <= comparison.allowance + slack).all())

    def _overflows(self, comparisons: Sequence[Comparison]) -> bool:
        """Whether the layer's result is not finite, and the truth leaves it no room to be."""
        if all(all_finite(comparison.error) for comparison in comparisons):
            return False
        limit = self.bench.precision.max / OVERFLOW_ROOM
        return any(_has_unjudged(c) or peak(finite(c.expected)) > limit for c in comparisons)

    def _not_finite(self, what: str) -> str:
        return f"the true {what} is NaN here, or too large for {self.bench.precision.name}; check at other values"

    def judge_gradients(self) -> list[Reading]:
        bench = self.bench
        readings = self._judge_for(bench.cotangents, bench.gradients)
        if any(reading.failed for reading in readings):
            return readings
        cotangents = bench.structured_cotangents()
        second = self._judge_for(cotangents, bench.backward(cotangents))
        readings = list(map(_together, readings, second))
        for alone in bench.each_output():
            if any(reading.failed for reading in readings):
                break
            readings = or_failed(readings, self._judge_for(alone.cotangents, alone.gradients))
        return readings

    def _judge_for(self, cotangents: Cotangents, claimed: Tensors) -> list[Reading]:
        bench = self.bench
        comparisons = self.compare(claimed, self.expected(cotangents), Call.gradients, cotangents)
        overflows, readings = self._overflows(comparisons), []
        for index, comparison in enumerate(comparisons):
            if not comparison.agrees and not overflows:
                is_weak = self._is_in_a_tail(comparison, Call.gradients, cotangents, index)
                reading = self._weak(index) if is_weak else bench.wrong(comparison, "gradient", index, cotangents)
            elif _has_unjudged(comparison) or not comparison.agrees or not all_finite(comparison.claimed):
                reading = self._without_truth(index, comparison)
            elif (resolution := comparison.resolution) < DOUBLED:
                reading = bench.passed(index, comparison.margin, resolution)
            elif self._is_rounding(index, comparison, cotangents):
                reading = bench.passed(index, comparison.margin, None)
            else:
                reading = self._weak(index)
            readings.append(reading)
        return readings

    def _weak(self, index: int) -> Reading:
        detail = (
            f"at these values, rounding in {self.bench.precision.name} could hide a doubled {self.bench.label(index)}; "
            "use better-conditioned values or a wider dtype"
        )
        return self.bench.undecided(index, "weak evidence", detail)

    def _without_truth(self, index: int, comparison: Comparison) -> Reading:
        """Plain code often gives NaN at a kink where a kernel is careful. The layer can still be its own truth."""
        if (
            all_finite(comparison.claimed)
            and not comparison.expected.isinf().any()
            and comparison.expected.isnan().any()
        ):
            reading = Differences(self.bench).judge_variable(index)
            if reading.finding.verdict != "inconclusive":
                why = "its gradient is NaN here, so finite differences were used"
                self.bench.not_checked[f"{self.bench.label(index)} against the {self.call.name}"] = why
                return reading
        return self.bench.undecided(index, "not finite", self._not_finite("gradient"))

    def _is_rounding(self, index: int, comparison: Comparison, cotangents: Cotangents) -> bool:
        """Whether the gradient is zero to within the rounding of the terms that the backward pass adds up."""
        size = norm(comparison.expected)
        if size <= norm(comparison.floor) / DOUBLED:
            return True
        simulation = Simulation(self, Call.gradients, cotangents)
        samples = [found[index] for _ in range(4) if (found := simulation.rounding(backward_only=True))]
        return any(size <= 2 * norm(finite(sample)) for sample in samples)

    def gradient(self, index: int, cotangents: Cotangents, entries: Sequence[int] | None = None) -> Estimate:
        bench, expected = self.bench, self.expected(cotangents)[index]
        bench.precision.measure()
        comparison = begin(expected, expected, bench.precision, bench.approx, bench.largest)
        simulation = Simulation(self, Call.gradients, cotangents)
        for _ in range(NOISE_RUNS // 2):
            if deviations := simulation.rounding():
                comparison.add_noise(deviations[index])
        return Estimate(comparison.expected, comparison.allowance)

    def slope(self, index: int, cotangents: Cotangents, direction: Tensor) -> tuple[float, float]:
        value, error = self.gradient(index, cotangents)
        return dot(value, direction), dot(error, direction.abs())

    def locate(self, reading: Reading) -> Reading:
        return reading


def _has_unjudged(comparison: Comparison) -> bool:
    return comparison.unjudged is not None and bool(comparison.unjudged.any())


def _together(first: Reading, second: Reading) -> Reading:
    """One variable's reading for two cotangents. One sharp pass settles what the other left weak."""
    if second.failed or first.finding.verdict != "pass":
        return second if second.failed or first.finding.cause == "weak evidence" else first
    if second.finding.verdict != "pass":
        return first
    findings = (first.finding, second.finding)
    resolution = min((finding.resolution for finding in findings if finding.resolution is not None), default=None)
    margin = max(finding.margin or 0.0 for finding in findings)
    return replace(first, finding=replace(first.finding, margin=margin, resolution=resolution))
