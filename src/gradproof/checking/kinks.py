"""At a kink, any convex combination of the neighbouring gradients is right.

Two necessary conditions are tested. Each entry lies within the range that it has nearby. And along a direction that
keeps ties tied, where all neighbours agree, so does the claim: the shares of tied maxima sum to one.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from gradproof.checking.tensors import Draws, Tensors, dot, finite, norm, wide

RANDOM_NEIGHBOURS, FEW_NEIGHBOURS = 48, 8
WHOLE_SIGMAS = 6
MANY_ENTRIES = 2**14
# Entries still outside their range are pushed on, one at a time. One that stays outside is a witness; if this many
# in a row come inside, the rest are taken to be of the same kind, as in a tie among thousands.
PUSHES = 6
PUSH = 3.0
"""How much further a pushed entry moves than the others."""


class Neighbourhood(Protocol):
    draws: Draws
    point: Tensors
    per_variable: bool
    """Whether the compared tensors are gradients, one for each tensor of `point`."""

    @property
    def is_exact(self) -> bool:
        """Whether every neighbour is off the kinks at the point, and no other kink is within rounding of it."""

    def nearby(self, moves: Tensors, rounded: bool) -> Tensors | None:
        """The expected tensors a few small steps from the point; None where they cannot be computed.

        With `rounded`, intermediate values may also fall on either side of a kink that is within their rounding.
        """


class Bracket:
    """The range of values that each entry takes nearby."""

    def __init__(self, like: Tensor) -> None:
        self.low = self.high = torch.full_like(like, torch.nan)
        self.inner = torch.zeros_like(like)
        """How deep inside the range a value was seen. It is zero at a single kink, which has just two sides."""

    def add(self, sample: Tensor) -> None:
        sample = sample.where(sample.isfinite(), self.low)
        middle = sample.clamp(self.low, self.high)
        self.include(sample)
        self.inner = torch.fmax(self.inner, torch.minimum(middle - self.low, self.high - middle))

    def include(self, values: Tensor) -> None:
        self.low, self.high = torch.fmin(self.low, values), torch.fmax(self.high, values)

    def jumps(self, allowance: Tensor) -> Tensor:
        return self.high - self.low > allowance / 2

    def excess(self, claimed: Tensor) -> Tensor:
        """The signed distance from the range. A sum over many kinks is never seen at its extremes, so it is widened."""
        return claimed - claimed.clamp(self.low - self.inner, self.high + self.inner)

    def ratio(self, claimed: Tensor, allowance: Tensor) -> Tensor:
        return finite(self.excess(claimed).abs() / allowance)


def lies_among_neighbours(
    claimed: Tensors, expected: Tensors, allowances: Tensors, around: Neighbourhood
) -> tuple[list[Bracket], bool]:
    """The range of each entry nearby, and whether the claim is possible as a whole."""
    search = _Search(claimed, expected, allowances, around)
    outside = sum(tensor.numel() for tensor in claimed)
    for _ in range(0, RANDOM_NEIGHBOURS, FEW_NEIGHBOURS):
        for _ in range(FEW_NEIGHBOURS):
            search.visit(search.random_moves(), at_random=True)
        before, outside = outside, search.count_outside()
        # Kinks that more neighbours would show do not leave this many entries outside, round after round.
        if not outside or outside > max(MANY_ENTRIES, 0.8 * before) or (around.is_exact and not search.jumps()):
            break
    for bracket, start in zip(search.brackets, expected, strict=True):
        bracket.include(start)
    if not around.per_variable:
        return search.brackets, True
    return search.brackets, not search.push_outliers() or search.is_possible_whole()


class _Search:
    def __init__(self, claimed: Tensors, expected: Tensors, allowances: Tensors, around: Neighbourhood) -> None:
        self.claimed, self.allowances, self.around = claimed, allowances, around
        self.brackets = [Bracket(start) for start in expected]
        self.directions = _tie_keeping_directions(around) if around.per_variable else []
        self.slopes: list[list[float]] = [[] for _ in self.directions]

    def random_moves(self) -> Tensors:
        return [self.around.draws.signed(x) * self.around.draws.signed(x).abs() for x in self.around.point]

    def visit(self, moves: Tensors, at_random: bool = False) -> Tensors | None:
        if (found := self.around.nearby(moves, rounded=at_random)) is None:
            return None
        found = [wide(sample) for sample in found]
        for bracket, sample in zip(self.brackets, found, strict=True):
            bracket.add(sample)
        if at_random:
            for direction, slopes in zip(self.directions, self.slopes, strict=True):
                slopes.append(_along(found, direction))
        return found

    def worst(self) -> tuple[int, int] | None:
        """The tensor and position of the entry furthest outside its range."""
        found, furthest = None, 1.0
        for k, bracket in enumerate(self.brackets):
            if self.claimed[k].numel():
                ratio, position = bracket.ratio(self.claimed[k], self.allowances[k]).reshape(-1).max(0)
                if ratio.item() > furthest:
                    found, furthest = (k, int(position)), ratio.item()
        return found

    def count_outside(self) -> int:
        triples = zip(self.brackets, self.claimed, self.allowances, strict=True)
        return sum(int((bracket.ratio(claimed, allowance) > 1).sum()) for bracket, claimed, allowance in triples)

    def push_outliers(self) -> bool:
        """True if every entry is inside its range, or is taken to be."""
        for _ in range(PUSHES):
            if (entry := self.worst()) is None:
                return True
            k, position = entry
            if not self._comes_inside(k, position):
                return False
        for bracket, claimed in zip(self.brackets, self.claimed, strict=True):
            bracket.include(claimed)
        return True

    def _comes_inside(self, k: int, position: int) -> bool:
        """Push one entry hard both ways. If it jumps at all, also push it gently, to mix the kinks that it is on."""
        bracket, claimed = self.brackets[k], self.claimed[k]
        is_one_of_many = self.count_outside() > MANY_ENTRIES
        for count, push in enumerate([PUSH, PUSH, *[0.9, 0.6] * (RANDOM_NEIGHBOURS // 3)]):
            for sign in (1, -1):
                moves = [move.contiguous() for move in self.random_moves()]
                moves[k].view(-1)[position] = sign * push
                self.visit(moves)
            if bracket.ratio(claimed, self.allowances[k]).reshape(-1)[position] <= 1:
                return True
            # Among many entries that are outside, a range far narrower than the gap to the claim is mere rounding.
            least = self.allowances[k] + (2 * bracket.excess(claimed).abs() if is_one_of_many else 0)
            if count and not bracket.jumps(least).reshape(-1)[position]:
                break
        return False

    def jumps(self) -> int:
        return sum(int(bracket.jumps(a).sum()) for bracket, a in zip(self.brackets, self.allowances, strict=True))

    def is_possible_whole(self) -> bool:
        return all(map(self._is_possible_along, self.directions, self.slopes))

    def _is_possible_along(self, direction: Tensors, slopes: list[float]) -> bool:
        claim = _along(self.claimed, direction)
        slack = math.hypot(*(norm(finite(a * d)) for a, d in zip(self.allowances, direction, strict=True)))
        if len(slopes) < FEW_NEIGHBOURS // 2 or abs(claim - statistics.median(slopes)) <= slack + _spread(slopes) / 2:
            return True
        for _ in range(RANDOM_NEIGHBOURS - len(slopes)):
            self.visit(self.random_moves(), at_random=True)
        middle = statistics.median(slopes)
        # In half precision a few neighbours are still tied, and so repeat the claim.
        nearest = sorted(slopes, key=lambda slope: abs(slope - middle))[: len(slopes) * 5 // 6]
        spread = _spread(slopes) if self.around.is_exact else min(_spread(slopes), 1.5 * _spread(nearest))
        # Of n kinks that this direction does cross, all may be taken to one side: that is sqrt(n) deviations.
        if abs(claim - middle) <= slack + spread * max(WHOLE_SIGMAS, 2 * math.sqrt(self.jumps())):
            return True
        # A gap that grows with the distance is no jump: the gradient of x|x| is least at 0.
        further = [self.around.nearby([4 * move for move in self.random_moves()], rounded=False) for _ in range(5)]
        gaps = [abs(claim - _along([wide(g) for g in found], direction)) for found in further if found]
        return bool(gaps) and statistics.median(gaps) > 1.5 * abs(claim - middle)


def _spread(slopes: list[float]) -> float:
    middle = statistics.fmean(slopes)
    return math.hypot(*(slope - middle for slope in slopes)) / math.sqrt(len(slopes))


def _tie_keeping_directions(around: Neighbourhood) -> list[Tensors]:
    """Equal entries move equally in the first; in the second so do equal magnitudes, and zeros stay."""
    point = [finite(wide(x)) for x in around.point]
    by_size = around.draws.by_value([x.abs() for x in point])
    return [
        [draw.abs() for draw in around.draws.by_value(point)],
        [x.sign() * draw for x, draw in zip(point, by_size, strict=True)],
    ]


def _along(gradients: Sequence[Tensor], direction: Tensors) -> float:
    return sum(dot(finite(gradient), d) for gradient, d in zip(gradients, direction, strict=True))
