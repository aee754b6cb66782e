"""One quantity of the layer beside a truth that gives every entry."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof.checking.evidence import Reading, gravest
from gradproof.checking.layers.base import Kind
from gradproof.checking.messages import Wording, with_fault
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Decision, Estimate, count, decide
from gradproof.checking.numerics.tensors import Cotangents, Tensors, all_finite, dot, finite, peak
from gradproof.checking.subject import Subject
from gradproof.checking.truth.arithmetic import copies, sample
from gradproof.checking.truth.entries import Entries, Truth
from gradproof.checking.truth.kinks import Neighbours, both_sides, reaches
from gradproof.results import Fault


class Comparison:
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
        self.entries = Entries(subject, truth, kind, seeds, results, values)
        self.subject, self.truth, self.kind, self.results = subject, truth, kind, results

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.entries)

    def wording(self, index: int) -> Wording:
        return Wording(self.subject, self.kind, index, self.entries.seeds)

    def judge(
        self, index: int, until: Callable[[Decision], bool] = lambda _: True, explains: bool = True
    ) -> tuple[Reading, Decision]:
        """Whether one result agrees with the truth. A pass here has yet to meet the rule for a pass."""
        entries, words, claimed = self.entries, self.wording(index), self.results[index]
        decision = decide(claimed, entries.stages(index), until)
        if not decision.agrees:
            decision = decide(claimed, [self.neighbours.estimates(index)])
        if not decision.agrees:
            if reason := self._caveat(index, decision):
                return words.undecided(reason, entries.precision(index)), decision
            return with_fault(
                words.wrong_entries(decision),
                self.fault(index, decision) if explains else None,
                entries.precision(index),
            ), decision
        if decision.unjudged is not None or (self.kind != "forward" and not all_finite(claimed)):
            return words.undecided("not finite"), decision
        best = peak(finite(decision.expected / decision.allowance))
        resolution = 1 / best if best > 1 else None
        if decision.estimate.low is not decision.estimate.high:
            if self.kind == "gradient" and self._cannot_part_ties(index, decision):
                return words.undecided("kinks"), decision
            if self.kind == "gradient" and not self._shares_are_right:
                return words.wrong_shares(decision.claimed), decision
        elif resolution and entries.precision(index).is_coarse and all_finite(decision.expected):
            # A factor that is common to all entries shows far below the noise of one.
            clear = F.hardshrink(decision.expected / decision.allowance, 1).mul_(decision.allowance)
            along = dot(decision.expected, decision.expected) + dot(clear, decision.claimed - decision.expected)
            pooled = decide(clear.new_tensor(along), entries.stages(index, pooled=True))
            if not pooled.agrees:
                return words.wrong_factor(decision, pooled), decision
            resolution = min(resolution, (pooled.allowance / pooled.expected).item())
        return words.passed(decision.margin, resolution), decision

    def judge_all(self, is_strict: bool = False) -> Reading:
        """One reading for all the results together. With `is_strict`, each is held to the rule for a pass."""
        readings = []
        for index in range(len(self.results)):
            reading, decision = self.judge(
                index, lambda each: not (is_strict and count(each.unresolved(excusing=True)))
            )
            if is_strict and reading.passed and count(unseen := decision.unresolved(excusing=True)):
                reading = self.wording(index).undecided("ill conditioned", self.entries.precision(index), unseen)
            readings.append(reading)
            if reading.failed:
                break
        return gravest(*readings)

    def _cannot_part_ties(self, index: int, decision: Decision) -> bool:
        """Neighbours in half precision are often tied again, and there a twin only repeats the claim."""
        x = self.truth.layer.point[index]
        return (
            x.element_size() == 2
            and self.truth.is_twin
            and bool((x * (decision.estimate.low < decision.estimate.high)).any())
        )

    @cached_property
    def _shares_are_right(self) -> bool:
        return decide(self.neighbours.along_ties(self.results), [self.neighbours.tie_estimates()]).agrees

    def fault(self, index: int, decision: Decision) -> Fault | None:
        """Whether the same code is right once its rounding is taken away."""
        if self.kind != "gradient":
            return None
        wrong, exact = decision.excess > 1, self._without_rounding
        if exact is not None:
            return "accuracy" if Decision(exact[index], decision.estimate).agrees else "mathematics"
        if not all_finite(decision.claimed):
            return None
        return "accuracy" if (decision.error <= self.entries.uncapped(index))[wrong].all() else "mathematics"

    @cached_property
    def _without_rounding(self) -> Tensors | None:
        return self.entries.own.in_float64()

    def _caveat(self, index: int, decision: Decision) -> str | None:
        """A reason not to call a mismatch a failure. None of them can make it a pass."""
        entries, wrong = self.entries, decision.excess > 1
        if not all(map(all_finite, self.results)):
            pairs = zip(entries.values, self.results, strict=True)
            if any(not peak(value) < torch.finfo(result.dtype).max / 2 for value, result in pairs):
                return "not finite"
        if self.kind == "gradient" and self.truth.is_own and all_finite(decision.claimed):
            if not self.truth.is_twin and (decision.expected.abs() <= decision.allowance).all():
                return "flat"
        if self.neighbours.is_exhausted or (self.kind == "gradient" and self._gates_coincide(index, decision, wrong)):
            return "kinks"
        # Rounding inside one operator can carry a few values across a kink: the layer's own neighbours then jump too.
        is_jump = (decision.error > policy.CLOSE * decision.expected.abs()) & (
            decision.error <= entries.uncapped(index)
        )
        if (
            is_jump[wrong].all()
            and wrong.sum() < policy.CLEAR_SHARE * wrong.numel()
            and self.fault(index, decision) == "accuracy"
        ):
            return "kinks"
        precision, natural = entries.precision(index), entries.unsaturated[index]
        in_a_tail = decision.error <= precision.outright * (natural if precision.is_half else peak(natural))
        if (
            in_a_tail[wrong].all()
            and not entries.own.replay
            and not (self._without_rounding and self.fault(index, decision) == "mathematics")
        ):
            return "saturated"
        return None

    def _gates_coincide(self, index: int, decision: Decision, wrong: Tensor) -> bool:
        """A row of zeros puts every ReLU after it on its kink. Each neighbour opens some of these gates, yet closing
        all or opening all is a valid choice for each operator. An entry that feeds one output has just one gate."""
        low, high = decision.estimate.low, decision.estimate.high
        both = low + high
        gates = Estimate(
            torch.minimum(low, both).clamp_(max=0), torch.maximum(high, both).clamp_(min=0), decision.estimate.error
        )
        if not ((high - low > policy.CLEAR_SHARE * both.abs()) & (Decision(decision.claimed, gates).excess <= 1))[
            wrong
        ].all():
            return False
        layer = self.truth.layer
        steps = reaches(layer, self.entries.truths_precisions[index], nearest=False)
        for k, step in enumerate(steps):
            step *= (torch.arange(step.numel(), device=step.device).view(step.shape) == wrong.int().argmax()) * (
                k == index
            )
        sides = [sample(layer, "forward", (), self.subject.outputs, point) for point in both_sides(layer, steps)]
        return all(sides) and sum(int((a != b).sum()) for a, b in zip(*sides, strict=True)) > 1
