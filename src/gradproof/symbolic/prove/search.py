"""Looking for a point at which a claim fails: small sizes and plain numbers first, then kinks and odd corners."""

import random
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import count, pairwise
from typing import Any, TypeVar

import sympy
from sympy import Expr

from ..algebra.budget import OutOfSteps, Unsupported, budget, spend, steps_left
from ..algebra.conditions import Conditions
from ..algebra.derivatives import Derivatives
from ..algebra.linear import ANY, NULL, Signs
from ..formula import Claim
from ..nodes import Element, Index
from .evaluate import At, Evaluator, Gap, OffAxis, Point, Undefined
from .numbers import Cell, Real, arithmetic
from .proof import Counterexample

SEARCH_DIGITS = 40
CONFIRMING_DIGITS = 400
"""Both are in addition to twice the digits of the longest number in the claim or formula."""
STEPS_PER_TRIAL = 60_000
MAX_PLACES = 12
"""Values of the free indices that one point is tried at."""
MAX_REPAIRS = 24
MAX_MOVES = 4
MAX_ROOTS = 12
MAX_SIZE = 5000
LARGE_SIZES = (4, 5, 6, 7, 9, 12, 17, 33, 65)

_PLAIN = [Fraction(n) for n in (1, 2, -1, 3, -2, 0)]
_FINE = [Fraction(n, 4) for n in range(-11, 12) if n]
_TIES = [Fraction(n) for n in (-1, 0, 1)]
_UNIT = [Fraction(n, 8) for n in range(1, 8)]
_WIDE = [sign * Fraction(10) ** n for n in (-6, -3, -1, 0, 1, 2) for sign in (1, -1)] + [Fraction(30), Fraction(-30)]

T = TypeVar("T")


def _plain_between(low: Fraction, high: Fraction) -> Fraction:
    """A short decimal near the middle."""
    middle = (low + high) / 2
    return next(each for places in count() if abs((each := round(middle, places)) - middle) < (high - low) / 8)


