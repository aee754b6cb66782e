"""A truth that gives every entry, and the allowance of each from the terms that make it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from gradproof.checking.layers.base import Kind, Layer, Noise, Where
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Estimate, Term
from gradproof.checking.numerics.precision import Precision, coarsest, precision_of
from gradproof.checking.numerics.tensors import (
    Cotangents,
    Tensors,
    all_finite,
    cast,
    dot,
    finite,
    peak,
    rms,
    wide,
    widen,
)
from gradproof.checking.subject import Subject
from gradproof.checking.truth.arithmetic import Arithmetic, Quantity, copies

SIMULATED: dict[str, Where] = {"cancellation": "terms", "conditioning": "results", "float8": "products"}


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

    def __init__(self, values: Tensors, results: Tensors) -> None:
        self._values, self.count = values, 0
        # To save memory: float32 holds the sizes of whatever is no wider.
        self.entries = [widen(result.new_zeros(()), torch.float32) for result in results]
        self.pooled = [0.0] * len(values)

    def add(self, deviations: Tensors | None) -> None:
        self.count += 1
        for k, deviation in enumerate(deviations or ()):
            if not math.isfinite(along := dot(deviation, self._values[k])):
                along = dot(deviation := finite(deviation), self._values[k])
            self.pooled[k] = max(self.pooled[k], abs(along))
            self.entries[k] = cast(deviation, self.entries[k].dtype).abs_().nan_to_num_().clamp_(min=self.entries[k])

    def of(self, index: int, pooled: bool) -> Tensor:
        return self._values[index].new_tensor(self.pooled[index]) if pooled else self.entries[index]


class Entries:
    """One quantity as the truth gives it, beside the layer's own `results`. Evidence is gathered as it is asked for."""

    def __init__(
        self,
        subject: Subject,
        truth: Truth,
        kind: Kind,
        seeds: Cotangents,
        results: Tensors,
        values: Tensors | None = None,
    ) -> None:
        """`values` are the true results, if they are not simply what the truth gives at the point."""
        values = copies(truth.layer.evaluate(kind, seeds)) if values is None else values
        self.subject, self.truth, self.kind, self.seeds, self.values = subject, truth, kind, seeds, values
        self.true = Quantity(truth.layer, kind, seeds, values)
        self.own = Arithmetic(Quantity(subject.layer, kind, seeds, results), subject.draws)
        self._are_finite = list(map(all_finite, values))
        self._deviations = {term: Deviations(values, results) for term in (*SIMULATED, "own rounding")}

    @property
    def truths_precisions(self) -> list[Precision]:
        """A reference may round too, and a twin does."""
        truth = self.truth
        if self.kind not in truth.precisions:
            like = truth.layer.point if self.kind == "gradient" else self.values
            results = [value.to(x.dtype) for value, x in zip(self.values, like, strict=True)]
            seeds = [seed if seed is None else wide(seed) for seed in self.seeds]
            arithmetic = Arithmetic(Quantity(truth.layer, self.kind, seeds, results), self.subject.draws)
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

    def _sampled(self, term: str, most: int) -> Iterator[int]:
        """Take one more sample for each item, which is their number. It starts with those that other results took."""
        deviations = self._deviations[term]
        if deviations.count:
            yield deviations.count
        while deviations.count < most:
            where = SIMULATED.get(term)
            deviations.add(self._simulate(where) if where else self.own.deviation(deviations.count))
            yield deviations.count

    def _simulate(self, where: Where) -> Tensors | None:
        eps = coarsest(*self.truths_precisions).eps
        working = min(coarsest(*self.own.precisions).eps, math.sqrt(eps))
        linear = math.sqrt(eps) if where == "terms" else working / policy.LINEAR_UNITS
        amplitude = min(max(eps * policy.LINEAR_UNITS, linear), policy.MOST_AMPLITUDE)
        plain = None if self.truth.is_twin else self.values if where == "terms" else self.unpinned
        accumulates = not coarsest(*self.own.precisions).is_half  # Half precision is summed in float32.
        noise = Noise(where, amplitude, self.subject.draws.random.getrandbits(32), accumulates=accumulates)
        # Round values may be on the edge of the domain, as labels are.
        return self.true.simulate(noise, plain) or self.true.simulate(noise._replace(exact_in=torch.float8_e5m2), plain)

    @cached_property
    def unpinned(self) -> Tensors | None:
        """With noise, a replay finds its own side of each kink, and so must the run that it is compared with."""
        return self.true.at(self.truth.layer.point) if self.truth.layer.is_pinned else self.values

    @cached_property
    def unsaturated(self) -> Tensors:
        """The size of each entry at arguments no larger than 1, in proportion. A saturated layer keeps the absolute
        accuracy that it has there, but not the relative."""
        point = self.truth.layer.point
        shrink = [1 / max(peak(finite(x)), 1.0) for x in point]
        found = min(shrink) < 1 and self.true.at([x * by for x, by in zip(point, shrink, strict=True)])
        sizes = []
        for k, value in enumerate(self.values):
            there, here = finite(found[k] if found else value).abs_(), peak(finite(value))
            # A result that merely falls as 1/x is not saturated.
            least = shrink[k] if self.kind == "gradient" else 1.0
            sizes.append(there.mul_(max(least, min(1.0, here / (peak(there) or 1.0)))))
        return sizes

    def stages(self, index: int, pooled: bool = False) -> Iterator[Iterator[Estimate]]:
        """Estimates of one result with ever more of its allowance; with `pooled`, of its product with the truth."""
        now = partial(self.estimate, index, pooled)

        def sampled(term: str, most: int = policy.MOST_SAMPLES) -> Iterator[Estimate]:
            return (now(count) for count in self._sampled(term, most))

        yield iter([now()])
        if self.kind != "forward":  # It is cheap, but conditioning includes it.
            yield sampled("cancellation", policy.FEW_SAMPLES)
        for look in (self.own.watch, self.own.feel):
            look()
            yield iter([now()])
            if self.precision(index).operand_eps:
                yield sampled("float8")
            yield sampled("conditioning")
        yield sampled("own rounding")

    def estimate(self, index: int, pooled: bool = False, samples: int = 0) -> Estimate:
        """From the evidence so far."""
        precision, value = self.precision(index), self.values[index]
        size = value if self._are_finite[index] else finite(value)
        approx = self.subject.approx and self.subject.approx * min(peak(size), policy.APPROX_RMS * rms(size))
        weight = wide(size, copy=True).abs_().sum().item() if pooled else 1.0
        if pooled:
            value = size = size.new_tensor(dot(size, size))
        converged = policy.CONVERGENCE if self.truth.is_own else 0.0
        faint = size.new_tensor(max(self._underflow(index), approx) * weight)
        error = {"rounding": Term(size, max(precision.outright, converged, self.subject.approx)), "floor": Term(faint)}
        seen = {name: each.of(index, pooled) for name, each in self._deviations.items() if each.count}
        units = {
            "cancellation": precision.unit,
            "conditioning": precision.unit,
            "float8": precision.operand_eps / 4,  # Each operand is disturbed twice: as an argument, and as it is used.
        }
        error |= {name: Term(seen[name], policy.SAMPLE_FACTOR * units[name]) for name in units if name in seen}
        if "cancellation" in seen and converged > error["cancellation"].factor:
            # A solver's error is relative to the result, so terms far above that do not count.
            terms = seen["cancellation"]
            most = _limit(policy.SAMPLE_FACTOR * peak(size), size, terms * converged)
            error["convergence"] = Term(terms.clamp(max=most), converged)
        if "conditioning" in seen and self.own.chose_coarser[index]:
            # The forward pass shows that the problem does not force this loss, so it may not be amplified far.
            most = policy.CHOSEN_UNITS * self._cap(index) * weight / error["conditioning"].factor
            error["conditioning"] = error["conditioning"]._replace(size=seen["conditioning"].clamp(max=most))
        cap = None
        if "own rounding" in seen:
            # It is capped, so that an unstable algorithm cannot excuse itself.
            terms = wide(seen.get("cancellation", faint * 0), copy=True).mul_(policy.SAMPLE_FACTOR * precision.unit)
            cap = terms.clamp_(min=_limit(self._cap(index) * weight, size, terms))
            error["own rounding"] = Term(
                torch.minimum(wide(seen["own rounding"], copy=True).mul_(policy.SAMPLE_FACTOR), cap)
            )
            # Forward mode leaves no record to show its own rounding.
            faint = torch.maximum(cap if self.kind == "tangent" else error["own rounding"].size, faint)
        return Estimate(value, value, error, faint, self._null(index, seen), samples, cap)

    def _null(self, index: int, seen: dict[str, Tensor]) -> Term | None:
        if "cancellation" not in seen:
            return None
        # Amplified rounding shows a zero only in a truth that is finer than the layer.
        theirs = self.truths_precisions[index]
        noise = seen.get("conditioning" if theirs.eps < self.precision(index).eps else "", seen["cancellation"])
        return Term(noise, policy.SAMPLE_FACTOR * theirs.unit)

    def _underflow(self, index: int) -> float:
        """What the result's dtype forces; and what a format on the way does, unless that would swallow the result."""
        own, carried = precision_of(self.own.results[index].dtype).underflow, self.precision(index).underflow
        return (
            own
            if carried <= own
            else max(own, min(carried, policy.CARRIED_UNDERFLOW * peak(finite(self.values[index]))))
        )

    def _cap(self, index: int) -> float:
        precision = self.precision(index)
        natural = max(peak(finite(self.values[index])), peak(self.unsaturated[index]))
        units = 1 if precision.is_half else policy.OWN_UNITS
        return precision.outright * units * natural or math.inf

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


def _limit(most: float, result: Tensor, noise: Tensor) -> float:
    """A limit that comes from the size of a result. One that is all cancellation has no size to go by."""
    is_noise = peak(result) <= peak(noise) and (result.abs() <= noise).all()
    return math.inf if most > torch.finfo(noise.dtype).max or is_noise else most
