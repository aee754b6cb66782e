"""What a draw costs, counted and not timed, so that the same seed gives the same run on any machine."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.sizes import nearest
from gradproof.checking.explore.trials import Runner
from gradproof.checking.explore.values import Array
from gradproof.checking.layers.pytorch.tape.operators import OperatorMode, tensors_among

LIMIT = np.array([1025**2, 6000])
"""The most that is spent unasked: a square of scores past a block of 1024, or a short loop of 500 steps."""
ARGUMENT_WEIGHT = 4
"""An entry of an argument costs as much as this many of an intermediate, since the check works on it too."""
GAUGES = (16, 64, 256, 1024)
"""The sizes at which the cost is counted."""
STEEPEST = 4
"""The highest power of a size that the cost is taken to grow with."""


class _Counter(OperatorMode):
    entries = operators = 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operators += 1
        if not getattr(func, "is_view", False):
            self.entries = max([self.entries, *(x.numel() for x in tensors_among(result, args))])
        return result


def count(runner: Runner, draw: Draw) -> Array | None:
    """The entries of the largest tensor in a forward and backward pass, and its operators; None if it is refused."""
    caller, counter = runner.caller, _Counter()
    for look in [caller.layer] if runner.options.against is None else [caller.layer, caller.truth]:
        if (glance := look(draw, counter)) is None or glance.error:
            return None
    return np.array([counter.entries, counter.operators], float)


class CostModel:
    """Predicts the cost of any sizes from how it grows with each, starting from the `smallest` draw."""

    def __init__(self, runner: Runner, smallest: Draw) -> None:
        self.maker, self.smallest = runner.maker, smallest
        counted = count(runner, smallest) if smallest.sizes else None
        self.start = np.array([max(self.maker.largest(smallest), 1), 1.0]) if counted is None else counted
        # A layer that is costly at its smallest sizes still gets a few doublings.
        self.limit = np.maximum(LIMIT, 8 * self.start)
        self.points = {name: [(max(size, 1), self.start)] for name, size in smallest.sizes.items()}
        for name, points in self.points.items():
            for size in (nearest(self.maker.axes[name], gauge) for gauge in GAUGES):
                is_due = size >= 2 * points[-1][0] and not runner.is_late and self.share({name: size}) <= 1
                if is_due and (cost := count(runner, smallest.with_sizes({name: size}))) is not None:
                    points.append((size, cost))

    def share(self, sizes: Mapping[str, int]) -> float:
        """The cost of the smallest draw with these sizes, as a share of the limit."""
        cost = self.start * np.prod([self._growth(name, size) for name, size in sizes.items()], axis=0)
        arguments = ARGUMENT_WEIGHT * self.maker.largest(self.smallest.with_sizes(sizes))
        return float(max(*cost / self.limit, arguments / self.limit[0]))

    def _growth(self, name: str, size: int) -> Array:
        """A power law through the nearest two points. With only one, the entries grow in proportion."""
        points = self.points[name]
        if size <= points[0][0] or len(points) == 1:
            return np.array([max(size / points[0][0], 1), 1])
        spans = list(itertools.pairwise(points))
        (a, low), (b, high) = next((span for span in spans if size <= span[1][0]), spans[-1])
        power = np.clip(np.log(high / low) / np.log(b / a), 0, STEEPEST).round(3)
        return np.asarray(high * (size / b) ** power / self.start)
