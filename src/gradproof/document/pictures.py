"""Pictures as data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    def fraction(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        """Two to five round values."""
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if span < 5 * unit * factor)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


@dataclass(frozen=True)
class Panel:
    title: str
    y: Axis
    curves: Sequence[Sequence[Point]]
    """One function: a jump ends a curve."""
    dots: Sequence[Point] = ()
    """Its value at the jumps."""


@dataclass(frozen=True)
class Plot:
    x: Axis
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Heatmap:
    """Errors over their allowance: a cell above 1 is wrong."""

    cells: Sequence[Sequence[float]]
