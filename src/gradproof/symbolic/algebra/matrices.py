"""Determinants and inverses in normal form. A matrix is an entry, and the two indices that are its row and column."""

from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING

from .factors import without_content
from .linear import NEGATIVE, NONZERO, NULL, POSITIVE
from .polynomials import TESTS, Atom, Kind, Monomial, Number, Poly, constant, monomial, ratio, single
from .scalars import by_cases

if TYPE_CHECKING:
    from .reductions import Algebra, Indices


def matrix(algebra: "Algebra", indices: "Indices", entry: Poly) -> Poly:
    bound = algebra.binders(indices, entry)
    named = algebra.rebuild(entry, {old: new.poly for old, new in zip(indices, bound, strict=True)})
    return algebra.table.atom(Kind.MATRIX, named, bound=bound).poly


def determinant(algebra: "Algebra", indices: "Indices", entry: Poly) -> Poly:
    row, column = indices

    def flat(entry: Poly) -> Poly:
        if row.arg.number == 2:
            a, b, c, d = (_at(algebra, indices, entry, constant(i), constant(j)) for i in (0, 1) for j in (0, 1))
            return a * d - b * c
        if any(_is_triangular(algebra, indices, entry)):
            return algebra.product((row,), algebra.rebuild(entry, {column: row.poly}))
        scale, entry = _scaled(algebra, indices, entry)
        first, _ = sorted(_both_ways(algebra, indices, entry), key=_order)
        return algebra.product((row,), scale) * algebra.atom(Kind.DET, first)

    return by_cases(entry, flat, indices)


def inverse(algebra: "Algebra", indices: "Indices", entry: Poly, i: Poly, j: Poly) -> Poly:
    size = indices[0].arg

    def flat(entry: Poly, i: Poly, j: Poly) -> Poly:
        if size.number == 2:
            cofactor = _at(algebra, indices, entry, 1 - j, 1 - i) * (2 * algebra.test(i - j, NULL) - 1)
            return _on_axes(algebra, size, i, j) * cofactor * algebra.power(determinant(algebra, indices, entry), -1)
        if all(_is_triangular(algebra, indices, entry)):
            return _unit(algebra, indices, entry, i, j) * algebra.power(_at(algebra, indices, entry, i, i), -1)
        scale, entry = _scaled(algebra, indices, entry)
        plain, transposed = _both_ways(algebra, indices, entry)
        args = min((plain, i, j), (transposed, j, i), key=lambda args: [_order(arg) for arg in args])
        return algebra.atom(Kind.INVERSE, *args) * algebra.power(scale, -1)

    return by_cases(i, lambda i: by_cases(j, lambda j: by_cases(entry, lambda entry: flat(entry, i, j), indices)))


def applied(algebra: "Algebra", whole: Poly, *subscripts: Poly) -> Poly:
    """The determinant of a `matrix`, or with subscripts its inverse."""
    (atom,) = whole.atoms
    indices, entry = algebra.opened(atom, taken=[index for each in subscripts for index in each.free])
    return inverse(algebra, indices, entry, *subscripts) if subscripts else determinant(algebra, indices, entry)


def times_inverse(algebra: "Algebra", indices: "Indices", term: Monomial) -> Poly | None:
    """A sum in which an inverse meets the first term of its matrix: the unit matrix, less the other terms."""
    for atom in (atom for atom, exponent in term if atom.kind is Kind.INVERSE and exponent == 1):
        (whole,) = atom.arg.atoms
        for side in (1, 2):
            k, i = atom.args[side].atom, atom.args[3 - side]
            if k is None or k not in indices or k in whole.free | i.free or k.arg != whole.bound[0].arg:
                continue
            own, entry = algebra.opened(whole, taken=single(term).free)
            own = own if side == 2 else own[::-1]
            if (lead := _lead(own, entry)) is None:
                continue
            unbound = tuple(index for index in indices if index not in atom.free)
            for inner, partner in _regrouped(algebra, unbound, tuple(each for each in term if each[0] != atom), lead):
                for m in _subscripts(algebra, partner, k):
                    rest = _divided(algebra, partner, _at(algebra, own, lead, k.poly, m))
                    if rest is not None and k not in rest.free:
                        others = _at(algebra, own, entry - lead, k.poly, m)
                        value = _unit(algebra, own, entry, i, m) - algebra.total((k,), atom.poly * others)
                        return algebra.total(tuple(each for each in indices if each not in (k, *inner)), rest * value)
    return None


