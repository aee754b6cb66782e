"""Reasons not to call a mismatch a failure. Each can make it inconclusive, and none can make it a pass."""

import math
from functools import cached_property

import torch

from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Decision, Estimate
from gradproof.checking.numerics.tensors import all_finite, finite, norm, peak
from gradproof.checking.truth.arithmetic import Quantity
from gradproof.checking.truth.differences import Differences
from gradproof.checking.truth.entries import Entries
from gradproof.checking.truth.kinks import both_sides, reaches
from gradproof.results import Fault


class Mismatch:
    def __init__(self, entries: Entries, index: int, decision: Decision) -> None:
        self.entries, self.index, self.decision, self.wrong = entries, index, decision, decision.excess > 1

    @cached_property
    def fault(self) -> Fault | None:
        """Whether the same code is right once its rounding is taken away, or else scatters as far as it is off."""
        own, decision = self.entries.own, self.decision
        if not own.in_float64:
            scatters = (decision.error <= self.entries.uncapped(self.index))[self.wrong].all()
            return None if not all_finite(decision.claimed) else "accuracy" if scatters else "mathematics"
        if not Decision(own.in_float64[self.index], decision.estimate).agrees:
            return "mathematics"
        # Given wider tensors, code may take another path, so being right there does not explain a gross error.
        is_gross = math.inf > norm(decision.error) > policy.DOUBLED * norm(decision.expected)
        return "accuracy" if own.replay or not is_gross else None

    def caveat(self) -> str | None:
        if self._overflow_is_forced():
            return "not finite"
        if self.entries.kind == "gradient":
            is_replay = self.entries.truth.is_own and not self.entries.truth.is_twin
            if is_replay and all_finite(self.decision.claimed) and (reason := self._is_straight_through()):
                return reason
            if self._gates_coincide() or self._rounding_crosses_a_kink():
                return "kinks"
        return "saturated" if self._is_in_a_hidden_tail() or self._is_flushed() else None

    def _is_flushed(self) -> bool:
        """An intermediate value that underflows may afterwards be multiplied by any amount."""
        least = torch.finfo(torch.float32).eps ** 2 * peak(finite(self.decision.expected))
        return bool((self.decision.error <= least)[self.wrong].all()) and self.fault == "accuracy"

    def _overflow_is_forced(self) -> bool:
        pairs = list(zip(self.entries.values, self.entries.own.results, strict=True))
        fits = all(peak(value) < torch.finfo(result.dtype).max / 2 for value, result in pairs)
        return not fits and not all(all_finite(result) for _, result in pairs)

    def _is_straight_through(self) -> str | None:
        """Where the output is flat or jumps, the gradient that the author means is not its derivative."""
        if (self.decision.expected.abs() <= self.decision.allowance).all():
            return "flat"
        layer, subject = self.entries.truth.layer, self.entries.subject
        step = subject.draws.inward(layer.point[self.index]) * 2
        return (
            "staircase" if layer.has_steps and Differences(layer, self.entries.seeds).jumps(self.index, step) else None
        )

    def _gates_coincide(self) -> bool:
        """A row of zeros puts every ReLU after it on its kink. Each neighbour opens some of these gates, yet closing
        all or opening all is a valid choice for each operator. An entry that feeds one output has just one gate."""
        low, high, error = self.decision.estimate.low, self.decision.estimate.high, self.decision.estimate.error
        gates = Estimate(
            torch.minimum(low, low + high).clamp(max=0), torch.maximum(high, low + high).clamp(min=0), error
        )
        jumps = high - low > policy.CLEAR_SHARE * (low + high).abs()
        if not (jumps & (Decision(self.decision.claimed, gates).excess <= 1))[self.wrong].all():
            return False
        layer, first = self.entries.truth.layer, self.wrong & (self.wrong.flatten().cumsum(0) == 1).view(low.shape)
        sizes = reaches(layer, self.entries.truths_precisions[self.index], nearest=False)
        steps = [size * first if k == self.index else size * 0 for k, size in enumerate(sizes)]
        up, down = map(Quantity(layer, "forward", (), self.entries.subject.outputs).at, both_sides(layer, steps))
        return sum(int((a != b).sum()) for a, b in zip(up or (), down or (), strict=False)) > 1

    def _rounding_crosses_a_kink(self) -> bool:
        """Inside one operator, that puts a few entries off. The layer's own gradient then moves as far nearby."""
        own, error = self.entries.own, self.decision.error
        if not (self.wrong.sum() < policy.CLEAR_SHARE * self.wrong.numel() and self.fault == "accuracy"):
            return False
        # A small entry that is added to something rounds anew only if it moves as far as a typical one.
        reach, unexplained = self.entries.precision(self.index).reach, self.wrong.clone()
        for bends in filter(None, (own.quantity.bend(own.draws, reach, 1.0) for _ in range(policy.PATIENCE))):
            unexplained &= error > sum(map(torch.abs, bends[self.index]))
        return not unexplained.any()

    def _is_in_a_hidden_tail(self) -> bool:
        """A saturated value rounds the same way at every neighbour, so the error of a kernel there looks exact."""
        own, precision = self.entries.own, self.entries.precision(self.index)
        natural = self.entries.unsaturated[self.index]
        is_small = self.decision.error <= precision.outright * (natural if precision.is_half else peak(natural))
        return (
            bool(is_small[self.wrong].all()) and not own.replay and not (own.in_float64 and self.fault == "mathematics")
        )