class Search:
    def __init__(self, derivatives: Derivatives, claim: Claim) -> None:
        self.derivatives, self.claim, self.formula = derivatives, claim, derivatives.theory.formula
        self.trials = 0
        self.defined = False
        """Whether the claim was seen to be defined, at a point that the assumptions allow."""
        self.admitted = False
        """Whether the assumptions held at a point where the claim was beyond the evaluator."""
        self.obstacle: str | None = None
        """Why it was not, at some point."""
        self.unreal: Counterexample | None = None
        """A point at which a root or logarithm in the claim leaves the reals, and the principal values differ."""
        self.found: tuple[Point, At] | None = None
        """Where the last counterexample lies."""
        self._random = random.Random(0)
        conditions = Conditions(derivatives, (), derivatives.theory.forward.size_tests, exact=True)
        self._conditions = [each for each in conditions.of_outputs() if each.signs != ANY]
        theory, forward = derivatives.theory, derivatives.theory.forward
        has_gradients = not theory.sources(sympy.Tuple(*claim.written)) <= forward.arrays.keys()
        outputs = (forward.defined[name] for name in forward.outputs if has_gradients)
        self._straying = [output for output in outputs if theory.may_stray(output.head)]
        bodies = [each.body for each in forward.definitions]
        self._text = sympy.Tuple(claim.left, claim.right, *bodies, *self.formula.assumptions)
        numbers = self._text.atoms(sympy.Rational) | {constant.default for constant in self.formula.constants}
        self._numbers = sorted(Fraction(number.p, number.q) for number in numbers)
        self._extra = 2 * max((len(str(max(abs(n.numerator), n.denominator))) for n in self._numbers), default=0)
        sizes = [size for array in self.formula.arrays.values() for size in array.sizes]
        sizes += [each.choices.size for each in self.formula.arguments if each.choices]
        sizes += [constant.symbol for constant in self.formula.constants if constant.symbol.is_integer]
        self._constants = [each.symbol for each in self.formula.constants if not each.symbol.is_integer]
        self.sizes = sorted(sympy.Tuple(*sizes).free_symbols, key=str)

    @property
    def nowhere_defined(self) -> bool:
        return self.obstacle is not None and not (self.defined or self.admitted)

    def run(self, trials: int, steps: int) -> Counterexample | None:
        """Try further points, until there have been `trials` of them or the steps are spent."""
        with budget(steps):
            while self.trials < trials and steps_left() > 0:
                self.trials += 1
                try:
                    with budget(STEPS_PER_TRIAL):
                        spend(20)
                        if found := self._trial():
                            return found
                except (OutOfSteps, Unsupported, Undefined):  # A size may divide by a constant that is zero.
                    continue
        return None

    def pick(self, options: Sequence[T]) -> T:
        return options[int(self._random.random() * len(options))]  # `choice` may change between Python versions

    def _point(self) -> Point:
        n = self.trials
        symbols = {size: Fraction(1 if n == 1 else 2 if n <= 3 else self.pick((1, 2, 2, 3))) for size in self.sizes}
        if n > 8 and n % 3 == 0 and self.sizes:
            named = [int(abs(number)) + step for number in self._numbers for step in (0, 1, 2) if abs(number) > 2]
            large = self.pick([size for size in self.pick([LARGE_SIZES, named]) if size <= MAX_SIZE] or LARGE_SIZES)
            symbols = {size: Fraction(self.pick((1, 1, 2, large if large < 6 else 1))) for size in self.sizes}
            symbols[self.pick(self.sizes)] = Fraction(large)
        symbols |= {
            size: Fraction(0) for size in self.sizes if not size.is_positive and (n == 1 or self.pick((0, 0, 1)))
        }
        near = [sign * number + step for number in self._numbers for sign in (1, -1) for step in (0, 0, 1, -1)]
        pools = [_FINE, _PLAIN, _PLAIN, _TIES, _FINE, _UNIT, near or _PLAIN, _WIDE, _PLAIN + _FINE + near]
        pool = pools[1 if n == 1 else n % len(pools)]
        for constant in self.formula.constants:
            if not constant.symbol.is_integer:
                others = [value for value in (*pool, *_PLAIN) if value > 0 or constant.default <= 0]
                default = Fraction(constant.default.p, constant.default.q)
                symbols[constant.symbol] = default if n <= 3 or self.pick((0, 0, 1)) else self.pick(others)
        return self.drawn(symbols, pool)

    def drawn(self, symbols: dict[Expr, Fraction], pool: Sequence[Fraction]) -> Point:
        """A point whose real entries come from the pool."""

        def draw(entry: Element, evaluator: Evaluator) -> Fraction:
            if (choices := entry.choices) is not None:
                if choices.sentinel is not None and self.pick((0, 0, 1)):
                    return Fraction(choices.sentinel)
                return Fraction(self.pick(range(evaluator.size(choices.size)) or [choices.sentinel or 0]))
            return self.pick([Fraction(0), *_UNIT] if entry.name in self.derivatives.theory.noise else pool)

        return Point(symbols, draw)

    def is_real(self, cell: Cell) -> bool:
        return getattr(self.formula.arrays[cell[0]], "choices", None) is None

    def has_values(self, evaluator: Evaluator) -> bool:
        """Whether every index of the claim has, and every `index` argument."""
        sizes = [index.size for index in self.claim.indices]
        sizes += [
            each.choices.size for each in self.formula.arguments if each.choices and each.choices.sentinel is None
        ]
        return all(evaluator.size(size) >= 1 for size in dict.fromkeys(sizes))

    def evaluator(self, point: Point, digits: int = SEARCH_DIGITS) -> Evaluator:
        spend(6)
        return Evaluator(self.derivatives, point, arithmetic(digits + self._extra, digits == CONFIRMING_DIGITS))

    def _trial(self) -> Counterexample | None:
        point = self._point()
        evaluator = self.evaluator(point)
        if not self.has_values(evaluator):
            self.obstacle = self.obstacle or "an index has no values"
            return None
        places = self.places(evaluator)
        largest = max((point.symbols[size] for size in self.sizes), default=1)
        moves = 0 if self.trials <= 3 or largest > 5 else MAX_MOVES
        for _ in range(MAX_REPAIRS):
            evaluator = self.evaluator(point)
            try:
                self.admit(evaluator)
                evaluator.kinks.clear()
                if found := self._compare(evaluator, places):
                    return found
            except Undefined as undefined:
                self.obstacle = str(undefined)
                if undefined.gap is None or not self._steer(point, undefined.gap):
                    return None
                continue
            kinks: dict[tuple[Expr, Expr], list[Gap]] = {}
            for kink in evaluator.kinks if moves else ():
                kinks.setdefault((kink.left, kink.right), []).append(kink)
            movable = [gaps for sides, gaps in kinks.items() if sympy.Tuple(*sides).has(Element, *self._constants)]
            if not movable:
                break
            if moves == MAX_MOVES and self.trials % 2 and (found := self._between_kinks(point, movable, places)):
                return found
            moves -= 1
            wanted = self.pick([NULL, NULL, Signs([1]), Signs([-1])])
            self._steer(point, self.pick(self.pick(movable))._replace(wanted=wanted))
        return None

    def _between_kinks(self, point: Point, kinks: list[list[Gap]], places: list[At]) -> Counterexample | None:
        """Move one entry into each stretch between the roots of the tests that read it, however narrow."""
        if not (cells := self._cells_in(point, self.pick(self.pick(kinks)))):
            return None
        cell = self.pick(cells)
        before, roots, solved, tried = point.cells[cell], set[Fraction](), set[object](), set[Fraction]()
        starts = [before]
        while starts and len(roots) < MAX_ROOTS:
            point.cells[cell] = starts.pop()
            evaluator = self.evaluator(point)
            with suppress(Undefined):
                self.admit(evaluator)
                if found := self._compare(evaluator, places):
                    return found
            start = point.cells[cell]
            for gap in evaluator.kinks:
                point.cells[cell] = start
                key = gap.left, gap.right, *gap.at.values(), bisect(sorted(roots), start)
                if key not in solved and cell in self._cells_in(point, gap) and (value := self._gap(point, gap)):
                    roots.add(self._root(point, gap, point.cells, cell, value).limit_denominator(10**9))
                solved.add(key)
            ends = sorted(roots)
            middles = [_plain_between(a, b) for a, b in pairwise([ends[0] - 2, *ends, ends[-1] + 2])] if ends else []
            starts = [each for each in middles if each not in tried and self.allowed(cell, each)][-1:]
            tried.update(starts)
        point.cells[cell] = before
        return None

    def _cells_in(self, point: Point, gap: Gap) -> list[Cell]:
        """The real entries that it reads."""
        evaluator = self.evaluator(point)
        with suppress(Undefined):
            evaluator.gap(gap)
        return [each for each in evaluator.read if isinstance(each, tuple) and self.is_real(each)]

    def places(self, evaluator: Evaluator) -> list[At]:
        indices = self.claim.indices
        sizes = [evaluator.size(index.size) for index in indices]
        if sympy.prod(sizes) <= MAX_PLACES:
            return list(evaluator.all_values(indices, {}))
        return [
            {i: self.pick((0, size - 1, *[self.pick(range(size))] * 2)) for i, size in zip(indices, sizes, strict=True)}
            for _ in range(MAX_PLACES // 2)
        ]

    def admit(self, evaluator: Evaluator) -> None:
        """Raise `Undefined` unless the assumptions hold and the outputs are defined."""
        for condition in self._conditions:
            for at in evaluator.all_values(tuple(sorted(condition.indices, key=Index.sort_key)), {}):
                if all(evaluator.holds(guard, at) for guard in condition.guards):
                    gap = Gap(condition.expr, sympy.S.Zero, at, condition.signs)
                    if evaluator.sign(evaluator.gap(gap)) not in condition.signs:
                        raise Undefined(f"{condition.text(self.formula.arrays)} does not hold", gap)

    def lacks_gradients(self, point: Point) -> bool:
        """Whether the claim names gradients, and the loss has none since an output reads off an axis."""
        for output in self._straying:
            evaluator = self.evaluator(point)
            for at in evaluator.all_values(output.indices, {}):
                try:
                    evaluator.value(output.head, at)
                except OffAxis:
                    return True
                except (Undefined, Unsupported):
                    continue
        return False

    def _compare(self, evaluator: Evaluator, places: list[At]) -> Counterexample | None:
        failure, defined = None, False
        for at in places:
            try:
                differs = evaluator.gap(Gap(*self.claim.written, at))
            except Undefined as undefined:
                failure = undefined if failure is None or undefined.gap else failure
                if undefined.gap and not self.unreal:
                    self.unreal = self._continued(evaluator, at)
                continue
            except Unsupported:
                self.admitted = True
                raise
            self.defined = defined = True
            if differs and (found := self.confirmed(evaluator.point, at, continued=False)):
                return found
        if failure is not None and not defined:
            raise failure
        return None

    def _continued(self, evaluator: Evaluator, at: At) -> Counterexample | None:
        evaluator = self.evaluator(evaluator.point)
        evaluator.continued = True
        try:
            differs = evaluator.gap(Gap(*self.claim.written, at))
        except Undefined:
            return None
        return self.confirmed(evaluator.point, at, continued=True) if differs else None

    def confirmed(self, point: Point, at: At, continued: bool) -> Counterexample | None:
        """The counterexample, if two higher precisions agree on it: rounding error would shrink between them."""
        if self.lacks_gradients(point):
            return None
        gaps = []
        for digits in (CONFIRMING_DIGITS // 2, CONFIRMING_DIGITS):
            evaluator = self.evaluator(point, digits)
            evaluator.continued = continued
            try:
                left, right = (evaluator.value(side, at) for side in self.claim.written)
                self.admit(self.evaluator(point, digits))
            except Undefined:
                return None
            gaps.append(evaluator.arithmetic.minus(left, right))
        if not gaps[1] or abs(gaps[1] - gaps[0]) > abs(gaps[1]) / 10**20:
            return None
        self.found = self.found if continued else (point, at)
        mp = evaluator.mp
        if continued and all(mp.im(side) for side in (left, right)):
            return None
        # Enough digits to show where the two sides part.
        shown = min(6 + max(0, int(mp.log10(max(abs(left), abs(right)) / abs(gaps[1])))), CONFIRMING_DIGITS)
        cells = sorted(cell for cell in evaluator.read if isinstance(cell, tuple))
        return Counterexample(
            sizes={str(size): int(point.symbols[size]) for size in self.sizes},
            indices={index.name: value for index, value in at.items()},
            constants={str(s): value for s, value in point.symbols.items() if s in evaluator.read},
            values={cell: point.cells[cell] for cell in cells},
            left=mp.nstr(left, shown).removesuffix(".0"),
            right=mp.nstr(right, shown).removesuffix(".0"),
        )

    def _steer(self, point: Point, gap: Gap) -> bool:
        """Change one value so that the gap has a wanted sign. False if no way was found."""
        evaluator = self.evaluator(point)
        try:
            start = evaluator.gap(gap)
        except Undefined:
            return False
        knobs = list(evaluator.read)
        for _ in range(min(2 * len(knobs), 8)):
            knob = self.pick(knobs)
            store: dict[Cell | Expr, Fraction] = point.cells if isinstance(knob, tuple) else point.symbols
            before = store[knob]
            for value in self._settings(point, gap, store, knob, start):
                store[knob] = value
                now = self._gap(point, gap) if self.allowed(knob, value) else None
                if now is not None and evaluator.sign(now) in gap.wanted:
                    return True
            store[knob] = before
        return False

    def _gap(self, point: Point, gap: Gap) -> Real | None:
        try:
            return self.evaluator(point).gap(gap)
        except (Undefined, Unsupported):
            return None

    def _settings(
        self, point: Point, gap: Gap, store: dict[Cell | Expr, Fraction], knob: Cell | Expr, start: Real
    ) -> list[Fraction]:
        """Values to try: at and around a root of the gap."""
        evaluator = self.evaluator(point)
        before = store[knob]
        choices = getattr(self.formula.arrays[knob[0]], "choices", None) if isinstance(knob, tuple) else None
        if choices is not None:
            sentinel = choices.sentinel or 0
            return [Fraction(self.pick(range(evaluator.size(choices.size)) or [sentinel])), Fraction(sentinel)]
        root = self._root(point, gap, store, knob, start, 6)
        rough = root.limit_denominator(16)
        steps = [self.pick((Fraction(1), Fraction(1, 4), Fraction(1, 1000))), Fraction(1, 16), Fraction(1, 10**9)]
        around = [(rough if n == 0 else root) + side * step for n, step in enumerate(steps) for side in (1, -1)]
        return [rough, root, Fraction(0)] if gap.wanted == NULL else [*around, -before, rough]

    def _root(
        self, point: Point, gap: Gap, store: dict[Any, Fraction], knob: Cell | Expr, start: Real, most: int = 40
    ) -> Fraction:
        """By the secant method. `start` is the gap as the knob stands, which this moves."""
        numbers, x, y, root = self.evaluator(point).arithmetic, store[knob], start, store[knob] + Fraction(1, 4)
        for _ in range(most):
            store[knob] = root
            value = self._gap(point, gap)
            if not value or not numbers.minus(value, y):
                break
            step = numbers.of(root - x) * value / (value - y)
            x, y, root = root, value, numbers.fraction(numbers.of(root) - step, 10**12)
        return root

    def allowed(self, knob: Cell | Expr, value: Fraction) -> bool:
        if isinstance(knob, tuple):
            return knob[0] not in self.derivatives.theory.noise or 0 <= value < 1
        return value > 0 or any(each.symbol == knob and each.default <= 0 for each in self.formula.constants)
