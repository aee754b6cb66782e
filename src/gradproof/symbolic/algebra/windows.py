"""Sums over shifted, flipped and strided subscripts, compared by the entries that each term multiplies.

A sum of `w[u] * dy[i - u]` and one of `w[K - 1 - u] * dy[i + u - K + 1]` are both sums of `w[a] * dy[b]` over new
indices a and b. They are equal if they take the same pairs.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse

from sympy import Expr, S

from ..nodes import Element, Index, names_in
from .budget import OutOfSteps, Unsupported, budget, spend, steps_left
from .decide import Case
from .knowledge import Contradiction
from .linear import NEGATIVE, NONZERO, NULL, POSITIVE, Fact
from .pieces import Cutter, Factor, Piece, in_range, times
from .polynomials import TESTS, Atom, Kind, Poly, add, multiply
from .regions import Region, Regions, fact_of, opposites
from .translate import Translator, Values

SHARE = 3
"""One try gets this part of the steps that are left."""


class Windows:
    def __init__(self, case: Case, translator: Translator) -> None:
        self.case, self.algebra, self.translator, self.theory = case, case.algebra, translator, translator.theory
        self.regions = Regions(case.algebra)

    def equal(self, left: Expr, right: Expr, values: Values) -> bool:
        """True only if the two are equal throughout the case."""
        theory, sources = self.theory, self.theory.sources(left) | self.theory.sources(right)
        defined = frozenset((sources & theory.formula.defined.keys()) - theory.states.keys())
        gradients = sources - theory.forward.arrays.keys()
        shared = theory.sources(left) & names_in(right)
        for opened in dict.fromkeys([(defined & gradients) - shared, defined & gradients, defined]):
            try:
                with budget(steps_left() // SHARE):
                    cutter = Cutter(self.translator, opened)
                    minus = [Piece((Factor(S.NegativeOne, {}),))]
                    pieces = cutter.pieces(left, values) + times(minus, cutter.pieces(right, values))
                    pieces = [piece for piece in pieces if not self.regions.is_empty(piece.region)]
                    if not any(piece.is_off_axis for piece in pieces) and any(
                        self._cancel_by(pieces, marked) for marked in (sources, gradients)
                    ):
                        return True
            except (OutOfSteps, Unsupported):
                spend(0)
        return False

    def _cancel_by(self, pieces: list[Piece], marked: Collection[str]) -> bool:
        """Whether the pieces add up to zero at each value of the subscripts of the marked arrays."""
        groups: dict[object, list[Piece]] = {}
        for piece in pieces:
            entries = [factor for factor in piece.factors if isinstance(factor.expr, Element)]
            counts = Counter(factor.expr.name for factor in entries)
            marks = [factor for factor in entries if factor.expr.name in marked and counts[factor.expr.name] == 1]
            if (placed := self._placed(piece, marks)) is None:
                return False
            for each in self._solved(placed):
                each = self._renamed(each)
                groups.setdefault((frozenset(mark.expr.name for mark in marks), each.bound), []).append(each)
        return all(self._cancel(group) for group in groups.values())

    def _placed(self, piece: Piece, marks: list[Factor]) -> Piece | None:
        """The part of it in which each marked subscript equals a new index. Summed over those, it is the whole."""
        equations, factors = [], [factor for factor in piece.factors if factor not in marks]
        for entry, values in marks:
            own, sizes = {}, self.theory.formula.arrays[entry.name].sizes
            for axis, (subscript, size) in enumerate(zip(entry.subscripts, sizes, strict=True)):
                at, length = self.translator.poly(subscript, values), self.translator.poly(size, {})
                if not (at.whole and length.whole):
                    return None
                is_plain = at.atom is not None and at.atom.kind is Kind.INDEX and at.atom.arg == length
                if not is_plain and not all(self.regions.implies(piece.region, each) for each in in_range(at, length)):
                    return None
                name = f"${entry.name} {axis}"
                own[Index(name, size)] = index = self.algebra.table.atom(Kind.INDEX, length, name=name).poly
                equations.append(Fact(index - at, NULL))
            factors.append(Factor(Element(entry.args[0], *own), own))
        return piece._replace(factors=tuple(factors), region=(*equations, *piece.region))

    def _solved(self, piece: Piece) -> Iterator[Piece]:
        """Without the bound indices that its equations settle."""
        spend(10)
        piece = piece._replace(region=tuple(dict.fromkeys(filterfalse(_is_idle, _with_floors_named(piece.region)))))
        if any(not fact.poly.atoms for fact in piece.region):
            return
        tests = (atom for fact in piece.region for atom in fact.poly.atoms if atom.kind in TESTS and atom.arg.whole)
        if (test := min(tests, default=None)) is not None:  # of a clip or an abs
            for signs in (NULL, POSITIVE, NEGATIVE):
                alike = {atom for fact in piece.region for atom in fact.poly.atoms if atom.kind in TESTS}
                outcomes = {
                    a: int(signs == (NULL if a.kind is Kind.ZERO else POSITIVE)) for a in alike if a.arg == test.arg
                }
                settled = (Fact(fact.poly.fixing(outcomes), fact.signs) for fact in piece.region)
                yield from self._solved(piece._replace(region=(*settled, fact_of(test.arg, signs))))
        elif (found := self._solution(piece)) is not None:
            index, value = found
            rest = tuple(each for each in piece.bound if each != index)
            region = (*piece.region, *in_range(index.poly, index.arg))
            yield from self._solved(self._with(piece._replace(bound=rest, region=region), {index: value}))
        elif not self.regions.is_empty(piece.region):
            yield piece

    def _solution(self, piece: Piece) -> tuple[Atom, Poly] | None:
        """A bound index, and the only value that it can have. The equation stays, to say whether it has one."""
        zeros = [fact.poly for fact in piece.region if fact.signs == NULL]
        options = [
            (line[0].number not in (1, -1), len(zero.free.intersection(piece.bound)), index, line)
            for zero in zeros
            for index in piece.bound
            if (line := zero.linear_in(index)) and self.algebra.signs(line[0]) <= NONZERO
        ]
        if not options:
            return None
        *_, index, (slope, rest) = min(options, key=lambda option: option[:2])
        return index, self.algebra.floor(-rest * self.algebra.power(slope, -1))

    def _with(self, piece: Piece, values: dict[Atom, Poly]) -> Piece:
        def rebuilt(poly: Poly) -> Poly:
            return poly if poly.free.isdisjoint(values) else self.algebra.rebuild(poly, values)

        region = tuple(Fact(rebuilt(poly), signs) for poly, signs in piece.region)
        if not all(fact.poly.whole for fact in region):
            raise Unsupported("a subscript may not be whole")
        factors = tuple(Factor(expr, {i: rebuilt(at) for i, at in own.items()}) for expr, own in piece.factors)
        return piece._replace(factors=factors, region=region)

    def _renamed(self, piece: Piece) -> Piece:
        """With common names for the indices that are left, since pieces are compared at each value of those."""
        left = sorted(piece.bound, key=lambda index: sorted(index.arg.terms.items()))
        bound = tuple(self.algebra.table.atom(Kind.INDEX, old.arg, name=f"$left {n}") for n, old in enumerate(left))
        return self._with(piece, {old: new.poly for old, new in zip(left, bound, strict=True)})._replace(bound=bound)

    def _cancel(self, pieces: list[Piece]) -> bool:
        alike: list[list[Piece]] = []
        for piece in pieces:
            same = next((each for each in alike if self._is_same(each[0].region, piece.region)), None)
            if same is None:
                alike.append([piece])
            else:
                same.append(piece)
        return self._cancel_in(
            (), [piece for each in alike if not self._vanish(each[0].region, each) for piece in each]
        )

    def _is_same(self, a: Region, b: Region) -> bool:
        return all(self.regions.implies(a, fact) for fact in b) and all(self.regions.implies(b, fact) for fact in a)

    def _cancel_in(self, region: Region, pieces: list[Piece]) -> bool:
        """By cases, until each piece covers all of a case or none of it."""
        pieces = [each for each in pieces if not any(self.regions.excludes(region, fact) for fact in each.region)]
        doubts = (fact for piece in pieces for fact in piece.region if not self.regions.implies(region, fact))
        if (doubt := next(doubts, None)) is None:
            return not pieces or self._vanish(region, pieces)
        cases = (fact for fact in (doubt, *opposites(doubt)) if not self.regions.excludes(region, fact))
        return all(self._cancel_in((*region, fact), pieces) for fact in cases)

    def _vanish(self, region: Region, pieces: Sequence[Piece]) -> bool:
        """Whether their products add up to zero in a region."""
        algebra = self.algebra
        if not add(multiply(map(self._unopened, piece.factors)) for piece in pieces):
            return True
        try:
            for fact in sorted(region, key=lambda fact: fact.signs != NULL):
                algebra = algebra.given(Fact(algebra.rebuild(fact.poly), fact.signs))
        except Contradiction:
            return True
        translator = Translator(self.translator.derivatives, algebra)

        def value(factor: Factor) -> Poly:
            return translator.poly(factor.expr, {index: algebra.rebuild(at) for index, at in factor.values.items()})

        summed = add(multiply(map(value, piece.factors)) for piece in pieces)
        return replace(self.case, algebra=algebra).vanishes(summed)

    def _unopened(self, factor: Factor) -> Poly:
        """With an entry of a definition as an unknown. Most pieces cancel without what it stands for."""
        expr, values = factor
        if not isinstance(expr, Element):
            return self.translator.poly(expr, values)
        return self.algebra.entry(f"{expr.name}=", [self.translator.poly(each, values) for each in expr.subscripts])


def _with_floors_named(region: Region) -> Region:
    """Where `t == floor(m / s)`, the other facts say t for that floor: `s * floor(m / s) == m` becomes linear."""
    for zero in (fact for fact in region if fact.signs == NULL):
        floors = [atom for atom in zero.poly.atoms if atom.kind is Kind.FLOOR and atom.free]
        if len(floors) == 1 and (own := zero.poly.linear_in(floors[0])) and own[0].number in (1, -1):
            lines = {fact: line for fact in region if fact != zero and (line := fact.poly.linear_in(floors[0]))}
            named = {fact: Fact(rest - slope * own[0] * own[1], fact.signs) for fact, (slope, rest) in lines.items()}
            if named:
                return _with_floors_named(tuple(named.get(fact, fact) for fact in region))
    return region


def _is_idle(fact: Fact) -> bool:
    return (number := fact.poly.number) is not None and (number > 0) - (number < 0) in fact.signs
