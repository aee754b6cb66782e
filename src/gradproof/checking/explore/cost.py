"""What a draw costs, counted and not timed, so that the same seed gives the same run on any machine."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.sizes import nearest
from gradproof.checking.explore.sources import Outside
from gradproof.checking.explore.trials import Runner
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.against import reference_for
from gradproof.checking.layers.pytorch.operators import OperatorMode
from gradproof.checking.layers.pytorch.state import isolated
from gradproof.errors import UsageError


class Cost(NamedTuple):
    """Of one forward and backward pass."""

    entries: float
    """In the largest tensor, intermediate ones included."""
    operators: float
    """It grows with a size where the layer loops over that."""


LIMIT = Cost(1025**2, 6000)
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
        if isinstance(result, Tensor) and not getattr(func, "is_view", False):
            self.entries = max(self.entries, result.numel())
        return result


def count(runner: Runner, draw: Draw) -> Cost | None:
    """None if the layer refuses the draw."""
    options, counter = runner.options, _Counter()
    with suppress(LayerError, Outside, UsageError), runner.space.call(draw) as call:
        for each in [call] if options.against is None else [call, reference_for(call, options.against)]:
            with isolated(options.seed, each), counter:
                run = each.forward()
                run.backward([torch.ones_like(y) for y in run.outputs])
        return Cost(max(counter.entries, *(x.numel() for x in call.given)), counter.operators)
    return None


class CostModel:
    """Predicts the cost of any sizes from how it grows with each, starting from the `lean` draw."""

    def __init__(self, runner: Runner, lean: Draw) -> None:
        self.maker, self.lean = runner.space.maker, lean
        self.start = (count(runner, lean) if lean.sizes else None) or Cost(max(self.maker.largest(lean), 1), 1)
        # A layer that is dear at its smallest sizes still gets a few doublings.
        self.limit = Cost(*(max(most, 8 * least) for most, least in zip(LIMIT, self.start, strict=True)))
        self.points = {name: [(max(size, 1), self.start)] for name, size in lean.sizes.items()}
        for name, points in self.points.items():
            for gauge in GAUGES:
                size = nearest(self.maker.axes[name], gauge)
                is_due = size >= 2 * points[-1][0] and not runner.is_late and self.share({name: size}) <= 1
                if is_due and (cost := count(runner, lean.with_sizes({name: size}))):
                    points.append((size, cost))

    def share(self, sizes: Mapping[str, int]) -> float:
        """The cost of the lean draw with these sizes, as a share of the limit."""
        costs = [
            self.start[part] * math.prod(self._growth(name, size, part) for name, size in sizes.items())
            for part in range(len(LIMIT))
        ]
        costs[0] = max(costs[0], ARGUMENT_WEIGHT * self.maker.largest(self.lean.with_sizes(sizes)))
        return max(cost / most for cost, most in zip(costs, self.limit, strict=True))

    def _growth(self, name: str, size: int, part: int) -> float:
        points = self.points[name]
        if size <= points[0][0]:
            return 1.0
        if len(points) == 1:
            return size / points[0][0] if part == 0 else 1.0
        spans = list(itertools.pairwise(points))
        (a, low), (b, high) = next((span for span in spans if size <= span[1][0]), spans[-1])
        power = min(max(math.log(high[part] / low[part]) / math.log(b / a), 0), STEEPEST)
        return float(high[part] * (size / b) ** round(power, 3) / self.start[part])
