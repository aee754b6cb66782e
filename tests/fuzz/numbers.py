"""Exact numbers that know how far floats would stray from them, and dual numbers on top of those."""

from dataclasses import dataclass
from fractions import Fraction

import mpmath

PRECISE = mpmath.MPContext()
PRECISE.dps = 60
LONGEST_BITS = 1200
FLOAT32_UNIT = 2.0**-24


class Undefined(Exception):
    """The formula has no value here, or no slope."""


class Unwieldy(Exception):
    """A number that no float holds."""


def to_precise(fraction):
    return PRECISE.mpf(fraction.numerator) / fraction.denominator


def to_fraction(precise):
    if precise and not -1000 < PRECISE.mag(precise) < 1000:
        raise Unwieldy
    return Fraction(*map(int, mpmath.libmp.to_rational(precise._mpf_)))


def fits_float32(fraction):
    top, bottom = abs(fraction.numerator), fraction.denominator
    return not top or (bottom & (bottom - 1) == 0 and top // (top & -top) < 2**24)


class Number:
    """An exact `value`. Typed into floats of unit roundoff u, it would be off by at most about `error * u`.

    An error of None marks arithmetic on indices, sizes and numerals, which the language does exactly.
    """

    def __init__(self, value, error=None):
        self.value, self.error = Fraction(value), error
        if abs(self.value.numerator.bit_length() - self.value.denominator.bit_length()) > 1000:
            raise Unwieldy
        if self.value.denominator.bit_length() > LONGEST_BITS:
            self.value = to_fraction(to_precise(self.value))
        self.size = abs(float(self.value))

    @property
    def stray(self):
        """The error once it is a float."""
        return self.size * (not fits_float32(self.value)) if self.error is None else self.error

    def _rounded(self, other, value, inherited):
        result = Number(value)
        if self.error is not None or other.error is not None:
            result.error = inherited + result.size if inherited or not fits_float32(value) else 0.0
        return result

    def __add__(self, other):
        return self._rounded(other, self.value + other.value, self.stray + other.stray)

    def __neg__(self):
        return Number(-self.value, self.error)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        a, b = self.stray, other.stray
        return self._rounded(other, self.value * other.value, a * other.size + b * self.size + a * b * FLOAT32_UNIT)

    def __truediv__(self, other):
        if not other.value:
            raise Undefined("a division by zero")
        inherited = (self.stray + other.stray * (self.size / other.size)) / other.size
        return self._rounded(other, self.value / other.value, inherited)

    def through(self, function, slope):
        """A smooth function of this number, whose argument is taken as rounded."""
        if self.size > 1e6 and function not in (PRECISE.log, PRECISE.sqrt):
            raise Unwieldy
        at, moved = to_precise(self.value), self.stray + self.size
        result = Number(to_fraction(function(at)))
        result.error = (
            float(abs(slope(at))) * moved + result.size + self.stray * self.stray * FLOAT32_UNIT * result.size
        )
        return result


ZERO, ONE, TWO = Number(0), Number(1), Number(2)


@dataclass
class Dual:
    """`value + a * da + b * db + ab * da * db`, where da and db are so small that their squares vanish."""

    value: Number
    a: Number = ZERO
    b: Number = ZERO
    ab: Number = ZERO

    @property
    def is_constant(self):
        return self.a is self.b is self.ab is ZERO

    def __add__(self, other):
        if self.is_constant and other.is_constant:
            return Dual(self.value + other.value)
        return Dual(self.value + other.value, self.a + other.a, self.b + other.b, self.ab + other.ab)

    def __neg__(self):
        return Dual(-self.value) if self.is_constant else Dual(-self.value, -self.a, -self.b, -self.ab)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        u, v = self.value, other.value
        if self.is_constant and other.is_constant:
            return Dual(u * v)
        mixed = self.ab * v + self.a * other.b + self.b * other.a + u * other.ab
        return Dual(u * v, self.a * v + u * other.a, self.b * v + u * other.b, mixed)

    def __truediv__(self, other):
        v, q = other.value, self.value / other.value
        if self.is_constant and other.is_constant:
            return Dual(q)
        a, b = (self.a - q * other.a) / v, (self.b - q * other.b) / v
        return Dual(q, a, b, (self.ab - a * other.b - b * other.a - q * other.ab) / v)

    def chained(self, value, slopes):
        """A function of this, given its value, and a way to get its first and second derivative."""
        if self.is_constant:
            return Dual(value)
        first, second = slopes()
        return Dual(value, first * self.a, first * self.b, first * self.ab + second * self.a * self.b)

    def with_value(self, value):
        return Dual(value, self.a, self.b, self.ab)


def is_exact_in_any_order(fractions):
    """Whether float32 holds the sum of every subset: they are small multiples of one power of two."""
    if not all(map(fits_float32, fractions)):
        return False
    lowest_bit = min((Fraction(x.numerator & -x.numerator, x.denominator) for x in fractions if x), default=1)
    return max(sum(x for x in fractions if x > 0), -sum(x for x in fractions if x < 0)) <= 2**24 * lowest_bit


def total(duals):
    """A reduction's terms may be added in any order. So large ones need not cancel before a small one is added."""

    def part(numbers):
        result = sum(numbers, ZERO)
        if result.error is not None and not is_exact_in_any_order([each.value for each in numbers]):
            result.error = max(result.error, *(each.size for each in numbers))
        return result

    parts = ["value"] if all(each.is_constant for each in duals) else ["value", "a", "b", "ab"]
    return Dual(*(part([getattr(each, name) for each in duals]) for name in parts))
