"""Showing that a normal form is zero where it has recurrences or running totals: by unfolding, and by induction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from .budget import OutOfSteps, budget, spend, steps_left
from .decide import MAX_DEPTH, Case
from .knowledge import Contradiction
from .linear import NONNEGATIVE, NULL, POSITIVE, Fact, Signs
from .polynomials import ZERO, Atom, Kind, Poly, add, multiply, ratio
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
        # Most claims need a step or two, and no tactic.
        plain, forms = replace(self.case, depth=MAX_DEPTH), list[Poly]()
        for form in _within_share(self.unfolder.forms(poly)):
            if plain.within(steps_left() // (4 * SHARE), form):
                return True
            forms.append(form)
        if self.case.depth >= MAX_DEPTH:
            return False
        solved = list(_within_share(self.unfolder.solved(poly)))
        return any(self.case.within(steps_left() // SHARE, form) for form in (*forms[:1], *solved, *forms[1:3]))

    def may_need_induction(self, poly: Poly) -> bool:
        running = {atom for atom in poly.inside if atom.bound and _is_running(atom)}
        is_nested = any(
            atom.kind is Kind.PRODUCT or not running.isdisjoint(atom.inside) for atom in poly.inside - running
        )
        return bool(self.unfolder.states_in(poly)) or bool(running and is_nested)

    def by_induction(self, poly: Poly) -> bool:
        """True only if `poly` is zero for all values of its indices. The case must say nothing of those."""
        states = self.unfolder.states_in(poly)
        for state in (atom for atom in states if atom in poly.atoms):
            if (step := self._given_earlier_steps(poly, state)) is not None and self._holds(step):
                return True
        recurrences = [self.unfolder.theory.states[atom.name] for atom in states]
        stepped = [
            (index, recurrence.direction)
            for atom, recurrence in zip(states, recurrences, strict=True)
            for index in sorted(atom.args[recurrence.axes[atom.name]].free & poly.free)
        ]
        tested = [atom for atom in sorted(poly.inside) if atom.kind is Kind.POSITIVE and not atom.free <= poly.free]
        stepped += [
            (index, direction) for atom in tested for index in sorted(atom.free & poly.free) for direction in (1, -1)
        ]
        if any(self._along(poly, index, direction) for index, direction in dict.fromkeys(stepped)):
            return True
        sizes = (index.arg for atom in sorted(poly.inside) for index in atom.bound if atom.free <= poly.free)
        return any(self._on_size(poly, size) for size in dict.fromkeys(sizes))

    def _holds(self, poly: Poly, *facts: Fact) -> bool:
        try:
            algebra = reduce(
                lambda case, fact: case.given(Fact(case.rebuild(fact.poly), fact.signs)), facts, self.algebra
            )
        except Contradiction:
            return True
        return replace(self.case, algebra=algebra).within(steps_left() // SHARE, algebra.rebuild(poly))

    def _stepped(self, poly: Poly, direction: int) -> Poly:
        recurrences = (each for each in self.unfolder.recurrences_in(poly) if each.direction == direction)
        return reduce(self.unfolder.stepped, recurrences, poly)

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
            entry, claimed = (
                algebra.entry(name, subscripts),
                algebra.rebuild(value, dict(zip(own, subscripts, strict=True))),
            )
            return entry + multiply([is_earlier, *on_axes]) * (claimed - entry)

        return replaced(algebra, self._stepped(poly, recurrence.direction), [state.name], supposed)

    def _along(self, poly: Poly, index: Atom, direction: int) -> bool:
        """At the first value of one index, and at each other if at the one before. The other indices stay fixed."""
        passed = index.poly if direction > 0 else self.algebra.rebuild(index.arg) - 1 - index.poly
        now, before = self._stepped(poly, direction), self.algebra.rebuild(poly, {index: index.poly - direction})
        return self._holds(now, Fact(passed, NULL)) and self._follows(now, before, Fact(passed, POSITIVE))

    def _on_size(self, poly: Poly, size: Poly) -> bool:
        """The outermost sums and products over a size gain one term after another, until they are those of `poly`."""
        algebra = self.algebra
        if algebra.signs(size) != POSITIVE:
            return False
        last = algebra.table.atom(Kind.INDEX, size, name=f"${len(algebra.table)}")
        now, before = (self._stepped(self._cut(poly, last, NONNEGATIVE), 1), self._cut(poly, last, POSITIVE))
        return self._holds(now, Fact(last.poly, NULL)) and self._follows(now, before, Fact(last.poly, POSITIVE))

    def _follows(self, now: Poly, before: Poly, fact: Fact) -> bool:
        return self._holds(now - before, fact) or self._holds(now, fact, Fact(before, NULL))

    def _cut(self, poly: Poly, last: Atom, kept: Signs) -> Poly:
        """A term is kept if `last` less its index has one of these signs. So is step `last` for the final step."""
        algebra = self.algebra

        def of_atom(atom: Atom) -> Poly:
            if atom.kind is Kind.ENTRY and atom.name in self.unfolder.theory.states:
                end = last.poly - (0 not in kept)
                return algebra.entry(atom.name, [end if arg == last.arg - 1 else arg for arg in atom.args])
            if not atom.bound:
                is_leaf = atom.kind is Kind.INDEX
                return (
                    atom.poly if is_leaf else algebra.applied(atom, [self._cut(arg, last, kept) for arg in atom.args])
                )
            if atom.kind not in (Kind.SUM, Kind.PRODUCT):
                return atom.poly
            indices, body = algebra.opened(atom)
            weight = multiply(algebra.test(last.poly - index.poly, kept) for index in indices if index.arg == last.arg)
            idle = ZERO + int(atom.kind is Kind.PRODUCT)
            return algebra.bound_like(atom, indices, idle + weight * (body - idle))

        return add(multiply(algebra.power(of_atom(a), e) for a, e in term) * c for term, c in poly.terms.items())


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
