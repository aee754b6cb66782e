"""At a kink, any convex combination of the neighbouring gradients is right.

Two necessary conditions are measured. Each entry lies within the range that it has nearby. And so does the slope along
a direction that keeps ties tied, where the neighbours agree: the shares of tied maxima sum to one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradproof.checking.layers.base import Layer, Noise
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Decision, Estimate, Term
from gradproof.checking.numerics.precision import Precision, coarsest, precision_of
from gradproof.checking.numerics.tensors import Draws, Tensors, dot, finite, magnitudes, minus, moved, norm, wide
from gradproof.checking.truth.entries import Entries


def reaches(layer: Layer, precision: Precision, nearest: bool) -> Tensors:
    """How far each entry moves to a neighbour. A zero can go far `nearest`, inside the narrowest feature."""
    reach = precision.reach
    least = [min(torch.finfo(x.dtype).tiny ** (1 / 3) / reach, 1.0) if nearest else 1.0 for x in layer.point]
    return [magnitudes(x, at_zeros).mul_(reach) for x, at_zeros in zip(layer.point, least, strict=True)]


def both_sides(layer: Layer, steps: Tensors) -> list[Tensors]:
    return [[moved(x, step, sign) for x, step in zip(layer.point, steps, strict=True)] for sign in (1, -1)]


class Bracket:
    """The range of values that each entry takes nearby."""

    def __init__(self, like: Tensor) -> None:
        self.low, self.high = torch.full_like(like, math.inf), torch.full_like(like, -math.inf)
        self.inner = torch.zeros_like(like)
        """How deep inside the range a value was seen. It is zero at a single kink, which has just two sides."""

    def add(self, values: Tensor) -> None:
        self.inner.clamp_(min=minus(values, self.low).clamp_(max=minus(self.high, values)).nan_to_num_(0.0, 0.0, 0.0))
        self.low.clamp_(max=finite(values, math.inf))
        self.high.clamp_(min=finite(values, -math.inf))

    def around(self, smooth: Estimate, others: Sequence[Tensor] = (), kinks: float = 1.0) -> Estimate:
        """The estimate with this range where it jumps. A sum over many kinks is never seen at its extremes, so the
        range of one is widened."""
        low, high = self.low - kinks * self.inner, self.high + kinks * self.inner
        for values in (smooth.low, *others):
            low, high = low.clamp_(max=values), high.clamp_(min=values)
        if not (jumps := minus(high, low) > smooth.allowance).any():
            return smooth
        return replace(smooth, low=low.where(jumps, smooth.low), high=high.where(jumps, smooth.low))


class Neighbours:
    """The truth around the point. The claim only says where to look."""

    def __init__(self, entries: Entries) -> None:
        self.entries, self.draws, self.layer = entries, entries.subject.draws, entries.truth.layer
        truth, values = entries.truth, entries.values
        results = enumerate(entries.own.results)
        self._brackets = {
            k: Bracket(values[k]) for k, x in results if not Decision(wide(x), entries.estimate(k)).agrees
        }
        self._others = list(filter(None, (entries.true._replace(layer=each).at() for each in truth.conventions)))
        # The value at a jump is as defined, and so is a surrogate's slope.
        self._still = truth.fixed if entries.kind != "forward" else frozenset(range(len(self.layer.point)))
        if entries.kind == "gradient":
            self._still |= entries.subject.labels(entries.own.results, values)
        self._directions = _tie_keeping(self.layer.point, self.draws) if entries.kind == "gradient" else []
        self._slopes = Bracket(values[0].new_zeros(len(self._directions)))
        self._rounds = 0
        self.is_exhausted = False
        """Whether a search ended while it was still finding new sides."""

    def estimates(self, index: int) -> Iterator[Estimate]:
        claimed, smooth = wide(self.entries.own.results[index]), replace(self.entries.estimate(index), cap=None)
        affordable = policy.NEIGHBOUR_WORK // self.entries.subject.largest
        most = min(policy.MOST_NEIGHBOURS, max(affordable, 2 * policy.PATIENCE))
        fewest, idle, outside, earlier = math.inf, 0, None, self._rounds
        for _ in range(most):
            # A tie among many shows one entry at a time, and only if that is pushed.
            pushes = self._rounds > (policy.SHORT_PATIENCE if self._rounds % 2 else 3 * policy.PATIENCE)
            self._visit(index if pushes else None, outside)
            yield (estimate := self._brackets[index].around(smooth, [each[index] for each in self._others]))
            outside = Decision(claimed, estimate).excess > 1
            count = int(outside.sum())
            fewest, idle = (count, 0) if count < fewest else (fewest, idle + 1)
            is_smooth = count > policy.PATIENCE and estimate is smooth
            # The more entries there are, the sooner one of them would show a kink.
            short = 1 if is_smooth and claimed.numel() > policy.SMALL_CALL else policy.SHORT_PATIENCE
            if idle >= short and (is_smooth or idle + earlier >= policy.PATIENCE):
                return
        self.is_exhausted = idle < policy.SHORT_PATIENCE and count < most

    def _visit(self, pushed: int | None = None, outside: Tensor | None = None) -> None:
        entries, self._rounds = self.entries, self._rounds + 1
        point, found = None, []
        centre: Tensors | None = entries.values
        if len(self._still) < len(self.layer.point):
            sizes = reaches(self.layer, coarsest(*entries.truths_precisions), nearest=self._rounds % 4 < 2)
            steps = [size.mul_(self.draws.spread(size)).mul_(k not in self._still) for k, size in enumerate(sizes)]
            if pushed is not None and outside is not None and entries.kind == "gradient":
                steps[pushed] = steps[pushed].abs().where(outside, steps[pushed] / policy.PATIENCE)
            for point in both_sides(self.layer, steps):
                found.append(centre := entries.true.at(point))
        if not entries.truth.is_twin:  # A twin's own point is on the kink, and it may round its arguments unseen.
            point, centre = None, entries.unpinned
        if centre and pushed is None:
            self._round(point, centre)
        for values in filter(None, found):
            self._slopes.add(self.along_ties(values))
            for k, bracket in self._brackets.items():
                bracket.add(values[k])

    def _round(self, point: Tensors | None, centre: Tensors) -> None:
        """Visit neighbours at which values fall on the other side of any kink that is within their rounding."""
        precision = coarsest(*self.entries.own.precisions)
        exact_in = next(
            (each for each in (torch.bfloat16, torch.float16) if precision_of(each).eps <= precision.eps), torch.float32
        )
        noise = Noise("results", 2 * precision.unit, self.draws.random.getrandbits(32), exact_in, self._still)
        if precision.operand_eps and self._rounds % 4 < 2:
            noise = noise._replace(where="products", amplitude=precision.operand_eps / 2)
        up, down = (self.entries.true.at(point, noise._replace(amplitude=sign * noise.amplitude)) for sign in (1, -1))
        if up and down:
            for values in (up, down):
                self._slopes.add(self.along_ties(values))
            # Opposite noise cancels on the smooth parts, and leaves the jumps.
            for k, bracket in self._brackets.items():
                a, b, c = up[k], down[k], centre[k]
                bracket.add((a + b).sub_(c).clamp_(a.minimum(b).clamp_(max=c), a.maximum(b).clamp_(min=c)))

    def along_ties(self, gradients: Tensors) -> Tensor:
        slopes = [
            sum(dot(finite(wide(g)), d) for g, d in zip(gradients, each, strict=True)) for each in self._directions
        ]
        return self._slopes.inner.new_tensor(slopes)

    def tie_estimates(self) -> Iterator[Estimate]:
        """Of `along_ties`."""
        entries, indices = self.entries, range(len(self.entries.values))
        smooth = [entries.estimate(k) for k in indices]
        slack = [
            math.hypot(*(norm(finite(each.allowance * d)) for each, d in zip(smooth, direction, strict=True)))
            + sum(entries.precision(k).outright * abs(dot(finite(entries.values[k]), direction[k])) for k in indices)
            for direction in self._directions
        ]
        centre = self.along_ties(entries.values)
        start = Estimate(centre, centre, {"rounding": Term(centre.new_tensor(slack))})
        for _ in range(policy.PATIENCE):
            ranges = (bracket.around(smooth[k]) for k, bracket in self._brackets.items())
            # Of n kinks that a direction does cross, all may be taken to one side: that is sqrt(n) deviations.
            kinks = math.sqrt(sum(int((each.low < each.high).sum()) for each in ranges))
            yield self._slopes.around(start, list(map(self.along_ties, self._others)), kinks)
            self._visit()


def _tie_keeping(point: Tensors, draws: Draws) -> list[Tensors]:
    """Equal entries move equally in the first; in the second so do equal magnitudes, and zeros stay."""
    point = [finite(wide(x)) for x in point]
    by_size = draws.by_value([x.abs() for x in point])
    return [
        [draw.abs() for draw in draws.by_value(point)],
        [x.sign() * draw for x, draw in zip(point, by_size, strict=True)],
    ]
