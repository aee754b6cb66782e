"""A counterexample that can be checked by hand: off the kinks, at the smallest sizes, and with plain numbers."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from sympy import Expr

from ..algebra.budget import OutOfSteps, Unsupported, budget
from .evaluate import At, Gap, Point, Undefined
from .search import Search

STEPS_PER_STAGE = 15_000
MAX_TRIED_SIZE = 9
DRAWS_FOR_A_KINK = 3
NUDGE = Fraction(1, 10**7)

_COUNTING = [Fraction(n) for n in (1, 2, 3)]
_SIGNED = [Fraction(n) for n in (1, 2, -1, 3, -2, -3, 0)]
_HALVES = [Fraction(n, 2) for n in (1, -1, 3, -3, 5)]
_SMALL = [Fraction(1, 4), Fraction(1, 2), Fraction(3, 4)]
GENERIC = [Fraction(n, 1009) for n in range(-3001, 3002, 7)]
"""So many, and so odd, that a draw from them meets no kink."""


class Failure(NamedTuple):
    point: Point
    at: At
    is_on_kink: bool


class Shrinker:
    def __init__(self, search: Search, point: Point, at: At) -> None:
        self.search, self.best = search, Failure(point, at, True)

    def run(self) -> Failure:
        # One draw at each size comes first: from a long sequence, the thorough way would run out of steps.
        hastily, thoroughly = (partial(self._shrink_sizes, draws) for draws in (1, None))
        for stage in (self._leave_kinks, hastily, thoroughly, self._round_values):
            with suppress(OutOfSteps), budget(STEPS_PER_STAGE):
                stage()
        return self.best

    def _leave_kinks(self) -> None:
        point, at, _ = self.best
        self._take([point], at)
        for other in self._off_kinks(point):
            if not self.best.is_on_kink:
                return
            if (found := self._failure(other)) and not found.is_on_kink:
                self.best = found

    def _off_kinks(self, point: Point) -> Iterator[Point]:
        yield from (self._nudged(point, side) for side in (1, -1))
        positive = [value for value in GENERIC if value > 0]
        for more in (0, 1, 2):
            grown = {size: point.symbols[size] + more for size in self.search.sizes if point.symbols[size] + more <= 3}
            yield from (self.search.drawn(point.symbols | grown, pool) for pool in (GENERIC, positive, GENERIC))

    def _shrink_sizes(self, draws: int | None) -> None:
        def shrunk(size: Expr) -> bool:
            smaller = range(bool(size.is_positive), min(int(self.best.point.symbols[size]), MAX_TRIED_SIZE + 1))
            return any(self._take(islice(self._resized({size: Fraction(n)}), draws)) for n in smaller)

        while any(map(shrunk, sorted(self.search.sizes, key=lambda size: -self.best.point.symbols[size]))):
            pass

    def _resized(self, sizes: dict[Expr, Fraction]) -> Iterator[Point]:
        search, point = self.search, self.best.point
        yield from (search.drawn(point.symbols | sizes, pool) for pool in (_COUNTING, _SIGNED))
        kept = {cell: value for cell, value in point.cells.items() if search.is_real(cell)}
        yield replace(search.drawn(point.symbols | sizes, _COUNTING), cells=kept)
        yield from (search.drawn(point.symbols | sizes, pool) for pool in (_SIGNED, _HALVES + _SIGNED, _SMALL))
        for _ in range(DRAWS_FOR_A_KINK * self.best.is_on_kink):
            yield from (search.drawn(point.symbols | sizes, pool) for pool in (_COUNTING[:2], _SIGNED))

    def _round_values(self) -> None:
        search = self.search
        defaults = {each.symbol: Fraction(each.default.p, each.default.q) for each in search.formula.constants}
        for knob, value in self._knobs().items():
            if value != defaults.get(knob) and (value not in _SIGNED or knob in defaults):
                plainer = [*[defaults.get(knob)] * (knob in defaults), *_SIGNED, *_HALVES, *_SMALL]
                plainer += [round(value, places) for places in range(4)]
                values = plainer[: plainer.index(value)] if value in plainer else plainer
                if self.best.is_on_kink and value not in plainer[:-4] and self._take(self._resized({})):
                    return  # To stay on a kink, several values must move at once.
                self._take(
                    (self._with(knob, v) for v in values if v is not None and search.allowed(knob, v)), self.best.at
                )

    def _knobs(self) -> dict[Any, Fraction]:
        point, at, _ = self.best
        evaluator = self.search.evaluator(point)
        evaluator.gap(Gap(*self.search.claim.written, at))
        constants = {knob: point.symbols[knob] for knob in evaluator.read if not isinstance(knob, tuple)}
        return constants | {
            k: point.cells[k] for k in evaluator.read if isinstance(k, tuple) and self.search.is_real(k)
        }

    def _with(self, knob: Any, value: Fraction) -> Point:
        point = self.best.point
        if isinstance(knob, tuple):
            return replace(point, cells=point.cells | {knob: value})
        return replace(point, symbols=point.symbols | {knob: value}, cells=dict(point.cells))

    def _take(self, points: Iterable[Point], at: At | None = None) -> bool:
        """Move to the first at which the claim fails, but not onto a kink from off them."""
        for point in points:
            if (found := self._failure(point, at)) and found.is_on_kink <= self.best.is_on_kink:
                self.best = found
                return True
        return False

    def _failure(self, point: Point, at: At | None = None) -> Failure | None:
        search, failure = self.search, None
        evaluator = search.evaluator(point)
        with suppress(Undefined, Unsupported):
            if search.has_values(evaluator):
                search.admit(evaluator)
                for place in search.places(evaluator) if at is None else [at]:
                    with suppress(Undefined):
                        if evaluator.gap(Gap(*search.claim.written, place)):
                            failure = Failure(point, place, self._is_on_kink(point, place))
                            if not failure.is_on_kink:
                                break
        return None if failure is None or search.lacks_gradients(point) else failure

    def _is_on_kink(self, point: Point, at: At) -> bool:
        """Some tests are met with equality all around a point, as `i == j` is. Those are no kinks."""

        def touched(point: Point) -> set[object]:
            evaluator = self.search.evaluator(point)
            with suppress(Undefined):
                evaluator.gap(Gap(*self.search.claim.written, at))
            return evaluator.touched

        here = touched(point)
        return bool(here and here - touched(self._nudged(point, 1)))

    def _nudged(self, point: Point, side: int) -> Point:
        moved = {cell: value + side * NUDGE * (n + 1) ** 2 for n, (cell, value) in enumerate(point.cells.items())}
        allowed = {cell: v for cell, v in moved.items() if self.search.is_real(cell) and self.search.allowed(cell, v)}
        return replace(point, cells=point.cells | allowed)
