"""The kinds of floating value that wake gradient bugs. To add one, add a row to `KINDS`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bounds = tuple[float, float]

ANYWHERE: Bounds = (-math.inf, math.inf)
REGIONS: dict[str, Bounds] = {
    "positive": (0.0, math.inf),
    "negative": (-math.inf, 0.0),
    "above 1": (1.0, math.inf),
    "within 1": (-1.0, 1.0),
    "from 0 to 1": (0.0, 1.0),
}
"""The usual domains of a layer, widest first."""
USUAL_KINKS = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 6.0, 20.0)
"""Where clamps, windows and switches to an asymptote mostly are."""
MAX_OFFSET = 1000
SPECIAL_SHARE = 0.3
"""The share of entries that get a special value. The rest keep the gradient well conditioned."""


@dataclass(frozen=True)
class Canvas:
    """What a kind draws with."""

    rng: np.random.Generator
    common: np.random.Generator
    """In the same state for every tensor of the call."""
    shape: tuple[int, ...]
    eps: float
    """Of the dtype that the values are rounded to."""
    kinks: Sequence[float]
    lengths: Sequence[int]
    """Of the axes that the values may be positions on."""

    def normal(self) -> Array:
        return np.asarray(self.rng.standard_normal(self.shape))

    def sprinkle(self, special: Array | float, share: float = SPECIAL_SHARE) -> Array:
        """Ordinary values, with at least one special."""
        chosen = np.asarray(self.rng.random(self.shape))
        return np.where(chosen <= max(share, chosen.min()), special, self.normal())

    def among(self, values: Sequence[float] | Array) -> Array:
        """Each of the values about equally often."""
        count = math.prod(self.shape)
        return self.rng.permutation(np.resize(self.rng.permutation(values), count)).reshape(self.shape)

    def in_one_slice(self, axis: int, special: Array | float) -> Array:
        """Ordinary values, but special at one position of an axis."""
        values = self.normal()
        if values.ndim < 2:
            return np.broadcast_to(special, self.shape)
        place = self.rng.integers(self.shape[axis])
        np.moveaxis(values, axis, 0)[place] = np.moveaxis(np.broadcast_to(special, self.shape), axis, 0)[place]
        return values

    def constant_along(self, axis: int) -> Array:
        values = self.normal()
        return np.broadcast_to(values.take([0], axis), self.shape) if values.ndim else values

    @property
    def offset(self) -> float:
        """Its square swamps a unit variance, yet it leaves the values over half of their digits."""
        return min(float(self.eps**-0.4), MAX_OFFSET)


def _beside_kinks(c: Canvas) -> Array:
    kinks = c.among(c.kinks)
    return c.sprinkle(kinks + np.maximum(abs(kinks), 1) * max(2.0**-8, 2 * c.eps) * np.sign(c.normal()), 0.75)


def _borders(c: Canvas) -> Array:
    return c.sprinkle(c.among([0, *(length - step for length in c.lengths for step in (1, 0))]), 0.9)


def _masked(c: Canvas, hidden: Array) -> Array:
    """Ordinary values, but -inf where `hidden`. Each line along each axis keeps a finite entry."""
    hidden = np.array(np.broadcast_to(hidden, c.shape))
    for axis in (axis for axis, length in enumerate(c.shape) if length > 1):
        np.moveaxis(hidden, axis, -1)[..., -1] &= ~hidden.all(axis)
    return np.where(hidden, -np.inf, c.normal())


def _masked_start(c: Canvas) -> Array:
    """As left padding gives, and an online softmax meets as a first block with no finite entry."""
    length = c.shape[-1] if c.shape else 1
    return _masked(c, np.arange(length) < length * 2 // 3)


class Kind(NamedTuple):
    phrase: str
    """Completes "when x ..."."""
    make: Callable[[Canvas], Array]


KINDS = {
    # In the order in which they are tried.
    "ordinary": Kind("is standard normal", Canvas.normal),
    "zeros": Kind("has exact zeros", lambda c: c.sprinkle(0.0)),
    "ties": Kind("has ties", lambda c: c.among(c.common.standard_normal(3))),
    "large": Kind("is large (about 50)", lambda c: 50 * c.normal()),
    "kinks": Kind("has values on kinks or round numbers", lambda c: c.sprinkle(c.among(c.kinks), 0.75)),
    "wide": Kind("is of size 4 or so", lambda c: 4 * c.normal()),
    "small": Kind("is small (about 1e-3)", lambda c: 1e-3 * c.normal()),
    "huge": Kind("is huge (about 1000)", lambda c: 1000 * c.normal()),
    "zero row": Kind("has a row of zeros", lambda c: c.in_one_slice(0, 0.0)),
    "negative": Kind("is negative throughout", lambda c: -abs(c.normal())),
    "offset": Kind("has a large mean", lambda c: c.normal() + c.offset),
    "equal": Kind("shares its values with another argument", lambda c: np.asarray(c.common.standard_normal(c.shape))),
    "spread": Kind("spans 1e-3 to 100", lambda c: np.copysign(10 ** c.rng.uniform(-3, 2, c.shape), c.normal())),
    "halves": Kind("holds multiples of 1/2", lambda c: np.round(3 * c.normal()) / 2 + 0.0),
    "flat rows": Kind("is constant along its last axis", lambda c: c.constant_along(-1)),
    "flat columns": Kind("is nearly constant along its first axis", lambda c: c.constant_along(0) + c.normal() / 256),
    "far below": Kind("is far below zero (about -800)", lambda c: 4 * c.normal() - 800),
    "zero column": Kind("has a column of zeros", lambda c: c.in_one_slice(-1, 0.0)),
    "tiny": Kind("is tiny (about 1e-6)", lambda c: 1e-6 * c.normal()),
    "beside kinks": Kind("has values just beside kinks or round numbers", _beside_kinks),
    "positive": Kind("is positive throughout", lambda c: abs(c.normal())),
    "borders": Kind("has whole numbers at the ends of an axis", _borders),
}
LEAK = 2.0**-8
"""What an open gate lets go at each step, so that a scan remembers for some hundreds of them."""
GATES = {
    "just below 1": Kind("is just below 1", lambda c: 1 - LEAK * abs(c.normal())),
    "just below 0": Kind("is just below 0", lambda c: -LEAK * abs(c.normal())),
    "just above 0": Kind("is just above 0", lambda c: LEAK * abs(c.normal())),
    "saturated": Kind("is about 6", lambda c: c.normal() / 2 - math.log(LEAK)),
    "saturated below": Kind("is about -6", lambda c: c.normal() / 2 + math.log(LEAK)),
}
"""An open gate as a factor, its logarithm, its complement or a step size, and as logits. For long axes."""
GATES_BY_REGION = {
    "from 0 to 1": ("just below 1", "just above 0"),
    "negative": ("just below 0", "saturated below"),
    "positive": ("just above 0", "saturated"),
    "": ("saturated", "saturated below"),
}
MASKS = {
    "masked": Kind("has entries of -inf", lambda c: _masked(c, c.common.random(c.shape) < SPECIAL_SHARE)),
    "masked once": Kind("has an entry of -inf", lambda c: _masked(c, (at := c.common.random(c.shape)) == at.min())),
    "masked start": Kind("starts its rows with -inf", _masked_start),
}
"""For logits."""
CONSTANT = "constant"
"""On more entries than float16 can count."""
SHIFTED = "shifted"
"""Ordinary values plus a constant, by which logits are known."""
EVERY_KIND = KINDS | GATES | MASKS | {SHIFTED: Kind("is about -3", lambda c: c.normal() - 3)}
EVERY_KIND[CONSTANT] = Kind("is constant", lambda c: np.full(c.shape, c.rng.uniform(0.5, 1)))
EXTREME = ("huge", "offset", "far below")
"""One tensor at a time gets these. Two multiply to values at which sound algorithms have no digits left."""


def tempered(kinds: Mapping[str, str]) -> dict[str, str]:
    """The kinds, without the extreme ones after the first."""
    extreme = [name for name, kind in kinds.items() if kind in EXTREME]
    return {name: kind for name, kind in kinds.items() if name not in extreme[1:]}


def fold(values: Array, bounds: Bounds) -> Array:
    """The values, with those outside the bounds brought inside."""
    low, high = bounds
    if bounds == ANYWHERE:
        return values
    if math.isinf(high) or math.isinf(low):
        inside = low + abs(values) if math.isinf(high) else high - abs(values)
    else:
        inside = low + (high - low) * (values / (high - low or 1) % 1)
    return np.where((low <= values) & (values <= high), values, inside)
