"""Judging against a twin: the layer's own code, in the widest dtype that it takes.

Finite differences confirm the twin's gradient off any kink. Its values around the point are then the truth.
"""

from functools import cached_property

import torch
from torch import Tensor

from gradproof.checking.evidence import Reading
from gradproof.checking.layers.base import LayerError
from gradproof.checking.messages import with_fault
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Decision, Estimate, Slices
from gradproof.checking.numerics.precision import coarsest, precision_of
from gradproof.checking.numerics.tensors import Tensors, all_finite, finite, moved, peak, wide
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.arithmetic import copies, sample
from gradproof.checking.truth.differences import Differences
from gradproof.checking.truth.entries import Truth
from gradproof.checking.truth.kinks import both_sides, constants, reaches
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.quick import Quick
from gradproof.checking.verdicts.survey import Budget, Refuted, Survey


class TwinComparison(Comparison):
    def __init__(self, subject: Subject, truth: Truth, claim: Claim, quick: Quick | None) -> None:
        layer, cotangents = truth.layer, claim.cotangents
        self._centre = copies(layer.evaluate("gradient", cotangents))
        self._cleared = quick.clear(Claim(cotangents, self._centre), range(len(self._centre))) if quick else {}
        # Never the gradient at the point itself: the side that it takes of a kink is part of the claim.
        sizes = reaches(layer, coarsest(*(precision_of(x.dtype) for x in layer.point)), nearest=True)
        still = constants(claim.gradients)
        steps = [size.mul_(subject.draws.signed(size)) * (k not in still) for k, size in enumerate(sizes)]
        self._sides = [
            found for x in both_sides(layer, steps) if (found := sample(layer, "gradient", cotangents, self._centre, x))
        ]
        values = [torch.stack(each).nanmean(0) for each in zip(*self._sides, strict=True)] or self._centre
        super().__init__(subject, truth, "gradient", cotangents, claim.gradients, values)

    @cached_property
    def _ground(self) -> tuple[Differences, Tensors]:
        """Where the lines pass, and the twin's gradients there."""
        layer, cotangents = self.truth.layer, self.entries.seeds
        pairs = [pair for side in self._sides for pair in zip(side, self._centre, strict=True)]
        if not all(peak(side - centre) <= policy.CLEAR_SHARE * peak(centre) for side, centre in pairs):
            shift = coarsest(*self.entries.truths_precisions).eps ** policy.SHIFT_POWER
            still = constants(self.results)
            aside = layer.at(
                [x if k in still else moved(x, self.subject.draws.inward(x), shift) for k, x in enumerate(layer.point)]
            )
            if found := sample(aside, "gradient", cotangents, self._centre):
                return Differences(aside, cotangents), found
        return Differences(layer, cotangents), self._centre

    def confirm(self, index: int, unseen: Slices, budget: Budget) -> tuple[Slices, float] | Reading:
        """The slices of the twin's gradient that are still not confirmed, and the resolution; or what ends it."""
        if index in self._cleared:
            return [torch.zeros_like(mask) for mask in unseen], self._cleared[index][1]
        if not all_finite(self.results[index]):
            return self._not_finite(index)
        differences, gradients = self._ground
        words, claimed = self.wording(index), wide(self.results[index])
        if not all_finite(gradients[index]):
            return words.undecided("not finite")
        survey = Survey(self.entries, differences, index, gradients[index], unseen)
        try:
            survey.run(budget)
        except Refuted as refuted:
            if refuted.caveat:
                return words.undecided(refuted.caveat)
            if not self.judge(index)[1].agrees:  # The twin is wrong, but the layer is something else.
                raise LayerError("backward", refuted) from None
            if refuted.position is None:
                reading = words.wrong_slope(claimed, refuted.slope)
            else:
                reading = words.wrong_entries(
                    _at(claimed, refuted.position, refuted.slope.expected, refuted.slope.allowance)
                )
            return with_fault(reading.but(margin=refuted.slope.margin), "mathematics", self.entries.precision(index))
        return survey.unseen, max(survey.resolution, policy.CONVERGENCE)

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
    return Decision(claimed, Estimate(expected, expected, {"truncation": error}))
