"""Polynomials with exact coefficients over atoms: the things that addition and multiplication cannot take apart.

Every atom is a total real function, so that each rewrite is true at every point and none hides a division by zero.
An atom has a negative exponent only where it is known not to be zero, and a fractional one only where it is known
not to be negative.
"""

import zlib
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from fractions import Fraction

from .budget import spend

Number = int | Fraction

FACTORS_PER_STEP = 6
"""Sorting this many takes as long as a step."""


class Kind(Enum):
    SIZE = auto()
    COUNT = auto()
    """A size that may be zero."""
    INTEGER = auto()
    """Any whole number."""
    REAL = auto()
    """A constant of the formula, or pi."""
    INDEX = auto()
    """Its argument is its size."""
    ENTRY = auto()
    """Of an array. The arguments are the subscripts; out of range, the entry has some arbitrary value."""
    POSITIVE = auto()
    """One where the argument is positive, else zero."""
    ZERO = auto()
    """One where the argument is zero, else zero."""
    GROUP = auto()
    """Its argument, kept whole in a denominator or under a root."""
    RECIPROCAL = auto()
    """One over an argument that may be zero; zero there."""
    POWER = auto()
    """A base of unknown sign to an exponent that is not a number."""
    EXP = auto()
    LOG = auto()
    """Of the absolute value; zero at zero."""
    SIN = auto()
    COS = auto()
    ERF = auto()
    FLOOR = auto()
    ROUND = auto()
    SPECIAL = auto()
    """A function that `special` knows by its name."""
    SUM = auto()
    AMAX = auto()
    PRODUCT = auto()
    """Over one index."""
    MATRIX = auto()
    """A number that stands for a square matrix: its indices are the row and the column."""
    DET = auto()
    """Of a matrix."""
    INVERSE = auto()
    """Of a matrix, at two subscripts. Zero if the matrix is singular, and off its axes."""


TESTS = (Kind.POSITIVE, Kind.ZERO)
_WHOLE = (Kind.SIZE, Kind.COUNT, Kind.INTEGER, Kind.INDEX, Kind.FLOOR, Kind.ROUND, *TESTS)


class Atom(int):
    """Numbered in order of creation, so that sets of atoms iterate alike under every hash seed."""

    kind: Kind
    name: str
    args: tuple["Poly", ...]
    bound: tuple["Atom", ...]
    free: frozenset["Atom"]
    """The indices that it depends on."""
    inside: frozenset["Atom"]
    """Itself and every atom in it, at any depth."""
    level: int
    """How deeply reductions nest in it."""
    depth: int
    shape: int
    """A digest that renaming its indices leaves unchanged."""
    rank: tuple[int, ...]
    whole: bool
    """Whether its value is an integer."""
    overflow: tuple[int, "Poly"] | None
    """A power of the atom that is written out, and as what."""
    poly: "Poly"

    @property
    def arg(self) -> "Poly":
        return self.args[0]

    def __repr__(self) -> str:
        return (self.name or self.kind.name) + (
            str([*self.bound, *self.args]) if self.args and self.kind is not Kind.INDEX else ""
        )


Monomial = tuple[tuple[Atom, Number], ...]


