"""What all probes share: the plain call, and the comparison of another call with it."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradproof.checking import messages
from gradproof.checking.evidence import Reading
from gradproof.checking.layers.base import Kind
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.pytorch.running.passes import Pass
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Estimate, Term, decide
from gradproof.checking.numerics.precision import precision_of
from gradproof.checking.numerics.tensors import (
    Cotangents,
    Tensors,
    along,
    differing,
    finite,
    identical,
    over_slices,
    wide,
)
from gradproof.checking.start import Start
from gradproof.checking.subject import Subject
from gradproof.checking.truth.arithmetic import copies
from gradproof.checking.truth.entries import Entries
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.sources import itself

Failures = Iterator[Reading]
JudgeCall = Callable[[Call, Sequence[int]], dict[int, Reading]]
"""The readings of some gradients of the call at other values or in another mode, against the same truth."""
Slack = Callable[[int], Tensor | None]
"""For a result, a further difference that is known to be rounding."""


class Baseline:
    """The plain call."""

    def __init__(self, start: Start, judge: JudgeCall, not_checked: dict[str, str], waived: Collection[str]) -> None:
        self.start, self.judge, self.not_checked, self.waived = start, judge, not_checked, waived
        self.call, self.subject, self.outputs = start.call, start.subject, start.subject.outputs
        self.cotangents, self.gradients = start.claim.cotangents, start.claim.gradients
        self.last: Tensors = []
        """The gradients of the pass that was compared last, in the memory that the layer gave them."""
        self._tolerances: dict[int, tuple[Tensor, Tensor]] = {}

    def some(self, items: list[int]) -> list[list[int]]:
        """Each item alone, and all but each."""
        chosen = (
            items
            if len(items) <= policy.MOST_SUBSETS
            else sorted(self.subject.draws.random.sample(items, policy.MOST_SUBSETS))
        )
        return [[k] for k in chosen if len(items) > 1] + [
            [j for j in items if j != k] for k in chosen if len(items) > 2
        ]

    def draws_the_same(self, run: Pass) -> bool:
        """Random numbers go by position in memory."""
        return not self.call.state.is_random or all(map(identical, run.outputs, self.outputs))

    def same_pass(self, when: str, run: Pass, frozen: Collection[int] = (), **how: Any) -> Failures:
        """A comparison may call the layer again, so the backward pass is taken first; `how` is for that."""
        pairs = zip(run.outputs, self.outputs, strict=False)
        if len(run.outputs) != len(self.outputs) or any(y.shape != usual.shape for y, usual in pairs):
            yield messages.prefixed(messages.changed_shape(), when)
            return
        changed = differing(run.outputs, self.outputs)
        outputs = [run.outputs[k].clone() if k in changed else usual for k, usual in enumerate(self.outputs)]
        self.last = run.backward(self.cotangents, **how)
        gradients = [g.clone() for g in self.last] if changed else self.last
        yield from self.same(when, "forward", outputs, self.outputs)
        yield from self.same_gradients(when, gradients, frozen)

    def same_gradients(self, when: str, gradients: Tensors, frozen: Collection[int] = ()) -> Failures:
        got = [self.gradients[k] if k in frozen else g for k, g in enumerate(gradients)]
        return self.same(when, "gradient", got, self.gradients, self.cotangents, self.subject.allowances.get)

    def same(
        self,
        when: str,
        kind: Kind,
        got: Tensors,
        expected: Tensors,
        seeds: Cotangents = (),
        slack: Slack = lambda _: None,
    ) -> Failures:
        """Two results of the layer itself, which may take another path for each."""
        apart = [k for k in differing(got, expected) if not self._is_near(got[k], expected[k], slack(k))]
        yield from self.compared(self.subject, when, kind, got, expected, seeds, apart)

    def compared(
        self,
        subject: Subject,
        when: str,
        kind: Kind,
        got: Tensors,
        expected: Tensors,
        seeds: Cotangents,
        apart: Sequence[int],
    ) -> Failures:
        """Of the results in `apart`, those that differ by more than the rounding of `subject`, which gave `got`."""
        if apart:
            got = [tensor.clone() for tensor in got]
            comparison = Comparison(Entries(subject, itself(self.subject), kind, seeds, got, copies(expected)))
            readings = (comparison.judge(k)[0] for k in apart)
            yield from (messages.prefixed(reading.but(fault=None), when) for reading in readings if reading.failed)

    def unchanged_gradients(self, when: str, gradients: Tensors, least: float) -> Failures:
        """Gradients that had no reason to round differently, except in entries below `least`."""
        for k in differing(gradients, self.gradients):
            value, allowance = wide(self.gradients[k]), Term(wide(self.tolerance(self.gradients[k])).clamp(min=least))
            if not (decision := decide(gradients[k], [[Estimate(value, value, {"rounding": allowance})]])).agrees:
                words = messages.Wording(self.subject, "gradient", k, self.cotangents)
                yield messages.prefixed(words.wrong_entries(decision), when)

    def _is_near(self, got: Tensor, expected: Tensor, more: Tensor | None) -> bool:
        gap = (got - expected).abs_()
        if more is not None and (gap := gap.sub_(more)).max().item() <= 0:
            return True
        return gap.sub_(self.tolerance(expected)).max().item() <= 0 or identical(got, expected)

    def tolerance(self, expected: Tensor) -> Tensor:
        """Faults of this kind are gross, so a share of the peak of each entry's smallest slice will do."""
        if id(expected) not in self._tolerances:
            precision, size = precision_of(expected.dtype), finite(expected).abs_()
            if size.ndim > 1:
                peaks = over_slices(size, torch.amax)
                size = reduce(torch.minimum, (along(each, axis, size) for axis, each in enumerate(peaks)))
            share = precision.outright if precision.is_half else math.sqrt(precision.eps)
            self._tolerances[id(expected)] = expected, size.mul_(share).add_(precision.underflow)
        return self._tolerances[id(expected)][1]
