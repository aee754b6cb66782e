"""Bounds for a layer that is compiled anew for each shape, as a JAX function is."""

import math
from collections import defaultdict

from gradproof.checking.explore.draw import Draw

MOST_SHAPES = 64
"""For each dtype. One costs about as much as five checks at a shape that is compiled already."""
LEFT_OUT = f"each is compiled anew, so after {MOST_SHAPES} the draws keep to those; list the ones that matter in sizes="
EAGER = ("jit", "interleaved_calls")
"""These probes compile each primitive apart, and seldom depend on sizes, so they run on the first draw alone."""


class Shapes:
    def __init__(self, left_out: dict[str, str]) -> None:
        self._left_out = left_out
        self._compiled = defaultdict[tuple[object, ...], list[dict[str, int]]](list)

    def within_bounds(self, draw: Draw) -> Draw:
        """The draw, or once there are too many shapes, the like of it at the nearest sizes that have been compiled."""
        known = self._compiled[draw.batch_axes, *draw.changes]
        if draw.sizes in known:
            return draw
        if not known or sum(map(len, self._compiled.values())) < MOST_SHAPES:
            known.append(dict(draw.sizes))
            return draw
        self._left_out["further shapes"] = LEFT_OUT
        return draw.with_sizes(min(known, key=lambda sizes: _distance(sizes, draw)))


def _distance(sizes: dict[str, int], draw: Draw) -> float:
    return sum(abs(math.log1p(size) - math.log1p(draw.sizes[name])) for name, size in sizes.items())
