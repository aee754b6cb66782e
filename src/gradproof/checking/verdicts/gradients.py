"""The gradients of a subject: which cotangents are tried, against which truth, until every slice has been seen."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch

from gradproof.checking.evidence import Reading, gravest
from gradproof.checking.layers.base import LayerError
from gradproof.checking.messages import Wording
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Tensors, finite, identical, norm, wide
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.entries import Truth
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.progress import Progress
from gradproof.checking.verdicts.quick import Quick
from gradproof.checking.verdicts.sources import DIFFERENCES, own_truths
from gradproof.checking.verdicts.survey import Budget
from gradproof.checking.verdicts.twins import TwinComparison

Readings = dict[int, Reading]


class Gradients:
    """`truths` tells afterwards which truth judged each variable; none did where the quick test was enough."""

    def __init__(self, subject: Subject, first: Claim, reference: Truth | None) -> None:
        self.subject, self.first, self.reference = subject, first, reference
        self.truths: dict[int, Truth] = {}
        self._quick = Quick(subject.layer, subject.outputs, subject.draws)
        self._budget = Budget(
            max(policy.FEW_LINES, min(policy.MOST_LINES, policy.LINE_WORK // max(subject.largest, 1)))
        )

    def truth_name(self, indices: Iterable[int]) -> str:
        names = (self.truths[k].name for k in indices if k in self.truths)
        return " and ".join(dict.fromkeys(names)) or (self.reference.name if self.reference else DIFFERENCES)

    def judge(self, indices: Iterable[int]) -> Readings:
        subject, indices = self.subject, list(indices)
        readings = {k: Wording(subject, "gradient", k).passed() for k in indices if not subject.layer.point[k].numel()}
        if self.reference:
            readings |= self._against(self.reference, [k for k in indices if k not in readings])
            # Plain code often gives NaN at a kink where a kernel is careful. The layer can still be its own truth.
            lacking = [
                k
                for k in indices
                if readings[k].finding.cause == "not finite" and self.first.gradients[k].isfinite().all()
            ]
            found = Gradients(subject, self.first, None) if lacking else None
            for k, reading in found.judge(lacking).items() if found else ():
                if found and reading.finding.verdict != "inconclusive":
                    readings[k], self.truths[k] = (
                        reading,
                        found.truths.get(k) or Truth(DIFFERENCES, subject.layer, True, True),
                    )
        elif reason := self._obstacle():
            readings = {k: Wording(subject, "gradient", k).undecided(reason) for k in indices}
        else:
            readings |= self._quickly([k for k in indices if k not in readings])
            truths = own_truths(subject, self.first.cotangents)
            if len(readings) < len(indices) and not self._repeats():
                return {k: Wording(subject, "gradient", k).undecided("not repeatable") for k in indices}
            while pending := [k for k in indices if k not in readings]:
                truth = next(truths)
                try:
                    readings |= self._against(truth, pending)
                except LayerError:
                    if truth.layer is subject.layer:
                        raise
        return {k: readings[k] for k in indices}

    def _obstacle(self) -> str | None:
        if all(self.subject.finite):
            return None
        outputs = list(itertools.compress(self.subject.outputs, self.subject.used))
        return (
            "no output"
            if any(y.isnan().any() for y in outputs) or not any(y.isfinite().any() for y in outputs)
            else None
        )

    def _repeats(self) -> bool:
        """Whether the forward pass gives the same again, up to the rounding that atomic sums reorder."""
        subject = self.subject
        again = subject.layer.evaluate("forward", point=subject.layer.point)
        limit = math.sqrt(subject.precision.eps)
        return all(
            identical(a, b) or (a.shape == b.shape and norm(finite(wide(a) - wide(b))) <= limit * norm(finite(wide(b))))
            for a, b in zip(again, subject.outputs, strict=True)
        )

    def _quickly(self, indices: list[int]) -> Readings:
        if self.subject.precision.name != "float64":
            return {}
        cleared = self._quick.clear(self.first, indices)
        for _, claim in self._apart() if cleared else ():
            cleared = {k: cleared[k] for k in self._quick.clear(claim, cleared)}
        return {k: Wording(self.subject, "gradient", k).passed(cleared[k], policy.CONVERGENCE) for k in cleared}

    def _apart(self) -> Iterator[tuple[Tensors, Claim]]:
        """Claims for parts of the outputs that the rest would hide, with the weights that single them out."""
        balance = None if self.subject.precision.is_half else self._quick.balance
        for weights in itertools.chain(self.subject.each_output(), [balance] if balance else []):
            yield weights, self.subject.claim(self.subject.cotangents(weights=weights))

    def _against(self, truth: Truth, indices: list[int]) -> Readings:
        if not indices:
            return {}
        is_double = truth.is_twin and all(x.dtype == torch.float64 for x in truth.layer.point)
        quick = (
            Quick(truth.layer, [y.clone() for y in truth.layer.evaluate("forward")], self.subject.draws)
            if is_double
            else None
        )
        readings = self._until_seen(truth, quick, indices, self.first, None)
        for weights, claim in self._apart() if all(reading.passed for reading in readings.values()) else ():
            found = self._until_seen(truth, quick, indices, claim, weights)
            readings = {k: readings[k] if found[k].passed else gravest(readings[k], found[k]) for k in indices}
            if any(reading.failed for reading in readings.values()):
                break
        self.truths |= dict.fromkeys(indices, truth)
        return readings

    def _until_seen(
        self, truth: Truth, quick: Quick | None, indices: list[int], first: Claim, weights: Tensors | None
    ) -> Readings:
        subject = self.subject
        progress = [Progress(subject, k, is_of_all_outputs=weights is None) for k in indices]
        for claim in itertools.chain([first], subject.further_claims(weights)):
            if truth.is_twin:
                comparison: Comparison = TwinComparison(subject, truth, claim, quick)
            else:
                comparison = Comparison(subject, truth, "gradient", claim.cotangents, claim.gradients)
            for each in progress:
                if not each.is_done:
                    each.advance(comparison, self._budget)
            if all(each.is_done for each in progress) or any(each.reading.failed for each in progress):
                break
            del comparison  # Its memory is needed for the next.
        for each in progress:
            if not each.is_done:
                each.finish(comparison)
        return {each.index: each.reading for each in progress}
