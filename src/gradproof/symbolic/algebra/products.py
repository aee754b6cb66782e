"""Products cut into common stretches, so that one over all of an axis meets those over its parts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, cmp_to_key
from itertools import combinations

from .factors import factored
from .linear import ANY, NONNEGATIVE, NONZERO, NULL, POSITIVE, Fact, Signs, sign_product
from .polynomials import ONE, TESTS, ZERO, Atom, Kind, Number, Poly, constant, multiply
from .reductions import Algebra
from .regions import Regions, fact_of

MAX_ENDS = 8


class Stretches:
    """The products in a polynomial that no sum binds. Positions are those of the first entry that each reads."""

    def __init__(self, algebra: Algebra, poly: Poly) -> None:
        self.algebra, free = algebra, poly.free
        self.products = [atom for atom in sorted(poly.inside) if atom.kind is Kind.PRODUCT and atom.free <= free]
        self.ends = list(dict.fromkeys(end for atom in self.products for end in self._ends(atom)))
        self._facts: list[Fact] = []
        if len(self.ends) > MAX_ENDS or not all(end.whole for end in self.ends):
            self.products, self.ends = [], []

    @cached_property
    def _regions(self) -> Regions:
        return Regions(self.algebra)

    def open_orders(self) -> Iterator[Poly]:
        """The differences of ends whose order is not known."""
        return (a - b for a, b in combinations(self.ends, 2) if self._signs(a - b) >= NONZERO)

    def cut(self) -> Algebra:
        """The case in which each product is written in stretches. The order of all ends must be known."""
        algebra = self.algebra
        ordered = sorted(self.ends, key=cmp_to_key(self._order))
        values = {atom: multiply(self._stretches(atom, ordered)) for atom in self.products}
        case = replace(algebra, rules={**algebra.rules, **values})
        kept = [fact for fact in algebra.facts if not fact.poly.inside.isdisjoint(values)]
        for fact in (*self._facts, *kept):
            if fact.signs != NULL:  # An equation would drop the rules.
                case = case.given(Fact(case.rebuild(fact.poly), fact.signs))
        return case

    def _order(self, a: Poly, b: Poly) -> int:
        return self._is_up_to(b, a) - self._is_up_to(a, b)

    def _is_up_to(self, a: Poly, b: Poly) -> bool:
        return self._signs(b - a) <= NONNEGATIVE

    def _signs(self, gap: Poly) -> Signs:
        """As whole numbers have them. None at all if the case is empty."""
        return Signs(n for n in self.algebra.signs(gap) if not self._regions.excludes((), fact_of(gap, Signs([n]))))

    def _ends(self, product: Atom) -> list[Poly]:
        """Between two neighbours among these, every test that compares the index has one outcome."""
        points = [point + step for point in _points(product).values() for step in (0, 1)]
        return [self._position(product, end) for end in (ZERO, product.bound[0].arg, *points)]

    def _position(self, product: Atom, index: Poly) -> Poly:
        return self.algebra.rebuild(index) + _shift(product)

    def _stretches(self, product: Atom, ordered: list[Poly]) -> Iterator[Poly]:
        algebra, (index,), shift = self.algebra, product.bound, _shift(product)

        def rank(end: Poly) -> int:
            return ordered.index(self._position(product, end))

        for n in range(rank(ZERO), rank(index.arg)):
            low, high = ordered[n : n + 2]
            if self._is_up_to(high, low):
                continue
            if self._signs(high - low - 1) <= NULL:
                yield algebra.rebuild(product.arg, {index: low - shift})
                continue
            outcomes = {}
            for test, point in _points(product).items():
                is_above = rank(point + 1) <= n
                is_on = not is_above and rank(point) <= n
                is_rising = (test.arg - index.poly).free.isdisjoint([index])
                outcomes[test] = int(is_on if test.kind is Kind.ZERO else not is_on and is_above == is_rising)
            number, factors = factored(algebra.table, product.arg.fixing(outcomes))
            yield algebra.raised(constant(number), high - low) if number != 1 else ONE
            for factor, exponent in factors:
                yield algebra.power(self._stretch(factor, index, shift, low, high), exponent)

    def _stretch(self, factor: Poly, index: Atom, shift: Number, low: Poly, high: Poly) -> Poly:
        algebra = self.algebra
        if index not in factor.free:
            return algebra.raised(algebra.rebuild(factor), high - low)
        position = algebra.table.atom(Kind.INTEGER, name="position").poly
        key = algebra.rebuild(factor, {index: position - shift}), low, high
        unknown = algebra.table.atom(Kind.REAL, name=f"stretch {algebra.table.number_of(key)}").poly
        signs = algebra.signs(factor)
        if (signs := sign_product([signs, signs]) | signs | POSITIVE) != ANY:
            self._facts.append(Fact(unknown, signs))
        return unknown


def _points(product: Atom) -> dict[Atom, Poly]:
    """The tests that compare the index with a whole number, and that number."""
    lines = ((atom, atom.arg.linear_in(product.bound[0])) for atom in sorted(product.arg.atoms) if atom.kind in TESTS)
    return {test: -line[0] * line[1] for test, line in lines if line and line[0].number in (1, -1) and line[1].whole}


def _shift(product: Atom) -> Number:
    subscripts = (arg for atom in sorted(product.arg.inside) if atom.kind is Kind.ENTRY for arg in atom.args)
    return next((gap for each in subscripts if (gap := (each - product.bound[0].poly).number) is not None), 0)
