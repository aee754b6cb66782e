"""The one comparison of claimed tensors with expected ones.

The allowance starts at a few units of rounding. Only where that is exceeded is more evidence gathered: first how
rounding errors are amplified, then what happens at kinks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gradproof.checking.kinks import Bracket, Neighbourhood, lies_among_neighbours
from gradproof.checking.precision import Precision
from gradproof.checking.tensors import Tensors, dot, finite, peak, typical, wide

# Units of rounding allowed outright. Half-precision kernels round once from float32; wider ones call library
# functions that are each a few units off.
HALF_ULPS, SINGLE_ULPS, DOUBLE_ULPS = 4, 16, 64
NOISE_SIGMAS = 6
NOISE_RUNS = 24
FEW_RUNS, HOPELESS = 4, 100
"""After this many runs, more would not explain an error this many times its allowance."""
MAX_BIAS_LIMIT = 0.5
"""Beyond this the tensor is mostly noise, and has no common factor to speak of."""
# Rounded constants bias a correct kernel by up to this share of its outright allowance.
BIAS_SHARE = 3 / 8
SHARED_ERROR = 1 / 8
"""The share of each entry's allowance that may be systematic, and so does not average out."""
# A sum of n terms gains an error of about sqrt(n) / 4 units, unless it is accumulated in a wider type.
SUM_GROWTH = 0.25


class Oracle(Neighbourhood, Protocol):
    """Says how far the expected tensors could honestly be from what a correct layer gives."""

    def rounding(self) -> Tensors | None:
        """One sample of the change that rounding makes on the smooth parts."""


@dataclass
class Comparison:
    """One claimed tensor beside the expected one, both in float64."""

    claimed: Tensor
    expected: Tensor
    floor: Tensor
    """The allowance before any amplification is known."""
    unit: float
    """The relative error allowed outright."""
    approx: float

    def __post_init__(self) -> None:
        self.allowance, self.error = self.floor, self.claimed - self.expected
        self.unjudged: Tensor | None = None
        """Entries where the expected value is NaN or too large for the layer's dtype."""
        self.bias, self.bias_limit, self.margin = 0.0, math.inf, math.inf
        self.whole = True
        """False if each entry is possible but their combination is not."""
        self.bracket: Bracket | None = None
        """The values seen nearby, if it came to that."""
        self._noise = torch.zeros((), dtype=torch.float64, device=self.floor.device)
        self._runs, self._bias_noise = 0, 0.0
        self._weights = self.floor

    @property
    def agrees(self) -> bool:
        is_biased = abs(self.bias) > self.bias_limit and self.bias_limit < MAX_BIAS_LIMIT
        return self.margin <= 1 and not is_biased and self.whole

    @property
    def is_hopeless(self) -> bool:
        """Whether a better estimate of the noise could not explain the error."""
        if not self.margin < HOPELESS:
            return True
        return self._runs >= 2 * FEW_RUNS and (
            abs(self.bias) > 2 * self.bias_limit or self.margin > math.sqrt(HOPELESS)
        )

    @property
    def resolution(self) -> float:
        """The smallest error, relative to the whole tensor, that would have been seen."""
        best = peak(finite(self.expected) / self.allowance)
        return min(self.bias_limit, 1 / best if best else math.inf)

    def weigh(self) -> None:
        """Test each entry, then the common factor of all, which shows errors far below the noise of one entry."""
        scaled = self.error / self.allowance
        self.margin = peak(scaled)
        signal = (self.expected / self.allowance).nan_to_num_(0.0, 0.0, 0.0)
        if 0 < (strength := dot(signal, signal)) < math.inf:
            self._weights = signal / strength
            self.bias = dot(self._weights, finite(scaled))
            amplified = NOISE_SIGMAS * math.sqrt(self._bias_noise / max(self._runs, 1))
            shared = SHARED_ERROR * signal.abs_().sum().item() / strength
            self.bias_limit = max(BIAS_SHARE * self.unit + self.approx, shared) + max(
                2 / math.sqrt(strength), amplified
            )

    def add_noise(self, deviation: Tensor) -> None:
        deviation = finite(deviation)
        self._runs += 1
        self._noise = torch.hypot(self._noise, deviation)
        self.allowance = self.floor + self._noise * (NOISE_SIGMAS / math.sqrt(self._runs))
        self.weigh()
        self._bias_noise += dot(self._weights, deviation / self.allowance) ** 2

    def allow(self, extra: Tensor) -> None:
        self.allowance = self.allowance + extra
        self.weigh()

    def settle(self, bracket: Bracket) -> None:
        """At entries that jump, count only the distance from the values seen nearby."""
        jumps = bracket.jumps(self.allowance)
        self.bracket = bracket
        self.error = torch.where(jumps, bracket.excess(self.claimed), self.error)
        self.expected = torch.where(jumps, self.claimed - self.error, self.expected).where(
            self.error.isfinite(), self.expected
        )
        # A jump says nothing of a common factor.
        self._weigh_without(jumps)

    def _weigh_without(self, entries: Tensor) -> None:
        expected, self.expected = self.expected, self.expected.masked_fill(entries, 0.0)
        self.bias, self.bias_limit = 0.0, math.inf
        self.weigh()
        self.expected = expected

    def set_aside(self, largest: float) -> None:
        """Leave out the entries whose expected value the layer's dtype cannot hold."""
        if peak(self.expected) < largest:
            return
        beyond = ~(self.expected.abs() < largest)
        same = self.claimed == self.expected
        self.unjudged = beyond & ~same & ~(self.error.abs() <= self.floor).logical_and(self.expected.isfinite())
        self.error = self.error.masked_fill(beyond, 0.0)