class Poly:
    __slots__ = ("_atoms", "_hash", "terms")

    def __init__(self, terms: dict[Monomial, Number]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._atoms: frozenset[Atom] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __repr__(self) -> str:
        terms = ("*".join([str(c), *(f"{a!r}^{e}" for a, e in m)]) for m, c in self.terms.items())
        return " + ".join(terms) or "0"

    def __add__(self, other: "Poly | Number") -> "Poly":
        return add([self, other if isinstance(other, Poly) else constant(other)])

    __radd__ = __add__

    def __neg__(self) -> "Poly":
        return self * -1

    def __sub__(self, other: "Poly | Number") -> "Poly":
        return self + -other

    def __rsub__(self, other: Number) -> "Poly":
        return -self + other

    def __mul__(self, other: "Poly | Number") -> "Poly":
        if not isinstance(other, Poly):
            if other == 1:
                return self
            return Poly({m: plain(c * other) for m, c in self.terms.items()} if other else {})
        spend(len(self.terms) * len(other.terms))
        terms: dict[Monomial, Number] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                if not (left and right):
                    _gain(terms, left or right, a * b)
                    continue
                powers = dict(left)
                for atom, exponent in right:
                    powers[atom] = powers.get(atom, 0) + exponent
                for merged, c in monomial(powers).terms.items():
                    _gain(terms, merged, a * b if c == 1 else a * b * c)
        return Poly(terms)

    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> "Poly":
        spend(exponent)
        return multiply([self] * exponent)

    @property
    def atoms(self) -> frozenset[Atom]:
        """Those at the top, outside every other atom."""
        if self._atoms is None:
            self._atoms = frozenset(atom for term in self.terms for atom, _ in term)
        return self._atoms

    @property
    def inside(self) -> frozenset[Atom]:
        return frozenset[Atom]().union(*(atom.inside for atom in self.atoms))

    @property
    def free(self) -> frozenset[Atom]:
        return frozenset[Atom]().union(*(atom.free for atom in self.atoms))

    @property
    def number(self) -> Number | None:
        return None if self.atoms else self.terms.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The atom, if the polynomial is no more than that."""
        return next((atom for atom in self.atoms if self == atom.poly), None) if len(self.terms) == 1 else None

    @property
    def whole(self) -> bool:
        return all(c.denominator == 1 and is_whole(term) for term, c in self.terms.items())

    def leading(self, prefer: frozenset[Atom] = frozenset()) -> Monomial:
        """The greatest term. Atoms that depend on a preferred index count as the greatest."""
        return max(
            self.terms,
            key=lambda term: sorted(((not prefer.isdisjoint(a.free), a.rank, e) for a, e in term), reverse=True),
        )

    def linear_in(self, atom: Atom) -> tuple["Poly", "Poly"] | None:
        """`(a, b)` such that this is `a * atom + b`, with the atom nowhere in either."""
        slope: dict[Monomial, Number] = {}
        rest: dict[Monomial, Number] = {}
        for term, c in self.terms.items():
            others = tuple(factor for factor in term if factor != (atom, 1))
            if any(atom in other.inside for other, _ in others):
                return None
            (rest if others == term else slope)[others] = c
        return (Poly(slope), Poly(rest)) if slope else None

    def fixing(self, values: Mapping[Atom, int]) -> "Poly":
        """With some tests at the top set to zero or one."""
        terms: dict[Monomial, Number] = {}
        for term, c in self.terms.items():
            if all(values.get(atom, 1) for atom, _ in term):
                _gain(terms, tuple(factor for factor in term if factor[0] not in values), c)
        return Poly(terms)


def plain(number: Number) -> Number:
    """An `int` where possible, since arithmetic on fractions is slow."""
    return number.numerator if number.denominator == 1 else number


def ratio(top: Number, bottom: Number) -> Number:
    return plain(Fraction(top, bottom))


def is_whole(term: Monomial) -> bool:
    return all(atom.whole and exponent > 0 and exponent.denominator == 1 for atom, exponent in term)


def constant(number: Number) -> Poly:
    return Poly({(): plain(number)} if number else {})


def single(term: Iterable[tuple[Atom, Number]]) -> Poly:
    """Some factors of a term that is already in normal form."""
    return Poly({tuple(term): 1})


ZERO, ONE = constant(0), constant(1)


def _gain(terms: dict[Monomial, Number], term: Monomial, amount: Number) -> None:
    if term in terms:
        amount += terms[term]
    if amount:
        terms[term] = plain(amount)
    else:
        del terms[term]


def add(parts: Iterable[Poly]) -> Poly:
    terms: dict[Monomial, Number] = {}
    for part in parts:
        spend(1 + len(part.terms) // 4)
        for term, c in part.terms.items():
            _gain(terms, term, c)
    return Poly(terms)


def multiply(parts: Iterable[Poly]) -> Poly:
    result = ONE
    for part in parts:
        result = part if result is ONE else result * part
    return result


def monomial(powers: Mapping[Atom, Number]) -> Poly:
    """A product of powers, in normal form."""
    spend(len(powers) // FACTORS_PER_STEP)
    kept, written_out = [], []
    tested: set[Poly] = set()
    for atom, exponent in sorted(powers.items()):
        if exponent and atom.kind in TESTS:
            if atom.arg in tested:  # both positive and zero
                return ZERO
            tested.add(atom.arg)
            exponent = 1
        elif atom.overflow:
            order, value = atom.overflow
            times = exponent // order
            if times > 0:
                written_out.append(value**times)
                exponent -= times * order
            elif times and (number := value.number):
                written_out.append(constant(ratio(1, number)) ** -times)
                exponent -= times * order
        if exponent:
            kept.append((atom, plain(exponent)))
    return multiply([single(kept), *written_out]) if written_out else single(kept)


class Table:
    """The atoms of one proof. Equal atoms are the same object."""

    def __init__(self) -> None:
        self._atoms: dict[tuple[Kind, str, tuple[Poly, ...], tuple[Atom, ...]], Atom] = {}
        self.ranges: dict[str, Poly | None] = {}
        """For an array of whole numbers, the size of the range that they are in, if there is one."""
        self.noise: set[str] = set()
        self._numbers: dict[object, int] = {}
        self.factored: dict[Poly, tuple[Number, list[tuple[Poly, Number]]]] = {}

    def __len__(self) -> int:
        return len(self._atoms)

    def number_of(self, thing: object) -> int:
        """For the name of an unknown that belongs to it."""
        return self._numbers.setdefault(thing, len(self._numbers))

    def atom(self, kind: Kind, *args: Poly, name: str = "", bound: tuple[Atom, ...] = ()) -> Atom:
        key = kind, name, args, bound
        if key not in self._atoms:
            spend(8)
            self._atoms[key] = atom = Atom(len(self._atoms) + 1)
            atom.kind, atom.name, atom.args, atom.bound = key
            self._describe(atom)
        return self._atoms[key]

    def _describe(self, atom: Atom) -> None:
        kind = atom.kind
        children = [child for arg in atom.args for child in arg.atoms]
        atom.poly = single([(atom, 1)])
        atom.inside = frozenset([atom, *atom.bound]).union(*(child.inside for child in (*children, *atom.bound)))
        atom.free = frozenset([atom] if kind is Kind.INDEX else []).union(*(child.free for child in children))
        atom.free -= frozenset(atom.bound)
        atom.level = max((child.level for child in children), default=0) + bool(atom.bound)
        leaf = kind in (Kind.INDEX, Kind.ENTRY)
        atom.depth = 1 if leaf else 1 + max((child.depth for child in children), default=-1)
        terms = [term for arg in atom.args for term in arg.terms if not leaf]
        parts = sorted(sorted((child.shape, str(exponent)) for child, exponent in term) for term in terms)
        atom.shape = zlib.crc32(repr((kind.name, "" if kind is Kind.INDEX else atom.name, parts)).encode())
        atom.rank = (bool(atom.free), atom.depth, atom.shape, int(atom))
        atom.whole = kind in _WHOLE or (kind is Kind.ENTRY and atom.name in self.ranges)
        atom.whole |= kind in (Kind.SUM, Kind.AMAX) and atom.arg.whole
        atom.overflow = None
        if kind is Kind.GROUP:
            atom.overflow = 1, atom.arg
        elif kind is Kind.COS:
            atom.overflow = 2, 1 - self.atom(Kind.SIN, atom.arg).poly ** 2
