"""The states of recurrences, written in terms of earlier steps or of none."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from ..recurrence import Recurrence
from .budget import spend
from .knowledge import Contradiction
from .linear import NONNEGATIVE, POSITIVE, Fact
from .polynomials import ONE, ZERO, Atom, Kind, Number, Poly, add, multiply
from .reductions import Algebra
from .translate import Translator

MAX_FORMS = 12

Change = Callable[[str, Sequence[Poly]], Poly | None]
"""What to write for an entry of an array, or None to keep it."""

Position = tuple[Poly | None, Number]
"""A step as what it is counted from, or None if a sum binds that, and how much later it is."""


def _position(recurrence: Recurrence, name: str, subscripts: Sequence[Poly]) -> Position:
    step = subscripts[recurrence.axes[name]]
    offset = step.terms.get((), 0)
    is_summed = any(index.name[0] in "#~" for index in step.free)
    return None if is_summed else step - offset, offset * recurrence.direction


def replaced(algebra: Algebra, poly: Poly, names: Collection[str], change: Change) -> Poly:
    """`poly` with entries of the named arrays changed, under sums too."""
    found: dict[Atom, Poly] = {}

    def of_poly(poly: Poly) -> Poly:
        return add(
            multiply(algebra.power(of_atom(atom), exponent) for atom, exponent in term) * c
            for term, c in poly.terms.items()
        )

    def of_atom(atom: Atom) -> Poly:
        if atom not in found:
            spend(4)
            if not any(each.kind is Kind.ENTRY and each.name in names for each in atom.inside):
                found[atom] = atom.arg if atom.kind is Kind.GROUP else atom.poly
            elif atom.bound:
                indices, body = algebra.opened(atom)
                found[atom] = algebra.bound_like(atom, indices, of_poly(body))
            else:
                args = [of_poly(arg) for arg in atom.args]
                value = change(atom.name, args) if atom.kind is Kind.ENTRY and atom.name in names else None
                found[atom] = algebra.applied(atom, args) if value is None else value
        return found[atom]

    return of_poly(poly)


class Unfolder:
    def __init__(self, translator: Translator) -> None:
        self.translator, self.algebra, self.theory = translator, translator.algebra, translator.theory

    def states_in(self, poly: Poly) -> list[Atom]:
        """The entries that can be unfolded. Those of the last recurrence come first."""
        order = {name: -n for n, name in enumerate(self.theory.formula.defined) if name in self.theory.states}
        entries = (atom for atom in poly.inside if atom.kind is Kind.ENTRY and atom.name in order) if order else ()
        return sorted(entries, key=lambda atom: (order[atom.name], atom))

    def recurrences_in(self, poly: Poly) -> list[Recurrence]:
        found = (self.theory.states[atom.name] for atom in self.states_in(poly))
        return list({id(each): each for each in found}.values())

    def forms(self, poly: Poly) -> Iterator[Poly]:
        """`poly`, and then what it becomes as steps are unfolded. The smallest form so far is taken further."""
        yield poly
        waiting, seen = [poly], {poly}
        while waiting:
            waiting.remove(smallest := min(waiting, key=lambda form: len(form.inside)))
            for recurrence in self.recurrences_in(smallest):
                positions = self._positions(smallest, recurrence)
                # One between two others may be all that is needed: h[t], where the claim has tanh(z[t]) and h[t + 1].
                between = [{(base, n)} for base, n in positions if {(base, n - 1), (base, n + 1)} <= {*positions}]
                for chosen in (dict(positions).items(), *between):
                    if len(seen) >= MAX_FORMS:
                        return
                    if (form := self._unfolded(smallest, recurrence, chosen)) not in seen:
                        yield form
                        seen.add(form)
                        waiting.append(form)

    def stepped(self, poly: Poly, recurrence: Recurrence) -> Poly:
        """With the latest step of a recurrence written out: t, and not t - 1. Steps t and s are each the latest."""
        return self._unfolded(poly, recurrence, dict(self._positions(poly, recurrence)).items())

    def _positions(self, poly: Poly, recurrence: Recurrence) -> list[Position]:
        """The earliest first."""
        entries = (atom for atom in self.states_in(poly) if atom.name in recurrence.axes)
        found = dict.fromkeys(_position(recurrence, atom.name, atom.args) for atom in entries)
        return sorted(found, key=lambda position: position[1])

    def _unfolded(self, poly: Poly, recurrence: Recurrence, chosen: Collection[Position]) -> Poly:
        def change(name: str, subscripts: Sequence[Poly]) -> Poly | None:
            if _position(recurrence, name, subscripts) not in chosen:
                return None
            body = self.translator.unfolded(self.theory.formula.defined[name], subscripts)
            return replaced(self.algebra, body, names, change)  # h[t] may read c[t]

        names = recurrence.axes.keys() & self.theory.states.keys() & self.theory.formula.defined.keys()
        return replaced(self.algebra, poly, names, change)

    def solved(self, poly: Poly) -> Iterator[Poly]:
        """`poly` with one linear state after another written as a sum over the steps."""
        tried: set[str] = set()
        while name := next((atom.name for atom in self.states_in(poly) if atom.name not in tried), None):
            tried.add(name)
            if (change := self._solution(name)) is not None:
                yield (poly := replaced(self.algebra, poly, [name], change))

    def _solution(self, name: str) -> Change | None:
        """If h[t] = a[t] * h[t - 1] + b[t], and a is zero at the first step."""
        algebra, definition, recurrence = self.algebra, self.theory.formula.defined[name], self.theory.states[name]
        variables = self.translator.variables(definition.indices, "@step ")
        own, axis = [variables[index] for index in definition.indices], recurrence.axes[name]
        (t,) = own[axis].atoms
        earlier = algebra.entry(name, [each - recurrence.direction * (n == axis) for n, each in enumerate(own)]).atom
        parts = earlier and self.translator.unfolded(definition, own).linear_in(earlier)
        if not parts or any(atom.name in recurrence.axes for part in parts for atom in self.states_in(part)):
            return None
        first = ZERO if recurrence.direction > 0 else t.arg - 1
        if algebra.rebuild(parts[0], {t: first}):
            return None
        try:
            decay = algebra.given(Fact((t.poly - first) * recurrence.direction, POSITIVE)).rebuild(parts[0])
        except Contradiction:
            return None
        return partial(self._summed, [index for each in own for index in each.atoms], axis, decay, parts[1])

    def _summed(
        self, own: list[Atom], axis: int, decay: Poly, gain: Poly, name: str, subscripts: Sequence[Poly]
    ) -> Poly:
        """The sum over the steps s up to t of b[s], times the product of a[r] over the steps r after s up to t."""
        algebra, direction, t = self.algebra, self.theory.states[name].direction, subscripts[axis]
        s, r = algebra.spare([own[axis].arg] * 2, [index for each in subscripts for index in each.free])

        def at(poly: Poly, step: Poly) -> Poly:
            return algebra.rebuild(poly, dict(zip(own, subscripts, strict=True)) | {own[axis]: step})

        def is_past(step: Poly) -> Poly:
            return algebra.test((t - step) * direction, NONNEGATIVE)

        # A gradient decays by a[r + 1]. A claim counts that by its own subscript, which is on the axis too.
        is_ahead = any(own[axis].poly - direction in atom.args for atom in decay.inside if atom.kind is Kind.ENTRY)
        step = r.poly + direction * is_ahead
        between = is_past(step) * algebra.test((step - s.poly) * direction, POSITIVE)
        decayed = algebra.product((r,), 1 + between * (at(decay, step) - 1))
        value = algebra.total((s,), is_past(s.poly) * at(gain, s.poly) * decayed)
        inside = multiply(algebra.within(each, index.arg) for each, index in zip(subscripts, own, strict=True))
        return value if inside == ONE else inside * value + (1 - inside) * algebra.entry(f"{name}!", subscripts)