def outright(precision: Precision) -> float:
    """The relative error that is allowed without further evidence."""
    return precision.eps * (HALF_ULPS if precision.is_half else SINGLE_ULPS if precision.eps > 1e-10 else DOUBLE_ULPS)


def begin(
    claimed: Tensor, expected: Tensor, precision: Precision, approx: float, largest: int, usual: float = 0.0
) -> Comparison:
    """The comparison at the outright allowance.

    `largest` is the size of the largest tensor of the call, and `usual` a magnitude that this tensor is known to reach.
    """
    limit = torch.finfo(claimed.dtype).max
    claimed, expected, unit = wide(claimed), wide(expected), outright(precision)
    growth = 1.0 if precision.is_half else max(1.0, SUM_GROWTH * math.sqrt(largest / max(expected.numel(), 1)) / 2)
    # The typical size covers tails, where a correct kernel keeps absolute accuracy but not relative.
    size = finite(expected).abs().add_(max(typical(expected), usual))
    underflow = precision.tiny * (unit if precision.tiny > 1e-10 else 1.0)
    floor = size.mul_(unit * growth + approx).add_(underflow)
    comparison = Comparison(claimed, expected, floor, unit, approx)
    comparison.set_aside(limit * (1 - unit))
    comparison.weigh()
    return comparison


def compare(
    claimed: Sequence[Tensor],
    expected: Sequence[Tensor],
    oracle: Oracle,
    precision: Precision,
    approx: float = 0.0,
    largest: int = 1,
    usual: Sequence[float] = (),
) -> list[Comparison]:
    """Compare each claimed tensor with the expected one, gathering only as much evidence as the verdict needs."""

    def start() -> list[Comparison]:
        triples = zip(claimed, expected, usual or [0.0] * len(claimed), strict=True)
        return [begin(a, b, precision, approx, largest, size) for a, b, size in triples]

    comparisons = start()
    if _agree(comparisons) or (precision.measure() and _agree(comparisons := start())):
        return comparisons
    for run in range(NOISE_RUNS):
        if run and run % FEW_RUNS == 0 and all(c.agrees or c.is_hopeless for c in comparisons):
            break
        if (deviations := oracle.rounding()) is None:
            continue
        for comparison, deviation in zip(comparisons, deviations, strict=True):
            if not comparison.agrees:
                comparison.add_noise(deviation)
        if _agree(comparisons):
            return comparisons
    brackets, whole = lies_among_neighbours(
        [comparison.claimed for comparison in comparisons],
        [comparison.expected for comparison in comparisons],
        [comparison.allowance for comparison in comparisons],
        oracle,
    )
    for comparison, bracket in zip(comparisons, brackets, strict=True):
        if not comparison.agrees:
            comparison.settle(bracket)
            comparison.whole = whole or not comparison.agrees
    return comparisons


def _agree(comparisons: Sequence[Comparison]) -> bool:
    return all(comparison.agrees for comparison in comparisons)
