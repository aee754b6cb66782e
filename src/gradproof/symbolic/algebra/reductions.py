"""Sums, maxima and products in normal form, and substitution.

A sum holds one product, all of whose factors depend on its indices and hang together through them. Sums within
it are merged into it, and its indices are named canonically, so the order of summation leaves no trace.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations, count, groupby, islice, permutations, product

import sympy

from . import matrices
from .budget import spend
from .factors import reduced, without_content
from .linear import NONNEGATIVE, NULL, POSITIVE
from .polynomials import (
    ONE,
    ZERO,
    Atom,
    Kind,
    Monomial,
    Number,
    Poly,
    add,
    constant,
    monomial,
    multiply,
    ratio,
    single,
)
from .scalars import Scalars, by_cases

MAX_UNROLLED = 4
"""A sum over a fixed size up to this is written out."""
MAX_NAMINGS = 120

Indices = tuple[Atom, ...]


class Algebra(Scalars):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._rebuilt: dict[tuple[Atom, Number, tuple[tuple[Atom, Poly], ...]], Poly] = {}
        self._totals: dict[tuple[Indices, Monomial], Poly] = {}

    def rebuild(self, poly: Poly, values: Mapping[Atom, Poly] | None = None) -> Poly:
        given = values or {}
        return add(
            multiply(self._rebuilt_power(atom, exponent, given) for atom, exponent in term) * c
            for term, c in poly.terms.items()
        )

    def _rebuilt_power(self, atom: Atom, exponent: Number, values: Mapping[Atom, Poly]) -> Poly:
        used = tuple((index, values[index]) for index in sorted(atom.free) if index in values)
        if not used and exponent == 1 and self._values.get(atom) is atom.poly and atom.kind is not Kind.GROUP:
            return atom.poly
        key = atom, exponent, used
        if key not in self._rebuilt:
            spend(4)
            if exponent == 1:
                self._rebuilt[key] = self._rebuilt_atom(atom, dict(used))
            else:
                self._rebuilt[key] = self.power(self._rebuilt_power(atom, 1, values), exponent)
        return self._rebuilt[key]

    def _rebuilt_atom(self, atom: Atom, values: dict[Atom, Poly]) -> Poly:
        if atom.kind is Kind.INDEX:
            return values[atom] if atom in values else self.atom(Kind.INDEX, atom.arg, name=atom.name)
        if atom.bound:
            return self.bound_like(atom, *self.opened(atom, values))
        return self.applied(atom, [self.rebuild(arg, values) for arg in atom.args])

    def bound_like(self, atom: Atom, indices: Indices, body: Poly) -> Poly:
        """A reduction of the same kind."""
        if atom.kind is Kind.MATRIX:
            return matrices.matrix(self, indices, body)
        return {Kind.SUM: self.total, Kind.AMAX: self.largest, Kind.PRODUCT: self.product}[atom.kind](indices, body)

    def applied(self, atom: Atom, args: Sequence[Poly]) -> Poly:
        """The same function of other arguments."""
        match atom.kind:
            case Kind.DET | Kind.INVERSE:
                return matrices.applied(self, *args)
            case Kind.SPECIAL:
                return self.special(atom.name, *args)
            case Kind.GROUP:
                return args[0]
            case Kind.POSITIVE | Kind.ZERO:
                return self.test(args[0], POSITIVE if atom.kind is Kind.POSITIVE else NULL)
            case Kind.RECIPROCAL:
                return self.power(args[0], -1)
            case Kind.POWER:
                return self.raised(*args)
            case Kind.EXP | Kind.LOG | Kind.SIN | Kind.COS | Kind.ERF | Kind.FLOOR | Kind.ROUND:
                result: Poly = getattr(self, atom.kind.name.lower())(args[0])
                return result
        return self.entry(atom.name, args) if atom.kind is Kind.ENTRY else self.atom(atom.kind, name=atom.name)

    def entry(self, name: str, subscripts: Sequence[Poly], done: tuple[Poly, ...] = ()) -> Poly:
        if not subscripts:
            return self.atom(Kind.ENTRY, *done, name=name)
        return by_cases(subscripts[0], lambda first: self.entry(name, subscripts[1:], (*done, first)))

    def spare(self, sizes: Iterable[Poly], taken: Iterable[Atom]) -> Indices:
        """Indices to sum over, which are none of those taken. No fact is ever about one."""
        used = {index.name for index in taken}
        names = (name for n in count() if (name := f"~{n}") not in used)
        return tuple(self.table.atom(Kind.INDEX, size, name=name) for size, name in zip(sizes, names, strict=False))

    def opened(
        self, reduction: Atom, values: Mapping[Atom, Poly] | None = None, taken: Iterable[Atom] = ()
    ) -> tuple[Indices, Poly]:
        """The indices and body of a reduction, under names that are safe to work with."""
        values = values or {}
        around = reduction.free.union(taken, *(value.free for value in values.values()))
        indices = self.spare((self.rebuild(index.arg) for index in reduction.bound), around)
        renamed = {old: new.poly for old, new in zip(reduction.bound, indices, strict=True)}
        return indices, self.rebuild(reduction.arg, {**values, **renamed})

    def total(self, indices: Indices, body: Poly) -> Poly:
        """The sum of `body`. The sizes must not be negative."""
        if not indices:
            return body
        parts = []
        for term, c in reduced(body, frozenset(indices)).terms.items():
            parts.append(self._separated(indices, term) * c)
        return add(parts)

    def _separated(self, indices: Indices, term: Monomial) -> Poly:
        groups = [{index} for index in indices]
        for atom, _ in term:
            joined = [group for group in groups if group & atom.free]
            if len(joined) > 1:
                groups = [group for group in groups if group not in joined] + [set().union(*joined)]
        parts = [single(factor for factor in term if factor[0].free.isdisjoint(indices))]
        for group in groups:
            key = tuple(sorted(group)), tuple(factor for factor in term if group & factor[0].free)
            if key not in self._totals:
                self._totals[key] = self._connected(*key)
            parts.append(self._totals[key])
        return multiply(parts)

    def _connected(self, indices: Indices, term: Monomial) -> Poly:
        spend(10)
        if not term:
            return indices[0].arg
        steps = self._unrolled, self._contracted, self._merged, self._cancelled, self._counted
        for step in (*steps, self._one_sided, self._inverted):
            if (result := step(indices, term)) is not None:
                return result
        return self._closed(indices, term)

    def _at(self, indices: Indices, body: Poly, index: Atom, value: Poly, weight: Poly = ONE) -> Poly:
        rest = tuple(each for each in indices if each != index)
        return self.total(rest, weight * self.rebuild(body, {index: value})) if weight else ZERO

    def _unrolled(self, indices: Indices, term: Monomial) -> Poly | None:
        for index in indices:
            if (size := index.arg.number) is not None and size <= MAX_UNROLLED:
                return add(self._at(indices, single(term), index, constant(n)) for n in range(int(size)))
        return None

    def within(self, value: Poly, size: Poly) -> Poly:
        return self.test(value, NONNEGATIVE) * self.test(size - value, POSITIVE)

    def _contracted(self, indices: Indices, term: Monomial) -> Poly | None:
        options = []
        for delta in (atom for atom, _ in term if atom.kind is Kind.ZERO and atom.arg.whole):
            for index in indices:
                parts = delta.arg.linear_in(index)
                if parts and parts[0].number in (1, -1):
                    value = -parts[0] * parts[1]
                    options.append((delta, index, value, self.within(value, index.arg)))
        if not options:
            return None
        delta, index, value, weight = min(options, key=lambda option: len(option[3].atoms))
        return self._at(indices, single(factor for factor in term if factor[0] != delta), index, value, weight)

    def _merged(self, indices: Indices, term: Monomial) -> Poly | None:
        for atom, exponent in term:
            if atom.kind is Kind.SUM and exponent.denominator == 1 and exponent > 0:
                inner, body = self.opened(atom, taken=single(term).free)
                return self.total(indices + inner, monomial({**dict(term), atom: exponent - 1}) * body)
        return None

    def _cancelled(self, indices: Indices, term: Monomial) -> Poly | None:
        """Take an inner sum first if it meets itself in a denominator: `sum(n, c, e[n, c] / sum(j, e[n, j]))`."""
        near = [atom.arg if atom.kind in (Kind.GROUP, Kind.ZERO) else atom.poly for atom, _ in term]
        near += [law.poly for law in self.equations] + [atom.poly for atom in self.rules]
        sums = [atom for poly in near for atom in poly.atoms if atom.kind is Kind.SUM]
        for length in sorted({len(atom.bound) for atom in sums if len(atom.bound) < len(indices)}):
            for inner in combinations(indices, length):
                factors = tuple(factor for factor in term if not factor[0].free.isdisjoint(inner))
                shapes = sorted(atom.shape for atom, _ in factors)
                if not any(shapes == sorted(each.shape for each in atom.arg.atoms) for atom in sums):
                    continue
                outer = tuple(index for index in indices if index not in inner)
                value, rest = self._separated(inner, factors), single(f for f in term if f not in factors)
                whole = value * rest
                gone = not any(atom.kind is Kind.SUM for atom in value.atoms)
                if gone or value.atoms & rest.atoms or reduced(whole, frozenset(outer)) != whole:
                    return self.total(outer, whole)
        return None

    def _counted(self, indices: Indices, term: Monomial) -> Poly | None:
        """A power of the index, perhaps from some point on."""
        for index in indices:
            others = [atom for atom, _ in term if index in atom.free and atom != index]
            degree = dict(term).get(index, 0)
            if len(others) > 1 or degree.denominator != 1 or degree < 0:
                continue
            start, end = ZERO, index.arg
            if others:
                parts = others[0].arg.linear_in(index) if others[0].kind is Kind.POSITIVE else None
                if not parts or parts[0].number not in (1, -1) or not parts[1].whole:
                    continue
                rising = parts[0].number == 1
                edge = self.minimum(self.maximum(1 - parts[1] if rising else parts[1], ZERO), end)
                start, end = (edge, end) if rising else (start, edge)
            value = _power_sum(int(degree), end) - _power_sum(int(degree), start)
            rest = single(factor for factor in term if index not in factor[0].free)
            return self.total(tuple(each for each in indices if each != index), rest * value)
        return None

    def _one_sided(self, indices: Indices, term: Monomial) -> Poly | None:
        """Of two bounds on one index, only one binds at a time. A sum between them is a difference of two."""
        (index, *others), tests = indices, [atom for atom, _ in term if atom.kind is Kind.POSITIVE and atom.arg.whole]
        lines = [line for test in tests if (line := test.arg.linear_in(index)) and line[0].number in (1, -1)]
        if others or len(tests) != 2 or len(lines) != 2:
            return None
        rest = single(factor for factor in term if factor[0] not in tests)
        (a, b), same_way = tests, lines[0][0] == lines[1][0]
        if same_way:
            is_looser = self.test(a.arg - b.arg, POSITIVE)
            return self.total(indices, rest * (a.poly + is_looser * (b.poly - a.poly)))
        # If the arguments add up to more than zero, one of them is positive. Otherwise, not both are.
        return self.test(a.arg + b.arg, POSITIVE) * self.total(indices, rest * (a.poly + b.poly - 1))

    def _inverted(self, indices: Indices, term: Monomial) -> Poly | None:
        return matrices.times_inverse(self, indices, term)

    def _closed(self, indices: Indices, term: Monomial) -> Poly:
        def tests(term: Monomial) -> int:
            return sum(atom.kind is Kind.POSITIVE for atom, _ in term)

        bound, order, body = self._named(indices, single(term))
        back = {new: old.poly for new, old in zip(bound, order, strict=True)}
        parts = []
        for each, c in body.terms.items():
            # Renaming can turn [i > j] into 1 - [j > i] - [j == i], whose simpler terms are summed afresh.
            if tests(each) < tests(term):
                parts.append(self.total(indices, self.rebuild(single(each), back)) * c)
            else:
                inside = single(factor for factor in each if not factor[0].free.isdisjoint(bound))
                outside = single(factor for factor in each if factor[0].free.isdisjoint(bound))
                parts.append(outside * self.atom(Kind.SUM, inside, bound=bound) * c)
        return add(parts)

    def _named(self, indices: Indices, body: Poly) -> tuple[Indices, Indices, Poly]:
        """Canonical indices, those that they stand for, and the body in terms of them."""

        def places(index: Atom, atom: Atom) -> list[bool]:
            found = [index in arg.free for arg in atom.args]
            # Which subscript of a symmetric inverse comes first depends on the names.
            return sorted(found) if atom.kind is Kind.INVERSE else found

        def role(index: Atom) -> tuple[object, ...]:
            uses = [
                (atom.shape, exponent, places(index, atom))
                for term in body.terms
                for atom, exponent in term
                if index in atom.free
            ]
            return sorted(index.arg.terms.items()), sorted(uses)

        ordered = sorted(indices, key=role)
        bound = self.binders(ordered, body)
        alike = [permutations(list(group)) for _, group in groupby(ordered, key=role)]
        namings = []
        for choice in islice(product(*(islice(each, MAX_NAMINGS) for each in alike)), MAX_NAMINGS):
            order = tuple(index for group in choice for index in group)
            namings.append((order, self.rebuild(body, {old: new.poly for old, new in zip(order, bound, strict=True)})))
        order, renamed = min(namings, key=lambda naming: (len(naming[1].terms), sorted(naming[1].terms.items())))
        return bound, order, renamed

    def binders(self, indices: Sequence[Atom], body: Poly) -> Indices:
        """The canonical indices for a reduction of `body`."""
        taken = {index.name.partition(".")[0] for index in body.free}
        level = next(n for n in count(max((atom.level for atom in body.atoms), default=0)) if f"#{n}" not in taken)
        return tuple(self.table.atom(Kind.INDEX, old.arg, name=f"#{level}.{n}") for n, old in enumerate(indices))

    def product(self, indices: Indices, body: Poly) -> Poly:
        """The product of `body`: one if a size is not positive."""
        for index in sorted(indices, key=lambda index: sorted(index.arg.terms.items()), reverse=True):
            body = by_cases(body, partial(self._product, index), (index,))
        return body

    def _product(self, index: Atom, body: Poly) -> Poly:
        size, body = index.arg, reduced(body, frozenset([index]))
        if body == ONE:
            return ONE
        if size.number is not None and size.number <= MAX_UNROLLED:
            return multiply(self.rebuild(body, {index: constant(n)}) for n in range(int(size.number)))
        if self.test(body, POSITIVE) == ONE:
            return self.exp(self.test(size, NONNEGATIVE) * self.total((index,), self.log(body)))
        if index not in body.free:
            return self.raised(body, self.maximum(size, ZERO))
        bound, _, body = self._named((index,), body)
        return self.atom(Kind.PRODUCT, body, bound=bound)

    def _log_of_factor(self, factor: Poly) -> Poly:
        if (atom := factor.atom) is None or atom.kind is not Kind.PRODUCT:
            return super()._log_of_factor(factor)
        indices, body = self.opened(atom)  # No factor of it is zero.
        return self.test(indices[0].arg, NONNEGATIVE) * self.total(indices, self.log(body))

    def largest(self, indices: Indices, body: Poly) -> Poly:
        """The maximum of `body`. The sizes must be positive."""
        body = reduced(body, frozenset(indices))
        indices = tuple(index for index in indices if index in body.free)
        if not indices:
            return body
        for index in indices:
            if (size := index.arg.number) is not None and 0 < size <= 2:
                ends = (self.rebuild(body, {index: constant(n)}) for n in (0, size - 1))
                return self.largest(tuple(each for each in indices if each != index), self.maximum(*ends))
        varying = Poly({term: c for term, c in body.terms.items() if not single(term).free.isdisjoint(indices)})
        if varying != body:
            return body - varying + self.largest(indices, varying)
        for factor, exponent in without_content(body)[0].items():
            if factor.free.isdisjoint(indices) and self.signs(factor.poly) == POSITIVE and exponent:
                return monomial({factor: exponent}) * self.largest(indices, body * monomial({factor: -exponent}))
        scale = max(max(c, -c) for c in body.terms.values())
        body = body * ratio(1, scale)
        if (atom := body.atom) is not None and atom.kind is Kind.AMAX:
            inner, inside = self.opened(atom, taken=body.free)
            return self.largest(indices + inner, inside) * scale
        if atom is not None and atom.kind is Kind.EXP:
            return self.exp(self.largest(indices, atom.arg)) * scale
        bound, _, body = self._named(indices, body)
        return self.atom(Kind.AMAX, body, bound=bound) * scale


def _power_sum(degree: int, end: Poly) -> Poly:
    """The sum of `i^degree` for `i` below `end`, by Bernoulli's polynomials."""
    x = sympy.Dummy()
    terms = sympy.Poly(sympy.bernoulli(degree + 1, x), x).terms()
    return add(end**n * ratio(int(c.p), int(c.q) * (degree + 1)) for (n,), c in terms if n)
