"""Showing that a normal form is zero where it has recurrences or running totals: by unfolding, and by induction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, islice

from .budget import OutOfSteps, budget, spend, steps_left
from .decide import MAX_DEPTH, Case
from .knowledge import Contradiction
from .linear import NONNEGATIVE, NULL, POSITIVE, Fact
from .polynomials import Atom, Kind, Poly, add, multiply, ratio
from .translate import Translator
from .unfolding import Unfolder, replaced

SHARE = 4
"""One try gets this part of the steps that are left."""


class Steps:
    def __init__(self, case: Case, translator: Translator) -> None:
        self.case, self.algebra, self.unfolder = case, case.algebra, Unfolder(translator)

    def vanishes(self, poly: Poly) -> bool:
        """True only if `poly` is zero throughout the case."""
        if not self.unfolder.states_in(poly):
            return self.case.vanishes(poly)
        forms = _within_share(self.unfolder.forms(poly))
        if self.case.depth < MAX_DEPTH:  # Tactics are slow, so they get only the likeliest forms.
            forms = chain(islice(forms, 1), _within_share(self.unfolder.solved(poly)), islice(forms, 3))
        return any(self.case.within(steps_left() // SHARE, form) for form in forms)

    def may_need_induction(self, poly: Poly) -> bool:
        running = {atom for atom in poly.inside if atom.bound and _is_running(atom)}
        is_nested = any(
            atom.kind is Kind.PRODUCT or not running.isdisjoint(atom.inside) for atom in poly.inside - running
        )
        return bool(self.unfolder.states_in(poly)) or bool(running and is_nested)

    def by_induction(self, poly: Poly) -> bool:
        """True only if `poly` is zero for all values of its indices. The case must say nothing of those."""
        states = [(atom, self.unfolder.theory.states[atom.name]) for atom in self.unfolder.states_in(poly)]
        stepped = [
            (index, recurrence.direction)
            for atom, recurrence in states
            for index in sorted(atom.args[recurrence.axes[atom.name]].free & poly.free)
        ]
        tested = [atom for atom in sorted(poly.inside) if atom.kind is Kind.POSITIVE and not atom.free <= poly.free]
        stepped += [(index, way) for atom in tested for index in sorted(atom.free & poly.free) for way in (1, -1)]
        if self._on_steps(poly, list(dict.fromkeys(stepped))):
            return True
        sizes = (index.arg for atom in sorted(poly.inside) for index in atom.bound if atom.free <= poly.free)
        for size in dict.fromkeys(size for size in sizes if self.algebra.signs(size) == POSITIVE):
            last = self.algebra.table.atom(Kind.INDEX, size, name=f"${len(self.algebra.table)}")
            if any(self._on_steps(each, [(last, 1)]) for each in self._generalised(poly, last)):
                return True
        return False

    def _on_steps(self, poly: Poly, ways: list[tuple[Atom, int]]) -> bool:
        """Each way is an index, and the direction in which to go through its values. The others stay fixed."""
        earlier = {way: self.algebra.rebuild(poly, {way[0]: way[0].poly - way[1]}) for way in ways}
        if any(self._holds_past_first(poly, way, poly - before) for way, before in earlier.items()):
            return True
        for state in (atom for atom in self.unfolder.states_in(poly) if atom in poly.atoms):
            if (step := self._given_earlier_steps(poly, state)) is not None and self._holds(step):
                return True
        return any(self._holds_past_first(poly, way, poly, Fact(before, NULL)) for way, before in earlier.items())

    def _holds_past_first(self, poly: Poly, way: tuple[Atom, int], step: Poly, *given: Fact) -> bool:
        """Whether `poly` is zero at the first value of an index, and `step` at all others."""
        index, direction = way
        passed = index.poly if direction > 0 else self.algebra.rebuild(index.arg) - 1 - index.poly
        return self._holds(poly, Fact(passed, NULL)) and self._holds(step, Fact(passed, POSITIVE), *given)

    def _holds(self, poly: Poly, *facts: Fact) -> bool:
        algebra = self.algebra
        try:
            with budget(steps_left() // SHARE):
                for fact in facts:
                    algebra = algebra.given(Fact(algebra.rebuild(fact.poly), fact.signs))
                translator = Translator(self.unfolder.translator.derivatives, algebra)
                return Steps(replace(self.case, algebra=algebra), translator).vanishes(algebra.rebuild(poly))
        except Contradiction:
            return True
        except OutOfSteps:
            spend(0)
            return False

    def _given_earlier_steps(self, poly: Poly, state: Atom) -> Poly | None:
        """If the claim gives the value of a state: one step of it, with that value for the state at earlier steps."""
        algebra, recurrence = self.algebra, self.unfolder.theory.states[state.name]
        own = [index for arg in state.args if (index := arg.atom) is not None and index.kind is Kind.INDEX]
        parts = poly.linear_in(state)
        if len(set(own)) < len(state.args) or parts is None or not (slope := parts[0].number):
            return None
        value, axis = parts[1] * ratio(-1, slope), recurrence.axes[state.name]

        def supposed(name: str, subscripts: Sequence[Poly]) -> Poly:
            is_earlier = algebra.test((own[axis].poly - subscripts[axis]) * recurrence.direction, POSITIVE)
            on_axes = (algebra.within(each, index.arg) for each, index in zip(subscripts, own, strict=True))
            entry = algebra.entry(name, subscripts)
            claimed = algebra.rebuild(value, dict(zip(own, subscripts, strict=True)))
            return entry + multiply([is_earlier, *on_axes]) * (claimed - entry)

        alike = (each for each in self.unfolder.recurrences_in(poly) if each.direction == recurrence.direction)
        return replaced(algebra, reduce(self.unfolder.stepped, alike, poly), [state.name], supposed)

    def _generalised(self, poly: Poly, last: Atom) -> list[Poly]:
        """Statements about an index that are `poly` at its greatest value: the outermost sums end there."""
        algebra, size = self.algebra, last.arg

        def of_poly(poly: Poly, count: Poly) -> Poly:
            return add(
                multiply(algebra.power(of_atom(atom, count), exponent) for atom, exponent in term) * c
                for term, c in poly.terms.items()
            )

        def of_atom(atom: Atom, count: Poly) -> Poly:
            if atom.kind is Kind.ENTRY:
                return algebra.entry(atom.name, [last.poly if arg == size - 1 else arg for arg in atom.args])
            if atom.kind in (Kind.SUM, Kind.PRODUCT):
                indices, body = algebra.opened(atom)
                kept = multiply(algebra.test(last.poly - i.poly, NONNEGATIVE) for i in indices if i.arg == size)
                idle = int(atom.kind is Kind.PRODUCT)
                return algebra.bound_like(atom, indices, kept * (body - idle) + idle)
            if atom.bound or atom.kind is Kind.INDEX or not atom.args:
                return count if atom.poly == size else atom.poly
            return algebra.applied(atom, [of_poly(arg, count) for arg in atom.args])

        return list(dict.fromkeys(of_poly(poly, count) for count in (last.poly + 1, size)))


def has_running_totals(poly: Poly) -> bool:
    return any(atom.bound and _is_running(atom) for atom in poly.inside)


def _is_running(reduction: Atom) -> bool:
    return any(
        atom.kind is Kind.POSITIVE and atom.arg.whole and atom.free & {*reduction.bound} for atom in reduction.arg.atoms
    )


def _within_share(forms: Iterator[Poly]) -> Iterator[Poly]:
    """For as long as each takes no more than a share of the steps."""
    try:
        while True:
            with budget(steps_left() // SHARE):
                form = next(forms, None)
            if form is None:
                return
            yield form
    except OutOfSteps:
        spend(0)
