"""A truth that gives every entry, and the allowance of each from the terms that make it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from gradproof.checking.layers.base import Kind, Layer, Noise
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Estimate
from gradproof.checking.numerics.precision import Precision, coarsest
from gradproof.checking.numerics.tensors import Cotangents, Tensors, dot, finite, peak, rms, wide
from gradproof.checking.subject import Subject
from gradproof.checking.truth.arithmetic import Arithmetic, sample, simulate


@dataclass(frozen=True)
class Truth:
    """A layer whose results stand for the true ones."""

    name: str
    layer: Layer
    is_own: bool = False
    """It comes from the forward pass of the layer under test, not from a reference."""
    is_twin: bool = False
    """It is the code under test, so its gradient is believed only as far as finite differences confirm it."""
    fixed: frozenset[int] = frozenset()
    """The variables whose slope at a kink is fixed by a `surrogate`, and labels. Neighbours leave them alone."""
    conventions: Sequence[Layer] = ()
    """The same function with other valid slopes at its kinks."""
    precisions: dict[Kind, list[Precision]] = field(default_factory=dict)
    """Of its own results, once they have been looked into."""

    def at(self, point: Tensors) -> "Truth":
        return replace(self, layer=self.layer.at(point), conventions=[each.at(point) for each in self.conventions])


class Deviations:
    """For each result, the largest deviation that samples have shown: by entry, and along the result itself."""

    def __init__(self, samples: Callable[[], Iterator[Tensors | None]], directions: Tensors) -> None:
        self._start, self._directions = samples, directions
        self._samples: Iterator[Tensors | None] | None = None
        self.count = 0
        self.entries: Tensors = [d.new_zeros(()) for d in directions]
        self.pooled = [0.0] * len(directions)

    def counts(self) -> Iterator[int]:
        """Take more samples, one for each item. It starts with those that other results needed."""
        if self.count:
            yield self.count
        self._samples = self._samples or self._start()
        while self.count < policy.MOST_SAMPLES:
            self.count += 1
            for k, deviation in enumerate(next(self._samples) or ()):
                deviation.nan_to_num_(0.0, 0.0, 0.0)
                self.pooled[k] = max(self.pooled[k], abs(dot(deviation, self._directions[k])))
                self.entries[k] = deviation.abs_().clamp_(min=self.entries[k])
            yield self.count

    def of(self, index: int, pooled: bool) -> Tensor:
        return self.entries[index].new_tensor(self.pooled[index]) if pooled else self.entries[index]


class Entries:
    """One quantity as the truth gives it, beside the layer's own `results`. Evidence is gathered as it is asked for."""

    def __init__(
        self, subject: Subject, truth: Truth, kind: Kind, seeds: Cotangents, results: Tensors, values: Tensors
    ) -> None:
        self.subject, self.truth, self.kind, self.seeds, self.values = subject, truth, kind, seeds, values
        self.own = Arithmetic(subject.layer, kind, seeds, results, subject.draws)
        self.directions = [finite(value).sign_() for value in values]
        """Along these, an error that is common to all entries adds up."""
        simulated = {"cancellation": "terms", "conditioning": "results", "float8": "products"}
        self._deviations = {
            term: Deviations(partial(self._simulated, where), self.directions) for term, where in simulated.items()
        } | {"own rounding": Deviations(self.own.deviations, self.directions)}

    @property
    def truths_precisions(self) -> list[Precision]:
        """A reference may round too, and a twin does."""
        truth = self.truth
        if self.kind not in truth.precisions:
            like = truth.layer.point if self.kind == "gradient" else self.values
            results = [value.to(x.dtype) for value, x in zip(self.values, like, strict=True)]
            seeds = [seed if seed is None else wide(seed) for seed in self.seeds]
            arithmetic = Arithmetic(truth.layer, self.kind, seeds, results, self.subject.draws)
            if truth.is_twin:
                arithmetic.feel()
            elif not truth.is_own:
                arithmetic.watch()
            truth.precisions[self.kind] = arithmetic.precisions
        return truth.precisions[self.kind]

    def precision(self, index: int) -> Precision:
        """A layer cannot be held to more than the precision of its truth."""
        found = coarsest(self.own.precisions[index], *self.truth.precisions.get(self.kind, ())[index : index + 1])
        self.subject.precisions.add(found)
        return found

    def _simulated(self, where: str) -> Iterator[Tensors | None]:
        eps = coarsest(*self.truths_precisions).eps
        working = min(coarsest(*self.own.precisions).eps, math.sqrt(eps))
        amplitude = (
            math.sqrt(eps) if where == "terms" else max(eps * policy.LINEAR_UNITS, working / policy.LINEAR_UNITS)
        )
        amplitude = min(amplitude, policy.MOST_AMPLITUDE)
        base = self.values
        if where == "terms" and self.truth.is_twin:
            base = sample(self.truth.layer, self.kind, self.seeds, base) or base
        while True:
            noise = Noise(where, amplitude, self.subject.draws.random.getrandbits(32))  # type: ignore[arg-type]
            yield simulate(self.truth.layer, self.kind, self.seeds, base, noise)

    @cached_property
    def unsaturated(self) -> Tensors:
        """The size of each entry at arguments no larger than 1, in proportion. A saturated layer keeps the absolute
        accuracy that it has there, but not the relative."""
        point = self.truth.layer.point
        shrink = [1 / max(peak(finite(x)), 1.0) for x in point]
        found = min(shrink) < 1 and sample(
            self.truth.layer, self.kind, self.seeds, self.values, [x * by for x, by in zip(point, shrink, strict=True)]
        )
        sizes = []
        for k, value in enumerate(self.values):
            there, here = finite(found[k] if found else value).abs_(), peak(finite(value))
            # A result that merely falls as 1/x is not saturated.
            least = shrink[k] if self.kind == "gradient" else 1.0
            sizes.append(there.mul_(max(least, min(1.0, here / (peak(there) or 1.0)))))
        return sizes

    def stages(self, index: int, pooled: bool = False) -> Iterator[Iterator[Estimate]]:
        """Estimates of one result with ever more of its allowance; with `pooled`, of its sum along `directions`."""
        now = partial(self.estimate, index, pooled)

        def sampled(term: str) -> Iterator[Estimate]:
            return (now(count) for count in self._deviations[term].counts())

        yield iter([now()])
        self.own.watch()
        if self.kind != "forward":
            yield sampled("cancellation")
        if self.precision(index).operand_eps:
            yield sampled("float8")
        yield sampled("conditioning")
        self.own.feel()
        if self.precision(index).operand_eps:
            yield sampled("float8")
        yield itertools.chain([now()], sampled("own rounding"))

    def estimate(self, index: int, pooled: bool = False, samples: int = 0) -> Estimate:
        """From the evidence so far."""
        precision, value = self.precision(index), self.values[index]
        size = finite(value).abs_()
        count = value.numel() if pooled else 1
        approx = self.subject.approx and self.subject.approx * min(peak(size), policy.APPROX_RMS * rms(size))
        faint = size.new_tensor(max(precision.underflow, approx) * count)
        if pooled:
            value, size = size.sum(), size.sum()
        converged = policy.CONVERGENCE if self.truth.is_own else 0.0
        # Where several terms are multiples of one tensor, only the largest is made.
        outright = {"rounding": precision.outright, "convergence": converged, "approx": self.subject.approx}
        term = max(outright, key=lambda name: outright[name])
        error = {term: size.mul_(outright[term]), "underflow or approx": faint}
        seen = {name: each.of(index, pooled) for name, each in self._deviations.items() if each.count}
        units = {"cancellation": max(precision.unit, converged / 4), "conditioning": precision.unit}
        for name, unit in (units | {"float8": precision.operand_eps / 2}).items():
            if name in seen:
                error[name] = seen[name] * (policy.SAMPLE_FACTOR * unit)
        cap: Tensor | float | None = None
        if "own rounding" in seen:
            # Both are capped, so that an unstable algorithm cannot excuse itself.
            cap = self._cap(index) * count
            if "cancellation" in seen:
                cap = (seen["cancellation"] * (policy.SAMPLE_FACTOR * precision.unit)).clamp_(min=cap)
            error["own rounding"] = (seen["own rounding"] * policy.SAMPLE_FACTOR).clamp_(max=cap)
            of_truth = torch.maximum(seen["conditioning"], seen.get("cancellation", faint * 0))
            of_truth = (of_truth * (policy.SAMPLE_FACTOR * self.truths_precisions[index].unit)).clamp_(max=cap)
            faint = torch.maximum(error["own rounding"], of_truth).clamp_(min=faint)
        return Estimate(value, value, error, faint, samples, cap)

    def _cap(self, index: int) -> float:
        precision = self.precision(index)
        natural = max(peak(finite(self.values[index])), peak(self.unsaturated[index]))
        return (
            precision.outright * (policy.HALF_OWN_UNITS if precision.is_half else policy.OWN_UNITS) * natural
            or math.inf
        )

    def uncapped(self, index: int) -> Tensor:
        """The layer's own rounding, as far as it has been sampled."""
        return self._deviations["own rounding"].entries[index] * policy.SAMPLE_FACTOR

    def settled(self, index: int) -> Estimate:
        """With a few samples of every term, for where there is no claim to say how many are needed."""
        for stage in self.stages(index):
            for estimate in stage:
                if estimate.samples >= policy.FEW_SAMPLES:
                    break
        return self.estimate(index)

    def pooled(self, index: int, claimed: Tensor) -> Tensor:
        return self.directions[index].new_tensor(dot(finite(wide(claimed)), self.directions[index]))
