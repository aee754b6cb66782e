"""The scalar functions in normal form. A law that needs a sign is used only where that sign is known."""

from collections.abc import Callable
from fractions import Fraction
from math import floor, lcm

from sympy import factorint

from .budget import spend
from .factors import factored, primitive, reduced
from .knowledge import Knowledge
from .linear import NEGATIVE, NONNEGATIVE, NONPOSITIVE, NONZERO, NULL, POSITIVE, Signs
from .polynomials import (
    ONE,
    TESTS,
    ZERO,
    Atom,
    Kind,
    Monomial,
    Number,
    Poly,
    add,
    constant,
    is_whole,
    monomial,
    multiply,
    plain,
    ratio,
    single,
)

MAX_PRIME = 1000
"""Larger factors of a number stay together."""
MAX_MULTIPLE_ANGLE = 12
MAX_SHIFT = 8
"""The largest whole number that is taken out of the argument of a gamma function."""
MAX_RAISED = 4
"""The highest power to which the sides of a test are raised, to rid it of roots or logarithms."""
HALF = Fraction(1, 2)
_SIGNED_AS_ARGUMENT = (Kind.GROUP, Kind.RECIPROCAL, Kind.ERF)


Turn = tuple[Poly, Poly]
"""The cosine and sine of an angle."""


def _composed(turns: list[Turn]) -> Turn:
    cos, sin = ONE, ZERO
    for a, b in turns:
        cos, sin = cos * a - sin * b, sin * a + cos * b
    return cos, sin


def by_cases(poly: Poly, function: Callable[[Poly], Poly], bound: tuple[Atom, ...] = ()) -> Poly:
    """`function(poly)`, with the tests in `poly` moved outside it, but for those on the indices that it binds."""
    test = min((atom for atom in poly.atoms if atom.kind in TESTS and atom.free.isdisjoint(bound)), default=None)
    if test is None:
        return function(poly)
    excluded = {atom: 0 for atom in poly.atoms if atom.kind in TESTS and atom.arg == test.arg}
    taken, otherwise = (by_cases(poly.fixing(each), function, bound) for each in (excluded | {test: 1}, {test: 0}))
    return otherwise + test.poly * (taken - otherwise)


def _primes(number: Number) -> list[tuple[int, int]]:
    parts = ((abs(number.numerator), 1), (number.denominator, -1))
    found = [(factorint(part, MAX_PRIME, use_rho=False, use_pm1=False), side) for part, side in parts]
    return sorted((int(prime), int(count) * side) for primes, side in found for prime, count in primes.items())


