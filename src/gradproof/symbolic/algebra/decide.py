"""Showing that a normal form is zero: by cases, by finding equal atoms, and by comparing sums term by term."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import lcm

from .budget import OutOfSteps, budget, spend, steps_left
from .factors import factored, reduced, without_content
from .knowledge import Contradiction, Law
from .linear import NEGATIVE, NONZERO, NULL, POSITIVE, Fact, Signs
from .polynomials import TESTS, Atom, Kind, Poly, add, monomial, ratio, single
from .products import Stretches
from .reductions import Algebra, Indices

MAX_ENUMERATED = 8
"""An index with a fixed size up to this is tried at each value."""
MAX_DEPTH = 4
"""Of tactics within tactics."""
STEPS_PER_LEMMA = 30_000

Marks = Callable[[Indices, Poly], list[Poly]]


@dataclass(frozen=True)
class Case:
    algebra: Algebra
    excluded: tuple[Law, ...] = ()
    """Combinations of tests that the conditions rule out. Each is zero."""
    depth: int = 0

    def vanishes(self, poly: Poly) -> bool:
        """True only if `poly` is zero throughout this case."""
        spend(10)
        algebra = self.algebra
        poly = self._numerator(poly)
        zeros = tuple(algebra.rebuild(fact.poly) for fact in algebra.facts if fact.signs == NULL)
        if not self._numerator(reduced(poly, zeros=tuple(zero for zero in zeros if zero.atoms))):
            return True
        excluded = list(self._excluded_near(poly))
        if any(algebra.signs(each) <= NONZERO for each in excluded):
            return True
        if cases := self._index_values(poly) or self._cases(poly, poly.atoms) or self._cases(poly, poly.inside):
            return self._in_each(cases, poly)
        if algebra.signs(poly) == NULL:
            return True
        # Once cut, a product no longer meets one that a sum binds. So then the tactics go first.
        stretches = Stretches(algebra, poly)
        if stretches.products and all(atom in stretches.products for atom in poly.inside if atom.kind is Kind.PRODUCT):
            return self._in_stretches(stretches, poly)
        if self.depth < MAX_DEPTH:
            deeper = replace(self, depth=self.depth + 1)
            if deeper._by_tactics(poly):
                return True
        if stretches.products:
            return self._in_stretches(stretches, poly)
        cases = self._tight_cases(poly) or next(filter(None, (self._cases(each, each.atoms) for each in excluded)), [])
        return bool(cases) and self._in_each(cases, poly)

    def within(self, steps: int, poly: Poly) -> bool:
        """`vanishes`, given up after `steps`."""
        try:
            with budget(steps):
                return self.vanishes(poly)
        except OutOfSteps:
            spend(0)  # raises again if the budget around it is spent too
            return False

    def _in_stretches(self, stretches: Stretches, poly: Poly) -> bool:
        if (gap := next(stretches.open_orders(), None)) is not None:
            return self._in_each([Fact(gap, sign) for sign in (NULL, POSITIVE, NEGATIVE)], poly)
        cut = stretches.cut()
        return replace(self, algebra=cut).vanishes(cut.rebuild(poly))

    def _numerator(self, poly: Poly) -> Poly:
        content, rest = without_content(poly)
        kept = {atom: e for atom, e in content.items() if e > 0 and 0 in self.algebra.signs(atom.poly)}
        return rest * monomial(kept)

    def _excluded_near(self, poly: Poly) -> Iterator[Poly]:
        if self.excluded:
            atoms = poly.atoms.union(*(fact.poly.atoms for fact in self.algebra.facts))
            near = Poly({((atom, 1),): 1 for atom in atoms})
            for law in self.excluded:
                yield from filter(None, self.algebra.instances(law, near))

    def _in_each(self, cases: Sequence[Fact], poly: Poly) -> bool:
        for fact in cases:
            try:
                algebra = self.algebra.given(fact)
            except Contradiction:
                continue
            if not replace(self, algebra=algebra).vanishes(algebra.rebuild(poly)):
                return False
        return True

    def _cases(self, poly: Poly, atoms: frozenset[Atom]) -> list[Fact]:
        """Facts that cover this case, and each settle an atom that is defined piecewise."""
        free, algebra = poly.free, self.algebra
        candidates = [atom for atom in atoms if atom.free <= free and atom.args]
        for atom in sorted(candidates, key=lambda atom: (not atom.arg.whole, atom.depth, atom)):
            parts: tuple[Signs, ...] = (NULL, NONZERO)
            if atom.kind in (Kind.POSITIVE, Kind.POWER):
                parts = (NULL, POSITIVE, NEGATIVE)
            elif atom.kind not in (Kind.ZERO, Kind.RECIPROCAL, Kind.LOG):
                continue
            for factor, _ in factored(algebra.table, atom.arg)[1]:
                signs = algebra.signs(factor)
                if sum(bool(part & signs) for part in parts) > 1 and not self._tried(factor, parts):
                    return [Fact(factor, part & signs) for part in parts if part & signs]
        return []

    def _index_values(self, poly: Poly) -> list[Fact]:
        """Each value of an index that has only a few."""
        for index in sorted(poly.free):
            size = self.algebra.rebuild(index.arg).number
            if size is not None and size <= MAX_ENUMERATED and not self._tried(index.poly, (NULL,)):
                return [Fact(index.poly - n, NULL) for n in range(int(size))] or [Fact(index.poly, NEGATIVE)]
        return []

    def _tried(self, poly: Poly, parts: tuple[Signs, ...]) -> bool:
        return any(fact.poly == poly and any(fact.signs <= part for part in parts) for fact in self.algebra.facts)

    def _tight_cases(self, poly: Poly) -> list[Fact]:
        """An equation that the inequalities between integers leave no way around."""
        algebra = self.algebra
        bounds = [algebra.rebuild(fact.poly) for fact in algebra.facts if fact.poly.whole and fact.signs != NULL]
        bounds += [atom.poly for atom in sorted(poly.inside) if atom.whole and atom.free <= poly.free]
        bounds += [algebra.rebuild(index.arg) - index.poly for index in sorted(poly.free)]
        bounds = [bound for bound in bounds if bound.atoms and all(atom.kind not in TESTS for atom in bound.atoms)]
        for gap in (bound + offset for bound in bounds for offset in (0, -1, 1)):
            if algebra.signs(gap) == NULL and not self._tried(gap, (NULL,)):
                return [Fact(gap, NULL)]
        return []

    def _by_tactics(self, poly: Poly) -> bool:
        if (aligned := self._common_angles(poly)) is not None:
            return replace(self, algebra=aligned).vanishes(aligned.rebuild(poly))
        if not any(atom.bound for atom in poly.inside):
            return False
        if lemma := next(self._equal_quantities(poly), None):
            return self._in_each([Fact(lemma, NULL)], poly)
        factors = [factor for factor, _ in factored(self.algebra.table, poly)[1] if 0 in self.algebra.signs(factor)]
        summed = [factor for factor in factors if len(factor.terms) > 1 and any(atom.bound for atom in factor.atoms)]
        for part in summed if len(summed) > 1 else [poly]:
            if any(self.within(steps_left() // 2, summand) for summand in self._summands(part)):
                return True
        attained = self._attained(poly)
        return attained is not None and self._in_each([Fact(attained, NULL)], poly)

    def _attained(self, poly: Poly) -> Poly | None:
        """A maximum less its body at a new index: zero, if that index is where the maximum lies."""
        for atom in sorted(poly.inside):
            filled = all(self.algebra.signs(index.arg) == POSITIVE for index in atom.bound)
            known = any(atom in fact.poly.atoms and fact.signs == NULL for fact in self.algebra.facts)
            if atom.kind is Kind.AMAX and atom.free <= poly.free and filled and not known:
                return atom.poly - self.algebra.rebuild(atom.arg, {i: self._fresh(i.arg) for i in atom.bound})
        return None

    def _common_angles(self, poly: Poly) -> Algebra | None:
        """Write the sines and cosines of x and x / 2 in terms of the smaller angle."""
        algebra = self.algebra
        angles = sorted(atom for atom in poly.inside if atom.kind in (Kind.SIN, Kind.COS) and atom.free <= poly.free)
        for a, b in combinations(angles, 2):
            ((term, x),), ((other, y),) = a.arg.terms.items(), b.arg.terms.items()
            if term == other and x != y:
                unit, rules = ratio(1, lcm(x.denominator, y.denominator)), dict(algebra.rules)
                for angle in (each for each in (x, y) if each != unit):
                    turned = algebra.multiple_angle(single(term) * unit, int(angle / unit))
                    for kind, value in zip((Kind.COS, Kind.SIN), turned, strict=True):
                        rules[algebra.table.atom(kind, single(term) * angle)] = value
                return replace(algebra, rules=rules)
        return None

    def _equal_quantities(self, poly: Poly) -> Iterator[Poly]:
        """Differences that are zero, between things that stand in a denominator or inside a function."""
        algebra, free = self.algebra, poly.free
        atoms = sorted((atom for atom in poly.inside if atom.free <= free), key=lambda atom: (atom.depth, atom))
        quantities = [arg for atom in atoms if not atom.bound for arg in atom.args if arg.inside - arg.atoms]
        quantities += [a.poly for term in poly.terms for a, e in term if a.bound and e != 1]
        quantities += [a.poly for atom in atoms if atom.bound for a in atom.arg.atoms if a.bound and a.free <= free]
        sums = [atom.poly for atom in atoms if atom.kind is Kind.SUM]
        products = any(sum(atom.kind is Kind.SUM for atom, _ in term) > 1 for term in poly.terms)
        quantities = [each for each in dict.fromkeys(quantities + sums * products) if any(a.bound for a in each.inside)]
        for a, b in combinations(quantities, 2):
            if a.free == b.free and _arrays(a) == _arrays(b) and not (a.atoms <= b.inside or b.atoms <= a.inside):
                gap = a - b
                if gap not in (poly, -poly) and not self._tried(gap, (NULL,)) and self.within(STEPS_PER_LEMMA, gap):
                    yield gap
        for x, y in combinations([atom for atom in atoms if atom.kind is Kind.AMAX], 2):
            if [index.arg for index in x.bound] == [index.arg for index in y.bound]:
                fresh = [self._fresh(index.arg) for index in x.bound]
                left, right = (algebra.rebuild(z.arg, dict(zip(z.bound, fresh, strict=True))) for z in (x, y))
                if not self._tried(x.poly - y.poly, (NULL,)) and self.within(STEPS_PER_LEMMA, left - right):
                    yield x.poly - y.poly

    def _fresh(self, size: Poly | None) -> Poly:
        table = self.algebra.table
        name = f"${len(table)}"
        return (table.atom(Kind.INTEGER, name=name) if size is None else table.atom(Kind.INDEX, size, name=name)).poly

    def _summands(self, poly: Poly) -> Iterator[Poly]:
        """Ways of writing `poly` as one sum over a new index. It is zero if any of these summands is."""
        algebra = self.algebra
        sums = sorted(atom for atom in poly.atoms if atom.kind is Kind.SUM)
        entries = [(atom, entry) for atom in sums for entry in sorted(atom.arg.inside) if entry.kind is Kind.ENTRY]
        # An axis that is read at a shifted subscript, or only in part, is gone through by its own position.
        shifted = [
            (entry.name, axis)
            for atom, entry in entries
            for axis, subscript in enumerate(entry.args)
            if subscript.free & set(atom.bound) and (subscript.atom is None or _is_partial(subscript.atom))
        ]
        for name, axis in dict.fromkeys(shifted):
            at = self._fresh(None)
            yield self._spread(poly, at, _subscripts(name, axis), algebra.test(at, NULL))
        constrained = self.excluded or algebra.equations
        sizes = [i.arg for atom in sums for i in (atom.bound if constrained else _piecewise(atom.bound, atom.arg))]
        for size in dict.fromkeys(sizes):
            if algebra.signs(size) == POSITIVE:
                yield self._spread(poly, self._fresh(size), _indices_of(size), algebra.power(size, -1))

    def _spread(self, poly: Poly, at: Poly, marks: Marks, evenly: Poly) -> Poly:
        """A summand whose sum over `at` is `poly`: each term is placed where the marks in it equal `at`.

        A term with several marks is shared equally among them. One with none is spread by `evenly`, which sums to 1.
        """
        algebra, parts = self.algebra, []
        for term, c in poly.terms.items():
            placed = [single(term) * algebra.test(at - mark, NULL) for mark in marks((), single(term))]
            for atom, exponent in term:
                if atom.kind is Kind.SUM and exponent.denominator == 1 and exponent > 0:
                    indices, body = algebra.opened(atom)
                    rest = monomial({**dict(term), atom: exponent - 1})
                    for mark in marks(indices, body):
                        placed += [rest * algebra.total(indices, body * algebra.test(at - mark, NULL))] * int(exponent)
            parts.append(add(placed) * ratio(c, len(placed)) if placed else single(term) * evenly * c)
        return add(parts)


def _is_partial(subscript: Atom) -> bool:
    return subscript.kind is Kind.INDEX and len(subscript.arg.terms) > 1


def _arrays(poly: Poly) -> set[str]:
    return {atom.name for atom in poly.inside if atom.kind is Kind.ENTRY}


def _piecewise(indices: Indices, body: Poly) -> list[Atom]:
    """The indices under a test or in a denominator, where the normal form of a summand is not unique."""
    kinds: tuple[Kind, ...] = (
        *TESTS,
        Kind.GROUP,
        Kind.RECIPROCAL,
        Kind.POWER,
        Kind.LOG,
        Kind.FLOOR,
        Kind.ROUND,
        Kind.SIN,
        Kind.COS,
    )
    kinds += (Kind.PRODUCT, Kind.SPECIAL)
    return [index for index in indices if any(index in a.free and a.kind in kinds for a in body.inside)]


def _indices_of(size: Poly) -> Marks:
    def marks(indices: Indices, body: Poly) -> list[Poly]:
        alike = tuple(index for index in indices if index.arg == size)
        return [index.poly for index in _piecewise(alike, body) or alike]

    return marks


def _subscripts(name: str, axis: int) -> Marks:
    def marks(indices: Indices, body: Poly) -> list[Poly]:
        outside_sums = frozenset[Atom]().union(*(atom.inside for atom in body.atoms if not atom.bound))
        entries = [atom for atom in sorted(outside_sums) if atom.kind is Kind.ENTRY and atom.name == name]
        return [entry.args[axis] for entry in entries if entry.args[axis].free <= body.free]

    return marks
