"""What is known in one case of a proof, and the signs that follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice, product
from math import lcm
from typing import NamedTuple, Self

from .budget import spend
from .factors import quotient
from .linear import (
    ANY,
    NONNEGATIVE,
    NONZERO,
    NULL,
    POSITIVE,
    Fact,
    Signs,
    satisfiable,
    sign_of,
    sign_power,
    sign_product,
    sign_sum,
)
from .polynomials import ONE, TESTS, Atom, Kind, Monomial, Poly, Table, monomial, ratio, single

MAX_INSTANCES = 36
MAX_RELEVANT_FACTS = 40
PI_BOUNDS = Fraction(314159, 100000), Fraction(31416, 10000)
_HALF = Fraction(1, 2)


class Law(NamedTuple):
    """A fact that holds for all values of some indices."""

    indices: tuple[Atom, ...]
    poly: Poly
    signs: Signs


class Contradiction(Exception):
    """The case cannot occur."""


@dataclass(eq=False)
class Knowledge(ABC):
    table: Table
    facts: tuple[Fact, ...] = ()
    laws: tuple[Law, ...] = ()
    rules: Mapping[Atom, Poly] = field(default_factory=dict)
    """The facts that are equations, each solved for one atom."""
    implied: tuple[Fact, ...] = ()
    """The bounds on the atoms that the rules have replaced."""

    def __post_init__(self) -> None:
        self._signs: dict[Poly, Signs] = {}
        self._instances: dict[tuple[Law, tuple[Poly, ...]], Poly | None] = {}
        self._values: dict[Atom, Poly] = {}

    @abstractmethod
    def rebuild(self, poly: Poly, values: Mapping[Atom, Poly] | None = None) -> Poly:
        """`poly` with some indices replaced, in the normal form of this case."""

    def atom(self, kind: Kind, *args: Poly, name: str = "", bound: tuple[Atom, ...] = ()) -> Poly:
        """An atom, or what the equations say that it equals."""
        atom = self.table.atom(kind, *args, name=name, bound=bound)
        if atom not in self._values:
            self._values[atom] = atom.poly
            value = self.rules.get(atom)
            value = self._by_law(atom) if value is None else value
            if value is not None:
                self._values[atom] = self.rebuild(value)
        return self._values[atom]

    def given(self, fact: Fact) -> Self:
        """The case in which `fact` holds too. Raises `Contradiction` if it is found to be empty."""
        if fact.signs != NULL:
            return self._with(fact)
        # An equation can turn two atoms into one, so every fact is read again. Those on indices go first.
        case = replace(self, facts=(), rules={}, implied=())
        for each in sorted((fact, *self.facts), key=lambda each: (each.signs != NULL, not each.poly.whole)):
            case = case._with(Fact(case.rebuild(each.poly), each.signs))
        return case

    def _with(self, fact: Fact) -> Self:
        possible = self.signs(fact.poly)
        if not possible & fact.signs:
            raise Contradiction
        if not fact.poly.atoms:
            return self
        fact = Fact(fact.poly, possible & fact.signs)
        solved = self._solved(fact.poly) if fact.signs == NULL else None
        if solved is None:
            return replace(self, facts=(*self.facts, fact))
        atom, value = solved
        bounds = [*self.implied, *self.bounds(atom), Fact(atom.poly, self.signs(atom.poly))]
        case = replace(self, facts=(*self.facts, fact), rules={**self.rules, atom: value})
        if atom.kind is Kind.SUM and not value and self.signs(atom.arg) <= NONNEGATIVE and len(atom.arg.atoms) == 1:
            # Squares that add up to zero are each zero.
            (squared,) = atom.arg.atoms
            law = Law(atom.bound, squared.arg if squared.kind is Kind.GROUP else squared.poly, NULL)
            case = replace(case, laws=tuple(dict.fromkeys([*self.laws, law])))
        return replace(case, implied=tuple(Fact(case.rebuild(poly), signs) for poly, signs in bounds))

    def _solved(self, zero: Poly) -> tuple[Atom, Poly] | None:
        for atom in sorted(zero.atoms, key=lambda atom: (not atom.whole, atom.rank), reverse=True):
            parts = zero.linear_in(atom) if atom.kind not in (Kind.GROUP, *TESTS) and atom.name != "pi" else None
            if parts and len(parts[0].terms) == 1 and self.signs(parts[0]) <= NONZERO:
                ((slope, c),) = parts[0].terms.items()
                value = parts[1] * monomial({each: -exponent for each, exponent in slope}) * ratio(-1, c)
                if not atom.whole or (value.whole and not (atom.kind in (Kind.SIZE, Kind.COUNT) and value.free)):
                    return atom, value
        return None

    @cached_property
    def equations(self) -> tuple[Law, ...]:
        return tuple(law for law in self.laws if law.signs == NULL)

    @cached_property
    def _without_equations(self) -> Self:
        return replace(self, laws=tuple(law for law in self.laws if law.signs != NULL))

    def _by_law(self, atom: Atom) -> Poly | None:
        for law in self.equations:
            if any(atom.shape == each.shape for each in law.poly.atoms):
                for zero in self._without_equations.instances(law, atom.poly):
                    solved = self._without_equations._solved(zero)
                    if solved and solved[0] == atom:
                        return solved[1]
        return None

    def instances(self, law: Law, near: Poly) -> Iterator[Poly]:
        """The law at the subscripts that occur in `near`."""
        free = near.free
        subscripts = [index.poly for index in sorted(free)]
        subscripts += [arg for a in sorted(near.inside) if a.kind is Kind.ENTRY for arg in a.args if arg.free <= free]
        # An index that stands only in windows, as t does in x[2 * t + k], takes only others of its size.
        args = {arg for atom in law.poly.inside if atom.kind is Kind.ENTRY for arg in atom.args}
        windowed = {index for arg in args if len(arg.free) > 1 for index in arg.free if index.poly not in args}
        options = [
            [each.poly for each in sorted(free) if each.arg == index.arg]
            if index in windowed
            else [each for each in dict.fromkeys(subscripts) if self.is_within(each, index.arg)]
            for index in law.indices
        ]
        for values in islice(product(*options), MAX_INSTANCES):
            if (law, values) not in self._instances:
                self._instances[law, values] = None  # A law is no help in building its own instance.
                self._instances[law, values] = self.rebuild(law.poly, dict(zip(law.indices, values, strict=True)))
            if (instance := self._instances[law, values]) is not None:
                yield instance

    def is_within(self, subscript: Poly, size: Poly) -> bool:
        index = subscript.atom
        if index is not None and index.kind is Kind.INDEX and index.arg == size:
            return True
        return self.signs(subscript) <= NONNEGATIVE and self.signs(self.rebuild(size) - subscript) <= POSITIVE

    def signs(self, poly: Poly) -> Signs:
        """Every sign that `poly` takes in this case, and perhaps others."""
        if not poly.atoms:
            return sign_of(poly.terms.get((), 0))
        if poly not in self._signs:
            self._signs[poly] = ANY  # for a question that leads back to itself
            atom = poly.atom
            if atom is None:
                signs = sign_sum(sign_product([sign_of(c), self._term_signs(term)]) for term, c in poly.terms.items())
            else:
                signs = self._own_signs(atom)
            self._signs[poly] = signs
            if len(signs) > 1 and (facts := self._relevant(poly)):
                possible = (sign for sign in sorted(signs) if satisfiable([Fact(poly, Signs([sign])), *facts]))
                self._signs[poly] = Signs(possible) or signs
        return self._signs[poly]

    def _term_signs(self, term: Monomial) -> Signs:
        return sign_product(sign_power(self.signs(a.poly), e) & (NONZERO if e < 0 else ANY) or ANY for a, e in term)

    def _own_signs(self, atom: Atom) -> Signs:
        match atom.kind:
            case Kind.SIZE | Kind.EXP:
                return POSITIVE
            case Kind.COUNT | Kind.INDEX | Kind.POSITIVE | Kind.ZERO:
                return NONNEGATIVE
            case Kind.GROUP | Kind.RECIPROCAL | Kind.ERF:
                return self.signs(atom.arg)
            case Kind.LOG if self.signs(atom.arg) == POSITIVE:
                return self.signs(atom.arg - 1)
            case Kind.LOG if self.signs(-atom.arg) == POSITIVE:
                return self.signs(-atom.arg - 1)
            case Kind.SPECIAL if atom.name in ("asin", "atan"):
                return self.signs(atom.arg)
            case Kind.PRODUCT:
                body = self.signs(atom.arg)
                return sign_product([body, body]) | body | POSITIVE
            case Kind.SUM | Kind.AMAX:
                body = self.signs(atom.arg)
                filled = all(self.signs(index.arg) == POSITIVE for index in atom.bound)
                if filled and body == NONNEGATIVE:
                    first = self.rebuild(atom.arg, dict.fromkeys(atom.bound, Poly({})))
                    body = POSITIVE if self.signs(first) == POSITIVE else body
                return sign_sum([body, body]) | (Signs() if filled else NULL)
        return ANY

    def bounds(self, atom: Atom) -> list[Fact]:
        """What holds of every atom of its kind."""
        value = atom.poly
        match atom.kind:
            case Kind.INDEX:
                room = self.rebuild(atom.arg) - value
                return [Fact(room, POSITIVE), *self._without_floor(room - 1)]
            case Kind.ENTRY if (size := self.table.ranges.get(atom.name)) is not None:
                return [Fact(value, NONNEGATIVE), Fact(self.rebuild(size) - value, POSITIVE)]
            case Kind.ENTRY if atom.name in self.table.noise:
                # Inside `expect`, where the name has a prime, zero has no weight.
                return [Fact(value, POSITIVE if atom.name.endswith("'") else NONNEGATIVE), Fact(1 - value, POSITIVE)]
            case Kind.REAL if atom.name == "pi":
                return [Fact(value - PI_BOUNDS[0], POSITIVE), Fact(PI_BOUNDS[1] - value, POSITIVE)]
            case Kind.POSITIVE | Kind.ZERO:
                return [Fact(1 - value, NONNEGATIVE)]
            case Kind.SIN | Kind.COS | Kind.ERF:
                return [Fact(1 + value * side, POSITIVE if atom.kind is Kind.ERF else NONNEGATIVE) for side in (1, -1)]
            case Kind.EXP:
                return [Fact(value - 1, self.signs(atom.arg)), Fact(value - 1 - atom.arg, NONNEGATIVE)]
            case Kind.FLOOR:
                top, bottom = self.as_ratio(atom.arg) or (atom.arg, ONE)
                return [Fact(top - bottom * value, NONNEGATIVE), Fact(bottom * (value + 1) - top, POSITIVE)]
            case Kind.ROUND:
                return [Fact((atom.arg - value) * side + _HALF, NONNEGATIVE) for side in (1, -1)]
        return []

    def as_ratio(self, poly: Poly) -> tuple[Poly, Poly] | None:
        """Two whole numbers, of which the second is positive."""
        powers = {atom: -min(dict(term).get(atom, 0) for term in poly.terms) for atom in poly.atoms}
        bottom = monomial({atom: n for atom, n in powers.items() if n > 0 and atom.kind is Kind.SIZE})
        bottom *= lcm(*(c.denominator for c in poly.terms.values()))
        return (top, bottom) if bottom.whole and (top := poly * bottom).whole else None

    def _without_floor(self, slack: Poly) -> list[Fact]:
        """Of a whole number that is not negative: `t <= floor(m / s)` says that `s * t <= m`."""
        for atom in sorted(atom for atom in slack.atoms if atom.kind is Kind.FLOOR and slack.whole):
            if atom not in (rest := slack - atom.poly).atoms and (fraction := self.as_ratio(atom.arg)):
                return [Fact(fraction[0] + fraction[1] * rest, NONNEGATIVE)]
        return []

    def _relevant(self, poly: Poly) -> list[Fact]:
        """The facts that share terms with `poly` or with each other; none if they say no more than its terms do."""
        shapes = {atom.shape for atom in poly.atoms}
        pool = [*self.facts, *self.implied]
        for law in self.laws:
            if law.signs != NULL and any(atom.shape in shapes for atom in law.poly.atoms):
                pool += [Fact(instance, law.signs) for instance in self.instances(law, poly)]
        for atom in sorted(poly.atoms) if len(poly.terms) > 1 else ():
            if atom.kind is Kind.SUM and self.signs(atom.arg) <= NONNEGATIVE:  # then it is at least each of its terms
                law = Law(atom.bound, atom.arg, NONNEGATIVE)
                pool += [Fact(atom.poly - term, NONNEGATIVE) for term in self.instances(law, poly)]
        found: dict[Fact, None] = {}
        terms = [term for term in poly.terms if term]
        own, seen = len(terms), set[Atom]()
        # A fact about floor(x) says something of x too.
        stairs = [a for fact in self.facts for a in fact.poly.atoms if a.kind in (Kind.FLOOR, Kind.ROUND, Kind.EXP)]
        pool += [bound for atom in dict.fromkeys(stairs) for bound in self.bounds(atom)]
        for position, term in enumerate(terms):
            pool += [fact for atom, _ in term if atom not in seen for fact in self.bounds(atom)]
            seen.update(atom for atom, _ in term)
            spend(len(pool))
            for fact in pool:
                for multiple in self._multiples(fact, term, scaled=position < own + 2):
                    if multiple.signs != ANY and multiple not in found and len(found) < MAX_RELEVANT_FACTS:
                        found[multiple] = None
                        terms += [each for each in multiple.poly.terms if each and each not in terms]
        if not found:
            return []
        signs = (Fact(single(term), self._term_signs(term)) for term in terms)
        return [*found, *(fact for fact in signs if fact.signs != ANY)]

    def _multiples(self, fact: Fact, term: Monomial, scaled: bool) -> Iterator[Fact]:
        """The fact, times what it takes for `term` to occur in it."""
        if term in fact.poly.terms:
            yield fact
        elif scaled and len(fact.poly.terms) > 1:
            for each in filter(None, fact.poly.terms):
                if (powers := quotient(term, each)) is not None:
                    factor = tuple(sorted((atom, exponent) for atom, exponent in powers.items() if exponent))
                    yield Fact(fact.poly * single(factor), sign_product([fact.signs, self._term_signs(factor)]))