class Scalars(Knowledge):
    def test(self, poly: Poly, signs: Signs) -> Poly:
        """One where `poly` has one of the signs, else zero."""

        def flat(poly: Poly) -> Poly:
            parts = self._sign_parts(poly)
            return add(parts[sign] for sign in sorted(signs))

        return by_cases(poly, flat)

    def absolute(self, poly: Poly) -> Poly:
        def flat(poly: Poly) -> Poly:
            parts = self._sign_parts(poly)
            if not parts[1] or not parts[-1]:
                return -poly if parts[-1] else poly
            # At zero either sign will do. Take the one that needs no test for it.
            return poly * min(2 * parts[1] - 1, 1 - 2 * parts[-1], key=lambda sign: len(sign.terms))

        return by_cases(poly, flat)

    def maximum(self, a: Poly, b: Poly) -> Poly:
        return (a + b + self.absolute(a - b)) * HALF

    def minimum(self, a: Poly, b: Poly) -> Poly:
        return -self.maximum(-a, -b)

    def _sign_parts(self, poly: Poly) -> dict[int, Poly]:
        """The tests for each sign."""
        if any(exponent < 0 for term in poly.terms for _, exponent in term) and self._has_plain_logs(poly):
            poly = self.exp(poly) - 1  # before a common denominator multiplies the logarithms
        number, factors = factored(self.table, poly)
        above, below = constant(number > 0), constant(number < 0)
        for factor, exponent in factors:
            positive, zero = self._factor_tests(factor)
            negative = 1 - positive - zero
            if exponent.denominator != 1 or exponent % 2 == 0:
                positive, negative = positive + negative, ZERO
            above, below = above * positive + below * negative, above * negative + below * positive
        return {1: above, -1: below, 0: 1 - above - below}

    def _factor_tests(self, factor: Poly) -> tuple[Poly, Poly]:
        """Whether a primitive polynomial is positive, and whether it is zero."""
        signs = self.signs(factor)
        if len(signs) > 1 and (alike := self._signed_alike(factor)) is not None:
            return self.test(alike, POSITIVE), self.test(alike, NULL)
        zero = ZERO if 0 not in signs else ONE if signs == NULL else self.atom(Kind.ZERO, factor)
        if 1 not in signs or -1 not in signs:
            return (1 - zero if 1 in signs else ZERO), zero
        offset = factor.terms.get((), 0)
        if factor.whole and abs(offset) == 1:  # i + 1 > j is i >= j
            return self.test(factor - offset, NONNEGATIVE if offset > 0 else POSITIVE) - zero * (offset < 0), zero
        return self.atom(Kind.POSITIVE, factor), zero

    def _signed_alike(self, factor: Poly) -> Poly | None:
        """Something simpler that has the same sign, since the functions involved are increasing."""
        atom = factor.atom
        if atom is not None and atom.kind in _SIGNED_AS_ARGUMENT:
            return atom.arg
        if self._has_plain_logs(factor):
            return self.exp(factor) - 1
        if len(factor.terms) != 2:
            return None
        (low, a), (high, b) = sorted(factor.terms.items(), key=lambda item: item[1])
        if a == -b and all(each.kind is Kind.EXP for each in factor.atoms):
            return self.log(single(high)) - self.log(single(low))
        roots = lcm(*(exponent.denominator for each, exponent in (*low, *high) if each.kind is not Kind.EXP))
        if 1 < roots <= MAX_RAISED and a < 0 < b and all(self.signs(single(t)) <= NONNEGATIVE for t in (low, high)):
            return (single(high) * b) ** roots - (single(low) * -a) ** roots
        return None

    def _has_plain_logs(self, poly: Poly) -> bool:
        """Whether `poly` holds logarithms, all of which `exp` would undo."""
        logs = [(single(term).atom, c) for term, c in poly.terms.items() if any(a.kind is Kind.LOG for a, _ in term)]
        return bool(logs) and all(
            log and -MAX_RAISED <= c <= MAX_RAISED and self.signs(log.arg) <= NONZERO for log, c in logs
        )

    def power(self, base: Poly, exponent: Number) -> Poly:
        """A root is that of the absolute value, and zero to a negative power is zero."""
        if exponent.denominator == 1 and exponent >= 0:
            return base ** int(exponent)

        def flat(base: Poly) -> Poly:
            number, factors = factored(self.table, base)
            if not number:
                return ZERO
            spend(abs(floor(exponent)))
            root = exponent.denominator != 1
            powers = [self._factor_power(factor, plain(count * exponent), root) for factor, count in factors]
            if not root:
                return multiply(powers) * plain(Fraction(number) ** int(exponent))
            primes = {self.table.atom(Kind.GROUP, constant(p)): count * exponent for p, count in _primes(number)}
            return multiply([monomial(primes), *powers])

        return by_cases(base, flat)

    def _factor_power(self, factor: Poly, exponent: Number, absolute: bool) -> Poly:
        signs, atom = self.signs(factor), factor.atom
        if signs == NULL:
            return ZERO
        if atom is not None and atom.kind is Kind.RECIPROCAL and (exponent < 0 or exponent.denominator != 1):
            inverse = self.power(atom.arg, -exponent)
            return self.absolute(inverse) if absolute and exponent.denominator == 1 else inverse
        if atom is not None and atom.kind is Kind.GROUP and signs != POSITIVE:
            value = self.power(atom.arg, exponent)
            return self.absolute(value) if absolute and exponent.denominator == 1 else value
        if atom is None and signs <= NONPOSITIVE:
            return self._factor_power(-factor, exponent, absolute) * (1 if absolute or exponent % 2 == 0 else -1)
        if absolute and -1 in signs:
            whole = floor(exponent)
            size = self.absolute(factor)
            root = monomial({self.table.atom(Kind.GROUP, size): exponent - whole})
            parity = self.test(factor, POSITIVE) - self.test(factor, NEGATIVE) if whole % 2 else ONE
            return root * parity * (self._factor_power(factor, whole, False) if whole else ONE)
        whole_base = self.table.atom(Kind.GROUP, factor) if atom is None else atom
        if exponent >= 0 or 0 not in signs:
            return monomial({whole_base: exponent})
        inverse = self.atom(Kind.RECIPROCAL, factor) ** -floor(exponent)
        return inverse * monomial({whole_base: exponent - floor(exponent)})

    def raised(self, base: Poly, exponent: Poly) -> Poly:
        """Of a negative base, the power has the sign of the base only for an odd exponent."""

        def flat(base: Poly, exponent: Poly) -> Poly:
            signs = self.signs(base)
            if exponent.number is not None:
                return self.power(base, exponent.number)
            if signs == NULL:
                return self.test(exponent, NULL)
            if signs == POSITIVE:
                return self.exp(exponent * self.log(base))
            if signs == NEGATIVE and exponent.whole:
                offset = int(exponent.terms.get((), 0))
                if base == -ONE and offset:
                    return flat(base, exponent - offset) * (-1 if offset % 2 else 1)
                odd = self.test(exponent - 2 * self.floor(exponent * HALF), NONZERO)
                return (
                    (1 - 2 * odd) * flat(-base, exponent)
                    if base == -ONE
                    else flat(-ONE, exponent) * flat(-base, exponent)
                )
            return self.atom(Kind.POWER, base, exponent)

        return by_cases(base, lambda base: by_cases(exponent, lambda exponent: flat(base, exponent)))

    def exp(self, poly: Poly) -> Poly:
        def of_term(term: Monomial, times: Number) -> Poly:
            atom = single(term).atom
            if atom is not None and atom.kind is Kind.LOG and self.signs(atom.arg) <= NONZERO:
                return self.power(self.absolute(atom.arg) if times.denominator == 1 else atom.arg, times)
            value = self.atom(Kind.EXP, single(term))
            return (
                monomial({value.atom: times})
                if value.atom and value.atom.kind is Kind.EXP
                else self.power(value, times)
            )

        return by_cases(poly, lambda poly: multiply(of_term(*item) for item in reduced(poly).terms.items()))

    def log(self, poly: Poly) -> Poly:
        def flat(poly: Poly) -> Poly:
            number, factors = factored(self.table, poly)
            if not number:
                return ZERO
            if any(0 in self.signs(factor) for factor, _ in factors):
                return self.atom(Kind.LOG, poly)
            primes = [self.atom(Kind.LOG, constant(prime)) * count for prime, count in _primes(number)]
            return add([*primes, *(self._log_of_factor(factor) * count for factor, count in factors)])

        return by_cases(poly, flat)

    def _log_of_factor(self, factor: Poly) -> Poly:
        """Of one that is not zero."""
        atom = factor.atom
        if atom is not None and atom.kind in (Kind.EXP, Kind.GROUP):
            return atom.arg if atom.kind is Kind.EXP else self.log(atom.arg)
        return self.atom(Kind.LOG, factor)

    def sin(self, poly: Poly) -> Poly:
        return by_cases(poly, lambda angle: self._turn(angle)[1])

    def cos(self, poly: Poly) -> Poly:
        return by_cases(poly, lambda angle: self._turn(angle)[0])

    def _turn(self, angle: Poly) -> Turn:
        """The cosine and sine, by the addition formulas."""
        turns = []
        for term, c in reduced(angle).terms.items():
            if single(term) == self.table.atom(Kind.REAL, name="pi").poly and (12 * c).denominator == 1:
                two, six = (self.power(constant(n), HALF) * Fraction(1, 4) for n in (2, 6))
                turns += [(six + two, six - two)] * (int(12 * c) % 24)
            elif c in (1, -1) and (undone := self._undone(term)):
                turns.append((undone[0], undone[1] * c))
            else:
                times = c.numerator if abs(c.numerator) <= MAX_MULTIPLE_ANGLE else (c > 0) - (c < 0)
                turns.append(self.multiple_angle(single(term) * ratio(c, times), times))
        return _composed(turns)

    def _undone(self, angle: Monomial) -> Turn | None:
        """The cosine and sine of an arcsine or an arctangent."""
        atom = single(angle).atom
        if atom is None or atom.kind is not Kind.SPECIAL:
            return None
        u = atom.arg
        if atom.name == "asin" and self.signs(1 - u) | self.signs(1 + u) <= NONNEGATIVE:
            return self.power(1 - u * u, HALF), u
        x = atom.args[1] if atom.name == "atan2" else ONE
        if atom.name in ("atan", "atan2") and 0 not in self.signs(x * x + u * u):
            scale = self.power(x * x + u * u, -HALF)
            return x * scale, u * scale
        return None

    def special(self, name: str, *args: Poly, done: tuple[Poly, ...] = ()) -> Poly:
        """A function with few laws. Outside its domain it has some arbitrary value, of the right sign if it is odd."""
        if args:
            return by_cases(args[0], lambda first: self.special(name, *args[1:], done=(*done, reduced(first))))
        *others, u = done
        if name in ("asin", "atan"):
            return self._odd(Kind.SPECIAL, u, name)
        lower = u - 1
        if name != "atan2" and 1 <= u.terms.get((), 0) <= MAX_SHIFT and self.signs(lower) == POSITIVE:
            # All three follow from Gamma(u + 1) = u * Gamma(u).
            if name == "zeta":
                step = -self.raised(lower, -others[0])
            else:
                step = self.log(lower) if name == "lgamma" else self.power(lower, -1)
            return self.special(name, *others, lower) + step
        return ZERO if name == "lgamma" and u == ONE else self.atom(Kind.SPECIAL, *done, name=name)

    def arccos(self, poly: Poly) -> Poly:
        return self.atom(Kind.REAL, name="pi") * HALF - self.special("asin", poly)

    def multiple_angle(self, angle: Poly, times: int) -> Turn:
        spend(abs(times))
        turn = self.atom(Kind.COS, angle), self.atom(Kind.SIN, angle) * (1 if times > 0 else -1)
        return _composed([turn] * abs(times))

    def _odd(self, kind: Kind, poly: Poly, name: str = "") -> Poly:
        poly = reduced(poly)
        side = 1 if poly and primitive(poly)[0] > 0 else -1
        return self.atom(kind, poly * side, name=name) * side if poly else ZERO

    def erf(self, poly: Poly) -> Poly:
        return by_cases(poly, lambda poly: self._odd(Kind.ERF, poly))

    def floor(self, poly: Poly) -> Poly:
        def flat(poly: Poly) -> Poly:
            poly = reduced(poly)
            whole = Poly({term: floor(c) for term, c in poly.terms.items() if is_whole(term) and floor(c)})
            rest = poly - whole
            if self.signs(rest) <= NONNEGATIVE and self.signs(1 - rest) == POSITIVE:
                return whole
            return whole + self.atom(Kind.FLOOR, rest)

        return by_cases(poly, flat)

    def round(self, poly: Poly) -> Poly:
        def flat(poly: Poly) -> Poly:
            if poly.number is not None:
                return constant(round(poly.number))
            # Only an even shift leaves the ties alone.
            even = Poly({term: c for term, c in poly.terms.items() if is_whole(term) and c % 2 == 0})
            return poly if poly.whole else even + self._odd(Kind.ROUND, poly - even)

        return by_cases(poly, flat)
