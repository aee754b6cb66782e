"""What all probes share: the plain call, and the comparison of another call with it."""

import dis
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import reduce

import torch
from torch import Tensor

from gradproof.checking import messages
from gradproof.checking.evidence import Reading
from gradproof.checking.layers.base import Kind
from gradproof.checking.layers.pytorch.call import WrongShape
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import Estimate, Term, decide
from gradproof.checking.numerics.precision import precision_of
from gradproof.checking.numerics.tensors import Cotangents, Tensors, along, equal, finite, identical, over_slices, wide
from gradproof.checking.start import Start
from gradproof.checking.truth.arithmetic import copies
from gradproof.checking.verdicts.comparison import Comparison
from gradproof.checking.verdicts.sources import itself

Failures = Iterator[Reading]
JudgeAt = Callable[[Tensors, list[int]], dict[int, Reading]]
"""The readings of some gradients at other values, against the same truth."""

REFUSAL = re.compile(r"not (yet |currently )?(implemented|supported)|unsupported|(must|to) be contiguous", re.I)


def is_refusal(error: Exception) -> bool:
    """Whether the layer declined on purpose, with `raise` or `assert`, rather than tripped."""
    if isinstance(error, WrongShape):
        return False
    if isinstance(error, NotImplementedError) or REFUSAL.search(str(error)):
        return True
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


class Baseline:
    """The plain call."""

    def __init__(self, start: Start, judge_at: JudgeAt, not_checked: dict[str, str]) -> None:
        self.start, self.judge_at, self.not_checked = start, judge_at, not_checked
        self.call, self.subject, self.outputs = start.call, start.subject, start.subject.outputs
        self.cotangents, self.gradients = start.claim.cotangents, start.claim.gradients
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

    def same_outputs(self, when: str, outputs: Tensors) -> Failures:
        return self.same(when, "forward", outputs, self.outputs)

    def same_gradients(
        self, when: str, gradients: Tensors, frozen: Collection[int] = (), exact_above: float | None = None
    ) -> Failures:
        got = [self.gradients[k] if k in frozen else g for k, g in enumerate(gradients)]
        return self.same(when, "gradient", got, self.gradients, self.cotangents, exact_above)

    def same(
        self,
        when: str,
        kind: Kind,
        got: Tensors,
        expected: Tensors,
        seeds: Cotangents = (),
        exact_above: float | None = None,
    ) -> Failures:
        """Two results of the layer itself, which may take another path for each.

        With `exact_above` it has no reason to round differently, except in entries smaller than that.
        """
        if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
            yield messages.prefixed(messages.changed_shape(), when)
            return
        allowances = self.subject.allowances if expected is self.gradients and exact_above is None else {}
        apart = [
            k for k, (a, b) in enumerate(zip(got, expected, strict=True)) if not self._is_near(a, b, allowances.get(k))
        ]
        if not apart:
            return
        comparison = Comparison(
            self.subject, itself(self.subject), kind, seeds, [x.clone() for x in got], copies(expected)
        )
        for k in apart:
            if exact_above is not None:
                value = wide(expected[k])
                decision = decide(
                    got[k],
                    [
                        [
                            Estimate(
                                value,
                                value,
                                {"rounding": Term(wide(self._tolerance(expected[k])).clamp(min=exact_above))},
                            )
                        ]
                    ],
                )
                reading = None if decision.agrees else comparison.wording(k).wrong_entries(decision)
            else:
                reading = comparison.judge(k, explains=False)[0]
            if reading and reading.failed:
                yield messages.prefixed(reading, when)

    def _is_near(self, got: Tensor, expected: Tensor, allowance: Tensor | None) -> bool:
        if got is expected or equal(got, expected):
            return True
        if (gap := (got - expected).abs_()).sub(self._tolerance(expected)).max().item() <= 0 or identical(
            got, expected
        ):
            return True
        return allowance is not None and bool((gap <= self._tolerance(expected) + allowance).all())

    def _tolerance(self, expected: Tensor) -> Tensor:
        """Faults of this kind are gross, so a share of the peak of each entry's smallest slice will do."""
        if id(expected) not in self._tolerances:
            precision, size = precision_of(expected.dtype), finite(expected).abs_()
            peaks = (
                [along(each, axis, size) for axis, each in enumerate(over_slices(size, torch.amax))]
                if size.ndim > 1
                else [size]
            )
            share = precision.outright if precision.is_half else math.sqrt(precision.eps)
            self._tolerances[id(expected)] = (
                expected,
                reduce(torch.minimum, peaks).mul_(share).add_(precision.underflow),
            )
        return self._tolerances[id(expected)][1]
