"""High-precision arithmetic in which a cancellation gives an exact zero, and polynomials in the noise."""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import mpmath

from ..algebra.budget import Unsupported, spend

GUARD_DIGITS = 15
"""Those that rounding may spoil. A sum that is smaller than this relative to its terms is zero."""

Real = Any
Cell = tuple[str, tuple[int, ...]]
"""An entry of an array."""
Powers = tuple[tuple[Cell, int], ...]


class Arithmetic:
    def __init__(self, digits: int, strict: bool = False) -> None:
        self.strict = strict
        """Whether to refuse a number so small beside another that it could be lost."""
        self.mp = mpmath.MPContext()
        self.mp.dps = digits + GUARD_DIGITS
        self.digits = digits
        self._bits = int(digits * 3.3)

    def of(self, number: Fraction | int) -> Real:
        top = self.mp.mpf(number.numerator)
        return top if number.denominator == 1 else top / number.denominator

    def sum(self, terms: Iterable[Real]) -> Real:
        terms = list(terms)
        if any(isinstance(term, Noisy) for term in terms):
            return self.polynomial(item for term in terms for item in Noisy.items(term))
        self.require_visible(*terms)
        total = self.mp.fsum(terms)
        cancelled = total and self.mp.mag(total) < max(map(self.mp.mag, terms)) - self._bits
        return self.mp.zero if cancelled else total

    def require_visible(self, *values: Real) -> None:
        sizes = [self.mp.mag(value) for value in values if value] if self.strict else []
        if sizes and max(sizes) - min(sizes) > self._bits // 2:
            raise Unsupported("numbers too far apart to trust")

    def product(self, a: Real, b: Real) -> Real:
        if not (isinstance(a, Noisy) or isinstance(b, Noisy)):
            return a * b
        return self.polynomial((_merged(p, q), x * y) for p, x in Noisy.items(a) for q, y in Noisy.items(b))

    def minus(self, a: Real, b: Real) -> Real:
        return self.sum([a, self.product(-self.mp.one, b)])

    def polynomial(self, items: Iterable[tuple[Powers, Real]]) -> Real:
        parts: dict[Powers, list[Real]] = {}
        for powers, value in items:
            spend(1)
            parts.setdefault(powers, []).append(value)
        terms = {powers: total for powers, values in parts.items() if (total := self.sum(values))}
        return Noisy(terms) if any(terms) else terms.get((), self.mp.zero)

    def integral(self, value: Real, box: Mapping[Cell, tuple[Real, Real]]) -> Real:
        """Over a box of noise values; an entry that the box lacks runs from 0 to 1."""
        terms = []
        for powers, term in Noisy.items(value):
            for cell, degree in (dict.fromkeys(box, 0) | dict(powers)).items():
                low, high = box.get(cell, (0, 1))
                term = term * (high ** (degree + 1) - low ** (degree + 1)) / (degree + 1)
            terms.append(term)
        return self.sum(terms)

    def fraction(self, value: Real, longest: int) -> Fraction:
        """The nearest fraction whose denominator is no more than `longest`."""
        return Fraction(*map(int, mpmath.libmp.to_rational(value._mpf_))).limit_denominator(longest)


arithmetic = cache(Arithmetic)


class Solved(NamedTuple):
    determinant: Real
    inverse: list[list[Real]]
    """Empty if the matrix is singular."""


def solved(numbers: Arithmetic, matrix: Sequence[Sequence[Real]]) -> Solved:
    """By Gauss-Jordan elimination. Unlike mpmath's, it takes a pivot that has cancelled for zero."""
    size, determinant = len(matrix), numbers.mp.one
    spend(size**3)
    rows = [[*row, *(numbers.mp.mpf(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for n in range(size):
        best = n + max(enumerate(abs(row[n]) for row in rows[n:]), key=itemgetter(1))[0]
        rows[n], rows[best] = rows[best], rows[n]
        if not (pivot := rows[n][n]):
            return Solved(numbers.mp.zero, [])
        determinant *= pivot if best == n else -pivot
        unit = [value / pivot for value in rows[n]]
        rows = [[numbers.minus(a, row[n] * b) for a, b in zip(row, unit, strict=True)] for row in rows]
        rows[n] = unit
    return Solved(determinant, [row[size:] for row in rows])


class Noisy:
    """A polynomial in noise entries that is not a constant."""

    def __init__(self, terms: dict[Powers, Real]) -> None:
        self.terms = terms

    @staticmethod
    def items(value: Real) -> Iterable[tuple[Powers, Real]]:
        return value.terms.items() if isinstance(value, Noisy) else [((), value)]

    def line(self) -> tuple[Cell, Real, Real] | None:
        """The entry, slope and offset, if it is linear in a single entry."""
        (powers, slope), *others = ((powers, value) for powers, value in self.terms.items() if powers)
        if others or len(powers) > 1 or powers[0][1] > 1:
            return None
        return powers[0][0], slope, self.terms.get((), 0 * slope)


def _merged(a: Powers, b: Powers) -> Powers:
    powers = dict(a)
    for cell, degree in b:
        powers[cell] = powers.get(cell, 0) + degree
    return tuple(sorted(powers.items()))