def _lead(indices: "Indices", entry: Poly) -> Poly | None:
    """The first term that ties row and column together other than by a test."""
    for term, c in sorted(entry.terms.items()):
        tying = [atom for atom, _ in term if atom.free.issuperset(indices)]
        if tying and not any(atom.kind in TESTS for atom in tying):
            return single(term) * c
    return None


def _regrouped(algebra: "Algebra", indices: "Indices", term: Monomial, lead: Poly) -> Iterator[tuple["Indices", Poly]]:
    """The term with some indices summed first. A sum in `lead`, as of a Gram matrix, has merged with the outer one."""
    count = sum(len(atom.bound) for atom in lead.atoms if atom.kind is Kind.SUM and atom.free)
    for inner in (each for length in sorted({0, count}) for each in combinations(indices, length)):
        yield inner, algebra.total(inner, single(term))


def _subscripts(algebra: "Algebra", poly: Poly, k: Atom) -> list[Poly]:
    """Those that could be the other index of a matrix entry at `k`."""
    beside = frozenset[Atom]().union(*(atom.inside for atom in poly.atoms if k in atom.free))
    found = dict.fromkeys(arg for atom in sorted(beside) if atom.kind is Kind.ENTRY for arg in atom.args)
    return [each for each in found if each.free <= poly.free - {k} and algebra.is_within(each, k.arg)]


def _divided(algebra: "Algebra", top: Poly, bottom: Poly) -> Poly | None:
    """Of two single terms, if nothing that may be zero is left in the denominator."""
    if len(top.terms) != 1 or len(bottom.terms) != 1:
        return None
    ((above, a),), ((below, b),) = top.terms.items(), bottom.terms.items()
    powers = dict(above)
    for atom, exponent in below:
        if not (0 < exponent <= powers.get(atom, 0) or algebra.signs(atom.poly) <= NONZERO):
            return None
        powers[atom] = powers.get(atom, 0) - exponent
    return monomial(powers) * ratio(a, b)


def _at(algebra: "Algebra", indices: "Indices", entry: Poly, i: Poly, j: Poly) -> Poly:
    return algebra.rebuild(entry, dict(zip(indices, (i, j), strict=True)))


def _on_axes(algebra: "Algebra", size: Poly, i: Poly, j: Poly) -> Poly:
    return algebra.within(i, size) * algebra.within(j, size)


def _unit(algebra: "Algebra", indices: "Indices", entry: Poly, i: Poly, j: Poly) -> Poly:
    """An entry of the matrix times its inverse."""
    is_regular = algebra.test(determinant(algebra, indices, entry), NONZERO)
    return is_regular * algebra.test(i - j, NULL) * _on_axes(algebra, indices[0].arg, i, j)


def _is_triangular(algebra: "Algebra", indices: "Indices", entry: Poly) -> list[bool]:
    """Whether it is zero below the diagonal, and whether above."""
    return [not entry * algebra.test(indices[0].poly - indices[1].poly, side) for side in (POSITIVE, NEGATIVE)]


def _scaled(algebra: "Algebra", indices: "Indices", entry: Poly) -> tuple[Poly, Poly]:
    """A factor of all entries that is not zero, and what remains of them."""
    common = {
        atom: exponent
        for atom, exponent in without_content(entry)[0].items()
        if atom.free.isdisjoint(indices) and algebra.signs(atom.poly) <= NONZERO
    }
    entry *= monomial({atom: -exponent for atom, exponent in common.items()})
    number = max(max(c, -c) for c in entry.terms.values())
    return monomial(common) * number, entry * ratio(1, number)


def _both_ways(algebra: "Algebra", indices: "Indices", entry: Poly) -> tuple[Poly, Poly]:
    return matrix(algebra, indices, entry), matrix(algebra, indices[::-1], entry)


def _order(poly: Poly) -> list[tuple[Monomial, Number]]:
    return sorted(poly.terms.items())
