"""Judging against a twin: the layer's own code, in the widest dtype that it takes.

Finite differences confirm the twin's gradient off any kink. Its values around the point are then the truth.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from gradproof.checking.evidence import Reading
from gradproof.checking.layers.base import LayerError
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Decision, Estimate, Slices, Term, count
from gradproof.checking.numerics.precision import coarsest, precision_of
from gradproof.checking.numerics.tensors import Draws, Tensors, all_finite, finite, moved, peak, wide
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.arithmetic import Quantity, copies
from gradproof.checking.truth.differences import Differences
from gradproof.checking.truth.entries import Entries, Truth
from gradproof.checking.truth.kinks import both_sides, reaches
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.quick import Quick
from gradproof.checking.verdicts.survey import Budget, Refuted, Survey


class TwinComparison(Comparison):
    def __init__(self, subject: Subject, truth: Truth, claim: Claim, quick: Quick | None) -> None:
        centre = copies(truth.layer.evaluate("gradient", claim.cotangents))
        self._centre, self._twin = centre, Quantity(truth.layer, "gradient", claim.cotangents, centre)
        self._cleared = quick.clear(Claim(claim.cotangents, centre), range(len(centre))) if quick else {}
        # Never the gradient at the point itself: the side that it takes of a kink is part of the claim.
        self._sides = self._around(subject.draws, frozenset())
        if still := subject.labels(claim.gradients, *self._sides):
            truth, self._sides = replace(truth, fixed=still), self._around(subject.draws, still)
        values = [torch.stack(each).nanmean(0) for each in zip(*self._sides, strict=True)] or centre
        super().__init__(Entries(subject, truth, "gradient", claim.cotangents, claim.gradients, values))
        self.subject, self.truth = subject, truth

    def _around(self, draws: Draws, still: frozenset[int]) -> list[Tensors]:
        layer = self._twin.layer
        sizes = reaches(layer, coarsest(*(precision_of(x.dtype) for x in layer.point)), nearest=True)
        steps = [size.mul_(draws.signed(size)) * (k not in still) for k, size in enumerate(sizes)]
        return list(filter(None, map(self._twin.at, both_sides(layer, steps))))

    @cached_property
    def _is_on_a_kink(self) -> bool:
        pairs = [pair for side in self._sides for pair in zip(side, self._centre, strict=True)]
        jump = policy.CLEAR_SHARE * max(map(peak, self._centre))
        return not all(peak(side - centre) <= jump for side, centre in pairs)

    def _sides_of_a_hidden_kink(self, index: int) -> Tensors:
        """The nearest neighbours of a zero are lost in `x + 1`, and so is a kink there. The gradients past it."""
        layer, centre = self._twin.layer, self._centre[index]
        if all(x.all() for x in layer.point):
            return []
        sizes = reaches(layer, coarsest(*(precision_of(x.dtype) for x in layer.point)), nearest=False)
        sides = [each[index] for each in map(self._twin.at, both_sides(layer, sizes)) if each]
        return sides if any(peak(side - centre) > policy.CLEAR_SHARE * peak(centre) for side in sides) else []

    def _grounds(self, index: int) -> Iterator[tuple[Differences, Tensor]]:
        """Where lines may pass, with the twin's gradient there: through the point, and then off any kink or jump."""
        layer, cotangents = self.truth.layer, self.entries.seeds
        if not self._is_on_a_kink:
            yield Differences(layer, cotangents), self._centre[index]
        shift, still = self.entries.truths_precisions[index].eps ** policy.SHIFT_POWER, self.truth.fixed - {index}
        steps = [self.subject.draws.inward(x) * shift * (k not in still) for k, x in enumerate(layer.point)]
        aside = layer.at(list(map(moved, layer.point, steps)))
        if found := self._twin._replace(layer=aside).at():
            yield Differences(aside, cotangents), found[index]

    def confirm(self, index: int, unseen: Slices, budget: Budget) -> tuple[Slices, float] | Reading:
        """The slices of the twin's gradient that are still not confirmed, and the resolution; or what ends it."""
        if index in self._cleared:
            return [torch.zeros_like(mask) for mask in unseen], policy.CONVERGENCE
        if not all_finite(self.results[index]):
            return self._not_finite(index)
        resolution = math.inf
        for differences, gradient in self._grounds(index):
            if not all_finite(gradient):
                return self.wording(index).undecided("not finite")
            survey = Survey(self.entries, differences, index, gradient, unseen)
            try:
                survey.run(budget)
            except Refuted as refuted:
                is_at_the_point = differences.layer is self.truth.layer
                sides = self._sides_of_a_hidden_kink(index) if is_at_the_point else []
                slack = policy.CONVERGENCE * peak(gradient)
                if any(peak(side - gradient) <= slack for side in sides):
                    continue
                if sides and peak(gradient - gradient.clamp(*torch.stack(sides).aminmax(dim=0))) <= slack:
                    return self.wording(index).undecided("hidden kink")
                return self._refuted(index, refuted, is_at_the_point)
            unseen, resolution = survey.unseen, min(resolution, survey.resolution)
            if not (count(unseen) and survey.met_a_feature):
                break
        return unseen, max(resolution, policy.CONVERGENCE)

    def _refuted(self, index: int, refuted: Refuted, is_at_the_point: bool) -> Reading:
        words, claimed, slope = self.wording(index), wide(self.results[index]), refuted.slope
        if refuted.caveat:
            return words.undecided(refuted.caveat)
        if self.truth.layer is not self.subject.layer and not self.judge(index)[1].agrees:
            raise LayerError("backward", refuted)  # The twin is wrong, but the layer is something else.
        if refuted.position is None or not is_at_the_point:
            reading = words.wrong_slope(claimed, slope)
        else:
            reading = words.wrong_entries(_at(claimed, refuted.position, slope.expected, slope.allowance))
        return reading.but(margin=slope.margin, fault="mathematics")

    def _not_finite(self, index: int) -> Reading:
        """A NaN or infinite gradient is wrong wherever the output has a slope that the dtype can hold."""
        words, claimed = self.wording(index), wide(self.results[index])
        bad = (~claimed.isfinite()).reshape(-1).nonzero().view(-1)
        positions = bad[:: -(-len(bad) // policy.MOST_SUBSETS)].tolist()
        differences = Differences(self.truth.layer, self.entries.seeds)
        slopes = [differences.limit(index, position) for position in positions]
        most = torch.finfo(self.results[index].dtype).max / 2
        if not all(self.subject.finite) or not all(slope is not None and abs(slope) < most for slope in slopes):
            return words.undecided("not finite")
        slope = claimed.new_tensor(slopes[0])
        return words.wrong_entries(_at(claimed, positions[0], slope, policy.CLOSE * finite(slope).abs()))


def _at(claimed: Tensor, position: int, value: Tensor, error: Tensor) -> Decision:
    """The claim beside a truth that is known in one entry."""
    expected = claimed.new_full(claimed.shape, torch.nan)
    expected.view(-1)[position] = value
    return Decision(claimed, Estimate(expected, expected, {"truncation": Term(error)}))
