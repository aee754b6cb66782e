"""The one comparison of a claim with the truth, and the rule for a pass."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import LARGE, all_finite, finite, minus, over_slices, peak, room, wide

Slices = list[Tensor]
"""For each axis of a tensor, a mask of its slices: the rows, the columns, or the entries of a vector."""

WEAKNESS = ("truncation", "sampling")
"""The terms that are errors of the truth, not of the layer. They excuse a mismatch, but never count towards a pass."""


class Term(NamedTuple):
    """Magnitudes times a factor. The product is not kept, since large tensors would need one for each term."""

    size: Tensor
    factor: float = 1.0


@dataclass(frozen=True)
class Estimate:
    """What a truth measured, in float64. Entries, slopes along lines and means all take this form."""

    low: Tensor
    high: Tensor
    """The same as `low`, except at a kink."""
    error: Mapping[str, Term]
    """How far a correct claim may be outside, by cause. The causes overlap, so the largest counts."""
    faint: Tensor | float = 0.0
    """A change this small stays within the layer's own rounding and `approx`, so it need not be seen."""
    null: Term | None = None
    """A true value this small is zero, to the truth's own rounding. Nothing could zero or double it."""
    samples: int = 0
    """How many samples stand behind the newest term, if more of them could enlarge it."""
    cap: Tensor | None = None
    """The most that this term can become, if its samples are too lumpy to say when more would not help."""

    @property
    def allowance(self) -> Tensor:
        terms = sorted(self.error.values(), key=lambda term: -term.size.ndim)
        allowance = wide(terms[0].size, copy=True).abs_().mul_(terms[0].factor)
        for term in terms[1:]:
            allowance.clamp_(min=wide(term.size, copy=True).abs_().mul_(term.factor))
        return allowance

    def at(self, positions: Tensor) -> "Estimate":
        """Of some entries, by flat position. It serves to decide agreement only."""

        def take(tensor: Tensor) -> Tensor:
            return tensor.take(positions) if tensor.ndim else tensor

        error = {name: Term(take(term.size), term.factor) for name, term in self.error.items()}
        cap = None if self.cap is None else take(self.cap)
        return Estimate(take(self.low), take(self.high), error, samples=self.samples, cap=cap)


class Decision:
    """A claim beside an estimate."""

    def __init__(self, claimed: Tensor, estimate: Estimate, largest: float = math.inf) -> None:
        """`largest` is the largest number that the claim's dtype holds."""
        self.claimed = claimed = wide(claimed)
        self.estimate, self.allowance = estimate, estimate.allowance
        self.expected = estimate.low if estimate.low is estimate.high else _nearest(claimed, estimate)
        self.error = minus(claimed, self.expected).abs_()
        self.unjudged: Tensor | None = None
        """Entries where the truth is NaN or does not fit the claim's dtype, and the claim is something else."""
        if not peak(self.expected) < largest / 2:
            beyond = ~(self.expected.abs() < largest / 2)
            unjudged = beyond & (claimed != self.expected) & ~(self.error < self.allowance)
            self.unjudged = unjudged if unjudged.any() else None
            self.error.masked_fill_(beyond, 0.0)
        self.margin = peak(self.excess)
        """The worst error over its allowance."""

    @property
    def excess(self) -> Tensor:
        """Each error over its allowance; infinite where the claim is NaN."""
        ratio = torch.div(self.error, self.allowance, out=room(self.error))
        return ratio if all_finite(ratio) else ratio.nan_to_num_(math.inf, math.inf).masked_fill_(self.error == 0, 0.0)

    @property
    def agrees(self) -> bool:
        return self.margin <= 1

    def some_outside(self) -> Tensor | None:
        """Of a large tensor, the flat positions of some entries that disagree: all of them, if they are few."""
        if self.agrees or self.error.numel() < LARGE or not math.isfinite(self.margin):
            return None
        outside = (self.error > self.allowance).reshape(-1).nonzero().view(-1)
        return outside[:: len(outside) // LARGE | 1].clone() if len(outside) else None

    @property
    def is_settled(self) -> bool:
        """Whether more samples of the newest term could not change it."""
        count, cap = self.estimate.samples, self.estimate.cap
        if self.agrees:
            return count >= policy.FEW_SAMPLES
        if cap is not None:
            return count > 1 and not (self.error <= self.allowance.clamp(min=cap)).all()
        return count >= policy.FEW_SAMPLES and self.margin > policy.HOPELESS ** (1 / count)

    def unresolved(self, excusing: bool = False) -> Slices:
        """The slices that could be zeroed or doubled for all that is seen here.

        With `excusing`, less those whose errors are all faint: the first exemption from the rule. The second, another
        slope at a kink, is in the range of the estimate.
        """
        size, error = finite(self.expected).abs_(), self.estimate.error
        weakness = [error[term].size * error[term].factor for term in WEAKNESS if term in error]
        seen, blur = is_seen(size, self.error, sum(weakness)), sum(weakness, self.error)
        missed = ~seen & (blur > 0)
        if null := self.estimate.null:
            missed &= size > wide(null.size, copy=True).mul_(null.factor)
        if not missed.any():
            return [~mask for mask in all_slices(size)]
        doubtful = missed & (blur > self.estimate.faint)
        # Of a slice that is only noise, a few entries are close by chance, so the majority decides.
        votes = over_slices(seen.float().sub_(doubtful.float()), torch.sum)
        some = over_slices((doubtful if excusing else missed).float(), torch.amax)
        return [(vote <= 0) & (has > 0) for vote, has in zip(votes, some, strict=True)]


def is_seen(size: Any, error: Any, weakness: Any) -> Any:
    """The rule for a pass, for a part of this size: zeroed or doubled, it could not have come so near the truth."""
    least = error / policy.CLOSE
    least += weakness / policy.DOUBLED
    return size > least


def _nearest(claimed: Tensor, estimate: Estimate) -> Tensor:
    return claimed.nan_to_num(0.0).clamp(estimate.low, estimate.high)


def decide(
    claimed: Tensor, stages: Iterable[Iterable[Estimate]], until: Callable[[Decision], bool] = lambda _: True
) -> Decision:
    """Take ever dearer estimates until the claim agrees with one that also satisfies `until`, or they run out.

    A stage refines one term of the allowance by sampling. It is left when more samples could not help.
    """
    largest = torch.finfo(claimed.dtype).max
    decision, last, pending = None, None, None
    for stage in stages:
        for last in stage:
            # Allowances only grow, so while some entries of many are outside, those alone need a look.
            judged = None if pending is None else Decision(claimed.take(pending), last.at(pending), largest)
            if decision := None if judged and not judged.agrees else Decision(claimed, last, largest):
                if decision.agrees and until(decision):
                    return decision
                judged, pending = decision, decision.some_outside()
            if judged and judged.is_settled:
                break
            decision = judged = None  # Its memory is needed for the next sample.
    assert last
    return decision or Decision(claimed, last, largest)


def all_slices(like: Tensor) -> Slices:
    return [like.new_ones(size, dtype=torch.bool) for size in like.shape or (1,)] if like.numel() else []


def count(slices: Slices) -> int:
    return int(torch.cat(slices).sum()) if slices else 0


def both(first: Slices, second: Slices) -> Slices:
    return [a & b.to(a.device) for a, b in zip(first, second, strict=True)]
