"""Smooth functions of dual numbers, and of matrices of them."""

import math
from fractions import Fraction
from functools import cache

from tests.fuzz.numbers import ONE, PRECISE, TWO, Dual, Number, Undefined, Unwieldy, to_fraction, to_precise, total

PI = Number(to_fraction(+PRECISE.pi), math.pi)


def exp(u):
    e = u.value.through(PRECISE.exp, PRECISE.exp)
    return u.chained(e, lambda: (e, e))


def log(u):
    x = u.value
    if x.value <= 0:
        raise Undefined("the logarithm of a number that is not positive")
    return u.chained(x.through(PRECISE.log, lambda at: 1 / at), lambda: (ONE / x, -ONE / x / x))


def sqrt(u):
    x = u.value
    if x.value < 0:
        raise Undefined("the root of a negative number")
    root = x.through(PRECISE.sqrt, lambda at: 1 / PRECISE.sqrt(4 * at)) if x.value else x
    exact = Fraction(math.isqrt(x.value.numerator), math.isqrt(x.value.denominator))
    if exact**2 == x.value:
        root = Number(exact, root.error if x.stray else 0.0)
    return u.chained(root, lambda: (ONE / (TWO * root), -ONE / (TWO * root) / (TWO * x)))


def sin(u):
    s, c = u.value.through(PRECISE.sin, lambda _: 1), u.value.through(PRECISE.cos, lambda _: 1)
    return u.chained(s, lambda: (c, -s))


def cos(u):
    s, c = u.value.through(PRECISE.sin, lambda _: 1), u.value.through(PRECISE.cos, lambda _: 1)
    return u.chained(c, lambda: (-s, -c))


def tanh(u):
    t = u.value.through(PRECISE.tanh, lambda at: PRECISE.sech(at) ** 2)
    return u.chained(t, lambda: (ONE - t * t, -TWO * t * (ONE - t * t)))


def sigmoid(u):
    s = u.value.through(PRECISE.sigmoid, lambda at: PRECISE.sigmoid(at) * PRECISE.sigmoid(-at))
    return u.chained(s, lambda: (s * (ONE - s), s * (ONE - s) * (ONE - TWO * s)))


def erf(u):
    x = u.value

    def slopes():
        bell = TWO * exp(Dual(-x * x)).value / sqrt(Dual(PI)).value
        return bell, -TWO * x * bell

    return u.chained(x.through(PRECISE.erf, lambda at: 2 * PRECISE.exp(-at * at)), slopes)


def from_derivatives(derivatives):
    """The function whose value and first three derivatives at a precise number are `derivatives(x)`."""

    def function(u):
        at = cache(derivatives)

        def derivative(n):
            return u.value.through(lambda x: at(x)[n], lambda x: at(x)[n + 1])

        return u.chained(derivative(0), lambda: (derivative(1), derivative(2)))

    return function


def _tan(x):
    t = PRECISE.tan(x)
    return t, 1 + t**2, 2 * t * (1 + t**2), (2 + 6 * t**2) * (1 + t**2)


def _asin(x):
    r = 1 / PRECISE.sqrt(1 - x**2)
    return PRECISE.asin(x), r, x * r**3, (1 + 2 * x**2) * r**5


def _atan(x):
    r = 1 / (1 + x**2)
    return PRECISE.atan(x), r, -2 * x * r**2, (6 * x**2 - 2) * r**3


def log_gamma(order, u):
    """The derivative of log |gamma| of this order."""
    if u.value.value < -100:
        raise Unwieldy

    def derivative(n, x):
        return PRECISE.psi(n - 1, x) if n else PRECISE.loggamma(x).real

    return from_derivatives(lambda x: [derivative(order + n, x) for n in range(4)])(u)


def atan2(y, x):
    """Its slopes are those of the arc tangent of either quotient."""
    turned = SMOOTH["atan"](y / x) if x.value.size > y.value.size else -SMOOTH["atan"](x / y)
    angle = Number(to_fraction(PRECISE.atan2(to_precise(y.value.value), to_precise(x.value.value))))
    return turned.with_value(Number(angle.value, turned.value.stray + angle.size))


DERIVATIVES = {
    "log1p": lambda x: (PRECISE.log1p(x), 1 / (1 + x), -1 / (1 + x) ** 2, 2 / (1 + x) ** 3),
    "expm1": lambda x: (PRECISE.expm1(x), *[PRECISE.exp(x)] * 3),
    "tan": _tan,
    "asin": _asin,
    "acos": lambda x: (PRECISE.acos(x), *(-each for each in _asin(x)[1:])),
    "atan": _atan,
    "sinh": lambda x: (PRECISE.sinh(x), PRECISE.cosh(x)) * 2,
    "cosh": lambda x: (PRECISE.cosh(x), PRECISE.sinh(x)) * 2,
}
SMOOTH = {function.__name__: function for function in (exp, log, sqrt, sin, cos, tanh, sigmoid, erf)}
SMOOTH |= {name: from_derivatives(derivatives) for name, derivatives in DERIVATIVES.items()}


def as_factorised(rows):
    """Elimination mixes the entries, so each is off by roundings of the largest, however small it is itself."""
    spread = len(rows) * max((entry.value.size for row in rows for entry in row), default=0)
    return [[entry.with_value(Number(entry.value.value, entry.value.stray + spread)) for entry in row] for row in rows]


def determinant(rows):
    """By Laplace's expansion, which divides by nothing."""

    @cache
    def minor(columns):
        row = rows[-len(columns)]
        if len(columns) == 1:
            return row[columns[0]]
        terms = [row[column] * minor(columns[:n] + columns[n + 1 :]) for n, column in enumerate(columns)]
        return total([-term if n % 2 else term for n, term in enumerate(terms)])

    return minor(tuple(range(len(rows)))) if rows else Dual(ONE)


def cofactor(rows, i, j):
    minor = determinant([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])
    return -minor if (i + j) % 2 else minor
