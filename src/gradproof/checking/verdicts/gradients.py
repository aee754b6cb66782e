"""The gradients of a subject: which cotangents are tried, against which truth, until every slice has been seen."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress

import torch

from gradproof.checking.evidence import Evidence, Reading, gravest
from gradproof.checking.layers.base import LayerError
from gradproof.checking.messages import Wording, prefixed
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Tensors, all_finite, finite, identical, minus, norm, wide
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.arithmetic import copies
from gradproof.checking.truth.entries import Entries, Truth
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.progress import Progress
from gradproof.checking.verdicts.quick import Quick
from gradproof.checking.verdicts.sources import DIFFERENCES, itself, own_truths
from gradproof.checking.verdicts.survey import Budget
from gradproof.checking.verdicts.twins import TwinComparison

Readings = dict[int, Reading]


class Gradients:
    """`truths` tells afterwards which truth judged each variable; none did where the quick test was enough."""

    def __init__(self, subject: Subject, first: Claim, reference: Truth | None) -> None:
        self.subject, self.first, self.reference = subject, first, reference
        self.truths: dict[int, Truth] = {}
        self._quick = Quick(subject.layer, subject.outputs, subject.draws)
        self._budget = Budget(min(policy.MOST_LINES, max(policy.FEW_LINES, policy.LINE_WORK // (subject.largest or 1))))

    def truth_name(self, indices: Iterable[int]) -> str:
        return " and ".join(dict.fromkeys(self.truths[k].name for k in indices if k in self.truths)) or DIFFERENCES

    def judge(self, indices: Iterable[int]) -> Readings:
        readings = {k: Wording(self.subject, "gradient", k).passed() for k in indices}
        pending = [k for k in readings if self.subject.layer.point[k].numel()]
        if not self.reference:
            return readings | self._alone(pending)
        readings |= self._against(self.reference, pending)
        # Plain code often gives NaN at a kink where a kernel is careful. The layer can still be its own truth.
        lacking = [
            k for k in pending if readings[k].finding.cause == "not finite" and all_finite(self.first.gradients[k])
        ]
        self.truths |= dict.fromkeys(lacking, itself(self.subject))
        return readings | {k: found for k, found in self._alone(lacking).items() if found.finding.cause is None}

    def _alone(self, indices: list[int]) -> Readings:
        subject = self.subject
        outputs = [] if all(subject.finite) else list(itertools.compress(subject.outputs, subject.used))
        if any(y.isnan().any() for y in outputs) or (outputs and not any(y.isfinite().any() for y in outputs)):
            return {k: Wording(subject, "gradient", k).undecided("no output") for k in indices}
        readings = self._quickly(indices) if indices else {}
        if len(readings) < len(indices) and not self._repeats():
            return {k: Wording(subject, "gradient", k).undecided("not repeatable") for k in indices}
        truths = own_truths(subject, self.first.cotangents)
        while pending := [k for k in indices if k not in readings]:
            truth = next(truths)
            with suppress(LayerError) if truth.layer is not subject.layer else nullcontext():
                readings |= self._against(truth, pending)
            # A kernel may take float64 and still round to the layer's own dtype inside, which then looks like steps.
            if truth.is_twin and truth.layer is not subject.layer:
                stepped = [k for k in pending if k in readings and readings[k].finding.cause == "straight-through"]
                found = self._against(itself(subject), stepped) if stepped else {}
                readings |= {k: reading for k, reading in found.items() if reading.passed}
        return readings

    def _repeats(self) -> bool:
        """Whether the forward pass gives the same again, up to the rounding that atomic sums reorder."""
        subject = self.subject
        again = subject.layer.evaluate("forward", point=subject.layer.point)
        limit = math.sqrt(subject.precision.eps)
        return all(
            identical(a, b) or (a.shape == b.shape and norm(finite(minus(a, b))) <= limit * norm(finite(wide(b))))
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
        quick = None
        if truth.is_twin and all(x.dtype == torch.float64 for x in truth.layer.point):
            quick = Quick(truth.layer, copies(truth.layer.evaluate("forward")), self.subject.draws)
        readings = self._until_seen(truth, quick, indices, self.first, None)
        for weights, claim in self._apart() if all(reading.passed for reading in readings.values()) else ():
            found = self._until_seen(truth, quick, indices, claim, weights)
            readings = {k: readings[k] if found[k].passed else gravest(readings[k], found[k]) for k in indices}
            if any(reading.failed for reading in readings.values()):
                break
        if all(reading.passed for reading in readings.values()):
            readings.update(self._failures_at_the_ends(truth, quick, indices))
        self.truths |= dict.fromkeys(indices, truth)
        return readings

    def _until_seen(
        self, truth: Truth, quick: Quick | None, indices: list[int], first: Claim, weights: Tensors | None
    ) -> Readings:
        subject = self.subject
        progress = [Progress(subject, k, is_of_all_outputs=weights is None) for k in indices]
        for claim in itertools.chain([first], subject.further_claims(weights)):
            if self._advance([each for each in progress if not each.is_done], truth, quick, claim):
                break
        return {each.index: each.reading for each in progress}

    def _comparison(self, truth: Truth, quick: Quick | None, claim: Claim) -> Comparison:
        if truth.is_twin:
            return TwinComparison(self.subject, truth, claim, quick)
        return Comparison(Entries(self.subject, truth, "gradient", claim.cotangents, claim.gradients))

    def _failures_at_the_ends(
        self, truth: Truth, quick: Quick | None, indices: list[int]
    ) -> Iterator[tuple[int, Reading]]:
        """So few entries show neither the format that a kernel rounds to nor the usual size of its results. So only
        an error beyond all of its own rounding counts."""
        subject = self.subject
        for weights in subject.ends():
            comparison = self._comparison(truth, quick, subject.claim(subject.cotangents(weights=weights)))
            comparison.entries.own.lower([subject.precision] * len(subject.names))
            for k in indices:
                reading = Progress(subject, k, is_of_all_outputs=False).judge(comparison, Budget(0))
                if (found := reading.evidence) and _is_beyond(found, comparison.entries.uncapped(k)):
                    yield k, prefixed(reading, "for the first and last entry of the output alone")

    def _advance(self, progress: list[Progress], truth: Truth, quick: Quick | None, claim: Claim) -> bool:
        """Returns whether no further cotangent is needed."""
        comparison = self._comparison(truth, quick, claim)
        for each in progress:
            each.advance(comparison, self._budget)
        for each in progress if any(each.reading.failed for each in progress) else ():
            each.finish(comparison)
        return all(each.is_done for each in progress)


def _is_beyond(failure: Evidence, rounding: torch.Tensor) -> bool:
    if not all_finite(failure.claimed):  # What zeros in a cotangent do is for the probes to say.
        return False
    if failure.expected is None or failure.allowance is None:
        return True
    return bool(((failure.claimed - failure.expected).abs() > failure.allowance + rounding).any())
