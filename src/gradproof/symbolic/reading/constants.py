"""The exact numbers that the floats in some code stand for: 0.7978845608 is sqrt(2 / pi)."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import combinations_with_replacement, product

import sympy
from sympy import Expr, S

from ..notation import show
from .program import Unreadable

TYPED_DIGITS = 6
"""A number with no more digits than this is meant as it stands."""
ARITHMETIC = 2.0**-47
"""The relative error that a few operations on Python's floats leave, with some cancellation."""
CHANCE = 1e-3
"""A reading is taken only if a random number would have one as simple less often than this."""
MAX_KNOWN = 6

Form = tuple[Callable[[float], float], Callable[[Expr], Expr]]
FORMS: list[Form] = [
    (lambda x: x, lambda r: r),
    (lambda x: x * x, sympy.sqrt),
    (lambda x: x * x * math.pi, lambda r: sympy.sqrt(r / S.Pi)),
    (lambda x: x * x / math.pi, lambda r: sympy.sqrt(r * S.Pi)),
    (lambda x: x / math.pi, lambda r: r * S.Pi),
    (lambda x: x * math.pi, lambda r: r / S.Pi),
    (lambda x: math.exp(min(x, 99)), sympy.log),
    (lambda x: math.exp(min(1 / x, 99)), lambda r: 1 / sympy.log(r)),
]
"""What may turn a number into a simple fraction, and what turns that back."""


class Constants:
    def __init__(self) -> None:
        self._read: dict[float, Expr] = {}
        self.assumed: list[str] = []

    def exact(self, number: float, eps: float = 0.0) -> Expr:
        """`eps` is that of a format narrower than Python's float, if the number was held in one."""
        if math.isnan(number):
            raise Unreadable("NaN is no number")
        if math.isinf(number):
            return S.Infinity if number > 0 else S.NegativeInfinity
        if number == int(number) and abs(number) < 2**53:
            return sympy.Integer(int(number))
        if number < 0:
            return -self.exact(-number, eps)
        if number not in self._read:
            self._read[number] = self._reading(number, eps)
        return self._read[number]

    def _reading(self, number: float, eps: float) -> Expr:
        digits, text = _shortest(number, eps / 2)
        typed = sympy.Rational(Fraction(text))
        if digits <= TYPED_DIGITS:
            return typed
        noise = max(ARITHMETIC, eps)
        error = max(noise, 2 * 10.0 ** (math.floor(math.log10(number)) + 1 - digits) / number)
        chance, found = CHANCE, typed
        for rank, ((base, value), (simplify, restore)) in enumerate(product(self._bases(), FORMS), 1):
            if rank * error < chance and 0 < (target := simplify(number / value)) < math.inf:
                odds, ratio = _simplest(target, 4 * error)
                if rank * odds * error < chance:
                    exact = base * restore(sympy.Rational(ratio))
                    # Nobody rounds a number that is as short to type, and 1 - 1e-15 is there to avoid 1.
                    allowed = 0 if exact == 1 else noise if _fits(exact, digits) else error
                    if exact.is_finite and abs(float(exact) - number) <= allowed * number:
                        chance, found = rank * odds * error, exact
        if not found.is_Rational or abs(float(found) - number) > ARITHMETIC * number:
            self.assumed.append(f"{text} stands for {show(found)}")
        return found

    def _bases(self) -> Iterator[tuple[Expr, float]]:
        """Code multiplies its constants before a tensor meets them."""
        known = list(dict.fromkeys(self._read.values()))[-MAX_KNOWN:]
        factors = [S.One, *(each**power for each in known for power in (1, -1))]
        for base in dict.fromkeys(a * b for a, b in combinations_with_replacement(factors, 2)):
            if 0 < (value := float(base)) < math.inf:
                yield base, value


def _fits(exact: Expr, digits: int) -> bool:
    return bool(exact.is_Rational and exact == sympy.Rational(f"{float(exact):.{digits}g}"))


def _shortest(number: float, error: float) -> tuple[int, str]:
    texts = ((digits, f"{number:.{digits}g}") for digits in range(1, 18))
    return next(each for each in texts if abs(float(each[1]) - number) <= error * number)


def _simplest(number: float, error: float) -> tuple[int, Fraction]:
    """A fraction or a decimal within the relative error, and about how many numbers are as simple."""
    digits, text = _shortest(number, error)
    options = [(10**digits, Fraction(text))]
    for longest in (10, 100, 10**4, 10**6):
        fraction = Fraction(number).limit_denominator(longest)
        if abs(fraction - number) <= error * number:
            return min(*options, (fraction.numerator * fraction.denominator, fraction))
    return options[0]
