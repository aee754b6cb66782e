"""One quantity of the layer beside a truth that gives every entry."""

from collections.abc import Callable
from functools import cached_property

import torch

from gradproof.checking.evidence import Reading, gravest
from gradproof.checking.messages import Wording
from gradproof.checking.numerics.decide import Decision, Slices, all_slices, both, count, decide
from gradproof.checking.numerics.tensors import all_finite, dot, finite, minus, peak, room
from gradproof.checking.truth.entries import Entries
from gradproof.checking.truth.kinks import Neighbours
from gradproof.checking.verdicts.caveats import Mismatch


class Comparison:
    def __init__(self, entries: Entries) -> None:
        self.entries, self.results = entries, entries.own.results

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.entries)

    def wording(self, index: int) -> Wording:
        return Wording(self.entries.subject, self.entries.kind, index, self.entries.seeds)

    def judge(self, index: int, until: Callable[[Decision], bool] = lambda _: True) -> tuple[Reading, Decision]:
        """Whether one result agrees with the truth. A pass here has yet to meet the rule for a pass."""
        decision = decide(self.results[index], self.entries.stages(index), until)
        if not decision.agrees:
            decision = decide(self.results[index], [self.neighbours.estimates(index)])
        return (self._agreed if decision.agrees else self._mismatched)(index, decision), decision

    def _mismatched(self, index: int, decision: Decision) -> Reading:
        words, mismatch = self.wording(index), Mismatch(self.entries, index, decision)
        if caveat := "kinks" if self.neighbours.is_exhausted else mismatch.caveat():
            return words.undecided(caveat, self.entries.precision(index))
        return words.wrong_entries(decision).but(fault=mismatch.fault if self.entries.kind == "gradient" else None)

    def _agreed(self, index: int, decision: Decision) -> Reading:
        """Each entry may be right alone, and yet not all of them together."""
        entries, words, expected = self.entries, self.wording(index), decision.expected
        if decision.unjudged is not None or (entries.kind != "forward" and not all_finite(decision.claimed)):
            return words.undecided("not finite")
        ratio = torch.div(expected, decision.allowance, out=room(expected))
        best = peak(ratio if all_finite(ratio) else finite(ratio))
        resolution = 1 / best if best > 1 else None
        if decision.estimate.low is not decision.estimate.high and entries.kind == "gradient":
            x, jumps = entries.truth.layer.point[index], decision.estimate.low < decision.estimate.high
            # Neighbours in half precision are often tied again, and there a twin only repeats the claim.
            if entries.truth.is_twin and x.itemsize == 2 and (x * jumps).any():
                return words.undecided("kinks")
            if not self._shares_are_right:
                return words.wrong_shares(decision.claimed)
        elif resolution and entries.precision(index).is_coarse and all_finite(expected):
            # A factor that is common to all entries shows far below the noise of one.
            clear = torch.hardshrink(ratio, 1, out=ratio).mul_(decision.allowance)
            along = dot(entries.values[index], entries.values[index]) + dot(clear, minus(decision.claimed, expected))
            if not (pooled := decide(clear.new_tensor(along), entries.stages(index, pooled=True))).agrees:
                return words.wrong_factor(decision, pooled)
            resolution = min(resolution, (pooled.allowance / pooled.expected).item())
        return words.passed(decision.margin, resolution)

    @cached_property
    def _shares_are_right(self) -> bool:
        return decide(self.neighbours.along_ties(self.results), [self.neighbours.tie_estimates()]).agrees

    def excuse(self, index: int, unseen: Slices) -> Reading:
        """There is no verdict unless each of these slices is seen now, or is within the layer's own rounding."""
        reading, decision = self.judge(index, lambda each: not count(both(unseen, each.unresolved(excusing=True))))
        if reading.passed and count(unseen := both(unseen, decision.unresolved(excusing=True))):
            return self.wording(index).undecided("ill conditioned", self.entries.precision(index), unseen)
        return reading

    def judge_all(self) -> Reading:
        """One reading for all the results together."""
        if self.entries.kind == "forward":
            return gravest(*(self.judge(k)[0] for k in range(len(self.results))))
        return gravest(*(self.excuse(k, all_slices(result)) for k, result in enumerate(self.results)))
