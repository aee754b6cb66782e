"""Signs, and whether linear constraints on them can hold together. Each product of atoms counts as one unknown."""

from collections.abc import Iterable, Sequence
from math import gcd, lcm
from typing import NamedTuple

from .budget import spend
from .polynomials import Monomial, Number, Poly, is_whole

Signs = frozenset[int]
"""The signs that a value may have."""

NEGATIVE, NULL, POSITIVE = Signs([-1]), Signs([0]), Signs([1])
NONNEGATIVE, NONPOSITIVE, NONZERO = NULL | POSITIVE, NULL | NEGATIVE, NEGATIVE | POSITIVE
ANY = NONZERO | NULL
SIGNS_OF = {"<": NEGATIVE, "<=": NONPOSITIVE, ">": POSITIVE, ">=": NONNEGATIVE, "==": NULL, "!=": NONZERO}

MAX_ROWS = 200
MAX_DISEQUALITIES = 4
"""Each doubles the work. Leaving out a constraint is safe: it can only make the others seem satisfiable."""


def sign_of(number: Number) -> Signs:
    return Signs([(number > 0) - (number < 0)])


def sign_product(parts: Iterable[Signs]) -> Signs:
    result = POSITIVE
    for part in parts:
        result = Signs(a * b for a in result for b in part)
    return result


def sign_sum(parts: Iterable[Signs]) -> Signs:
    result = NULL
    for part in parts:
        result = Signs().union(*(ANY if a * b < 0 else [a or b] for a in result for b in part))
    return result


def sign_power(base: Signs, exponent: Number) -> Signs:
    odd = exponent.denominator == 1 and exponent % 2
    return base if odd else Signs(map(abs, base))


class Fact(NamedTuple):
    poly: Poly
    signs: Signs


class _Row(NamedTuple):
    """The terms add up to more than zero, or unless `strict` to zero."""

    terms: tuple[tuple[Monomial, int], ...]
    strict: bool


def _row(terms: dict[Monomial, int], strict: bool) -> _Row:
    offset = terms.pop((), 0)
    terms = {term: c for term, c in terms.items() if c}
    if terms and all(map(is_whole, terms)):
        # Over the integers, 2 * i > 1 says i >= 1.
        offset, strict, scale = offset - strict, False, gcd(*terms.values())
    else:
        scale = gcd(offset, *terms.values()) or 1
    return _Row((((), offset // scale), *sorted((term, c // scale) for term, c in terms.items())), strict)


def _rows(fact: Fact) -> list[_Row]:
    scale = lcm(*(c.denominator for c in fact.poly.terms.values()))
    return [
        _row({term: int(c * scale) * side for term, c in fact.poly.terms.items()}, 0 not in fact.signs)
        for side in (1, -1)
        if -side not in fact.signs
    ]


def satisfiable(facts: Sequence[Fact]) -> bool:
    """False only if the facts contradict each other."""
    rows = [row for fact in facts for row in _rows(fact)]
    return _branch(rows, [fact.poly for fact in facts if fact.signs == NONZERO][:MAX_DISEQUALITIES])


def _branch(rows: list[_Row], nonzero: list[Poly]) -> bool:
    if not nonzero:
        return _eliminate(rows)
    return any(_branch([*rows, *_rows(Fact(nonzero[0], side))], nonzero[1:]) for side in (POSITIVE, NEGATIVE))


def _eliminate(rows: list[_Row]) -> bool:
    """Fourier-Motzkin elimination."""
    while len(rows) <= MAX_ROWS:
        spend(len(rows))
        sides: dict[Monomial, tuple[list[_Row], list[_Row]]] = {}
        for row in rows:
            if len(row.terms) == 1 and row.terms[0][1] < row.strict:
                return False
            for term, c in row.terms[1:]:
                sides.setdefault(term, ([], []))[c < 0].append(row)
        if not sides:
            break
        # Reals go first, so that the rows which remain can be rounded.
        unknown = min(sides, key=lambda term: (is_whole(term), len(sides[term][0]) * len(sides[term][1])))
        lower, upper = sides[unknown]
        spend(2 * len(lower) * len(upper))
        used = {*lower, *upper}
        rows = [row for row in rows if row not in used and len(row.terms) > 1]
        rows = list(dict.fromkeys([*rows, *(_combined(a, b, unknown) for a in lower for b in upper)]))
    return True


def _combined(lower: _Row, upper: _Row, unknown: Monomial) -> _Row:
    a, b = dict(lower.terms), dict(upper.terms)
    terms = {term: a.get(term, 0) * -b[unknown] + b.get(term, 0) * a[unknown] for term in a | b}
    return _row(terms, lower.strict or upper.strict)
