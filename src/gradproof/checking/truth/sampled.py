"""A layer and a reference that each draw their own noise: only their means can be compared.

If the two have one distribution, the differences of paired draws are symmetric about zero. Then the sum of the
differences exceeds t times the root of the sum of their squares with probability at most 2 exp(-t^2 / 2), however
few the draws and whatever the distribution.
"""

import math

import torch
from torch import Tensor

from gradproof.checking.numerics.decide import Estimate, Term
from gradproof.checking.numerics.tensors import Tensors, dot, identical, wide


class Means:
    """Running sums for one tensor, by entry and along a few directions."""

    def __init__(self, like: Tensor, pilot: int) -> None:
        """The first `pilot` draws choose the directions."""
        self.ours, self.theirs, self._squares, self._sizes = (wide(like).new_zeros(like.shape) for _ in range(4))
        self.count, self._pilot = 0, pilot
        self.varies = False
        self._directions: Tensors = []
        self._pooled: list[list[float]] = []
        self._first: tuple[Tensor, Tensor] | None = None

    def add(self, ours: Tensor, theirs: Tensor) -> None:
        ours, theirs = wide(ours), wide(theirs)
        self._first = self._first or (ours.clone(), theirs.clone())
        self.varies = self.varies or not identical(theirs, self._first[1]) or not identical(ours, self._first[0])
        difference = ours - theirs
        self.ours += ours
        self.theirs += theirs
        self._sizes += theirs.abs()
        self._squares.addcmul_(difference, difference)
        if self._directions:
            self._pooled.append([dot(direction, difference) for direction in self._directions])
        self.count += 1
        if self.count == self._pilot:
            self._directions = [self.theirs.clone(), self.ours - self.theirs, torch.ones_like(ours)]

    def by_entry(self, rate: float, slack: float) -> tuple[Tensor, Estimate]:
        """The layer's mean and the estimate of it. `slack` is the relative error of a single draw."""
        mean, rounding = self.theirs / self.count, self._rounding(slack)
        chance = self._squares.sqrt() * (_threshold(rate / 2 / max(mean.numel(), 1)) / self.count)
        return self.ours / self.count, Estimate(mean, mean, {"sampling": Term(chance + rounding)})

    def pooled(self, rate: float, slack: float) -> tuple[Tensor, Estimate]:
        """The same along the directions, of which the first is the mean itself."""
        differences, rounding = self.ours.new_tensor(self._pooled), self._rounding(slack)
        mean = self.ours.new_tensor([dot(direction, self.theirs) / self.count for direction in self._directions])
        chance = differences.norm(dim=0) * (_threshold(rate / 2 / len(mean)) / len(differences))
        chance += self.ours.new_tensor([dot(direction.abs(), rounding) for direction in self._directions])
        return mean + differences.mean(0), Estimate(mean, mean, {"sampling": Term(chance)})

    def _rounding(self, slack: float) -> Tensor:
        return self._sizes * (slack / self.count)


def _threshold(rate: float) -> float:
    return math.sqrt(2 * math.log(2 / rate))
