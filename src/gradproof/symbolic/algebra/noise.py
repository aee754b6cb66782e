"""Expectations over noise that is uniform on [0, 1), one entry at a time."""

from collections.abc import Collection
from dataclasses import replace
from math import ceil

from .budget import Unsupported, spend
from .linear import NEGATIVE, NONNEGATIVE, NULL, POSITIVE
from .polynomials import ONE, ZERO, Atom, Kind, Monomial, Number, Poly, add, monomial, multiply, ratio, single
from .reductions import Algebra
from .scalars import HALF

_NO_RULE = "expect needs a piecewise polynomial in the noise, with tests that are linear in it"


def expected(algebra: Algebra, poly: Poly, names: Collection[str]) -> Poly:
    """The mean of `poly` over the entries of the named arrays."""
    return _Average(algebra, names).of(poly)


class _Average:
    def __init__(self, algebra: Algebra, names: Collection[str]) -> None:
        self.algebra, self.names = algebra, names
        self._found: dict[Monomial, Poly] = {}

    def of(self, poly: Poly) -> Poly:
        parts = []
        for term, c in poly.terms.items():
            noisy = tuple(factor for factor in term if self._entries(factor[0]))
            if noisy not in self._found:
                self._found[noisy] = self._of_term(noisy) if noisy else ONE
            parts.append(single(factor for factor in term if factor not in noisy) * self._found[noisy] * c)
        return add(parts)

    def _entries(self, atom: Atom) -> list[Atom]:
        return [each for each in atom.inside if each.kind is Kind.ENTRY and each.name in self.names]

    def _of_term(self, term: Monomial) -> Poly:
        algebra, poly = self.algebra, single(term)
        for atom, exponent in term:
            if atom.kind is Kind.SUM and exponent.denominator == 1 and exponent > 0:
                indices, body = algebra.opened(atom, taken=poly.free)
                return algebra.total(indices, self.of(monomial({**dict(term), atom: exponent - 1}) * body))
        if any(atom.bound and self._entries(atom) for atom in poly.inside):
            raise Unsupported(_NO_RULE)
        first, *others = sorted({entry for atom, _ in term for entry in self._entries(atom)})
        # Two entries are independent only where their subscripts differ.
        apart, parts = ONE, []
        for other in others:
            if other.name == first.name:
                same = multiply(algebra.test(a - b, NULL) for a, b in zip(first.args, other.args, strict=True))
                if same:
                    parts.append(apart * same * self.of(self._replacing(poly, other, first.poly)))
                    apart *= 1 - same
        return add([*parts, apart * self.of(self._integral(poly, first))])

    def _replacing(self, poly: Poly, atom: Atom, value: Poly) -> Poly:
        return replace(self.algebra, rules={**self.algebra.rules, atom: value}).rebuild(poly)

    def _integral(self, poly: Poly, u: Atom) -> Poly:
        stairs = [atom for atom in poly.inside if atom.kind in (Kind.FLOOR, Kind.ROUND) and u in atom.inside]
        if stairs:
            inner = min(stairs, key=lambda atom: (atom.depth, atom))
            return self._integral(self._replacing(poly, inner, self._steps(inner, u)), u)
        parts = []
        for term, c in poly.terms.items():
            tests = [atom for atom, _ in term if u in atom.inside and atom != u]
            rest = single(factor for factor in term if u not in factor[0].inside)
            parts.append(rest * self._between(tests, u, dict(term).get(u, 0), ZERO, ONE) * c)
        return add(parts)

    def _steps(self, stair: Atom, u: Atom) -> Poly:
        """A staircase as a sum of its steps. Ties have probability zero, so rounding is a shifted floor."""
        algebra, arg = self.algebra, stair.arg + HALF * (stair.kind is Kind.ROUND)
        parts = arg.linear_in(u)
        if parts is None or (slope := parts[0].number) is None:
            raise Unsupported(_NO_RULE)
        count = ceil(max(slope, -slope))
        spend(count)
        least = algebra.floor(parts[1] + min(slope, 0))
        return least + add(algebra.test(arg - least - n - 1, NONNEGATIVE) for n in range(count))

    def _between(self, tests: list[Atom], u: Atom, degree: Number, low: Poly, high: Poly) -> Poly:
        """The integral of a power of `u` over the part of an interval in which the tests hold."""
        algebra = self.algebra
        if not tests:
            if degree <= -1:
                raise Unsupported(_NO_RULE)
            return (algebra.power(high, degree + 1) - algebra.power(low, degree + 1)) * ratio(1, degree + 1)
        test, *rest = tests
        parts = test.arg.linear_in(u) if test.kind in (Kind.POSITIVE, Kind.ZERO) else None
        if parts is None:
            raise Unsupported(_NO_RULE)
        slope, offset = parts
        flat = algebra.test(slope, NULL) * algebra.test(offset, NULL if test.kind is Kind.ZERO else POSITIVE)
        pieces = [(flat, low, high)]
        if test.kind is Kind.POSITIVE:
            edge = algebra.minimum(algebra.maximum(-offset * algebra.power(slope, -1), low), high)
            pieces += [(algebra.test(slope, POSITIVE), edge, high), (algebra.test(slope, NEGATIVE), low, edge)]
        return add(weight * self._between(rest, u, degree, a, b) for weight, a, b in pieces if weight)
