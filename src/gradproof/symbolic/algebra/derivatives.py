"""The derivatives that `diff` stands for."""

from copy import copy

import sympy
from sympy import Expr, S

from ..formula import Definition
from ..indices import entry_limits, free_indices, fresh_index, symbol_names, unshadowed
from ..nodes import Diff, Element, Expect, Index, compare, element, evaluated, parts_of
from ..recurrence import Recurrence
from ..slopes import paths
from ..sums import Guard, guarded, product, total
from .budget import Unsupported, spend
from .theory import Theory

STEPS_PER_SYMPY_TERM = 150
"""Building a term with SymPy takes about as long as this many steps of the algebra."""


class Derivatives:
    """Writes out `diff`. Each proof has its own, so that the steps it is charged do not depend on earlier proofs."""

    def __init__(self, theory: Theory) -> None:
        self.theory = copy(theory)
        """It gains a recurrence for each that a derivative passes through."""
        self.stays: dict[str, bool] = {}
        """For the states that were asked about: whether no step reads off an axis."""
        self._found: dict[tuple[Expr, Element], Expr] = {}
        self._begun: set[str] = set()

    def expanded(self, expr: Expr) -> Expr:
        """`expr` with no `diff` in it."""
        if not expr.has(Diff):
            return expr
        args = [self.expanded(arg) for arg in expr.args]
        return self.total(*map(evaluated, args)) if isinstance(expr, Diff) else expr.func(*args)

    def total(self, expr: Expr, target: Element) -> Expr:
        """The declared derivative in one entry, through every definition that depends on it."""
        if (expr, target) not in self._found:
            self._found[expr, target] = self._chained(expr, target)
        return self._found[expr, target]

    def _chained(self, expr: Expr, target: Element) -> Expr:
        theory = self.theory
        if any(target.name in theory.sources(each) for each in expr.atoms(Expect)):
            raise Unsupported("diff of an expectation is ambiguous: write expect(diff(...)), or the closed form")
        names = {entry.name for entry in expr.atoms(Element) if target.name in theory.sources(entry)}
        scope = {index.name for index in free_indices(expr) | free_indices(target)}
        terms = []
        for path in paths(expr, names, scope):
            routes = []
            if path.entry.name == target.name:
                routes.append((path.deltas(target), self._limits(target)))
            definition = theory.formula.defined.get(path.entry.name)
            if definition is not None and path.entry.name in theory.states:
                routes.append((self._tangent(path.entry, target), self._limits(path.entry) + self._limits(target)))
            elif definition is not None and target.name in theory.sources(definition.body):
                routes.append((self.total(definition.body_at(path.entry.subscripts), target), self._limits(path.entry)))
            for inner, limits in routes:
                for term in sympy.Add.make_args(inner):
                    spend(STEPS_PER_SYMPY_TERM)
                    summand = guarded((*path.guards, *limits), product(path.slope, term))
                    terms.append(unshadowed(total(path.bound, summand), scope))
        return sympy.Add(*terms)

    def _limits(self, entry: Element) -> list[Guard]:
        """Off its axis an entry has no gradient, and passes none."""
        return [Guard(test, True) for test in entry_limits(entry, self.theory.formula.arrays[entry.name].sizes)]

    def _tangent(self, state: Element, target: Element) -> Expr:
        """The derivative of a state's body. It is a state too, with the target's subscripts after its own."""
        theory, recurrence = self.theory, self.theory.states[state.name]
        name = _tangent_name(state.name, target)
        if name not in self._begun:
            own = [each for each in recurrence.definitions if each.name in theory.states]
            axes = {_tangent_name(each.name, target): recurrence.axes[each.name] for each in own}
            self._begun |= axes.keys()
            try:
                definitions = tuple(self._tangent_definition(each, recurrence, target) for each in own)
            except BaseException:  # Out of steps. The search goes on, and must not meet a name that was never defined.
                self._begun -= axes.keys()
                self._found.clear()
                raise
            theory.add(Recurrence(definitions, axes, recurrence.direction))
        return element(name, state.subscripts + target.subscripts)

    def _tangent_definition(self, state: Definition, recurrence: Recurrence, target: Element) -> Definition:
        indices: list[Index] = []
        for size in self.theory.formula.arrays[target.name].sizes:
            indices.append(
                fresh_index(size, self.theory.formula.names | symbol_names(state.head, state.body, *indices))
            )
        body = self.total(state.body, element(target.name, tuple(indices)))
        if target.name in recurrence.axes:  # No step depends on a later one, and no entry on its own array's step.
            steps = (recurrence.step_of(state) - indices[recurrence.axes[target.name]]) * recurrence.direction
            body = guarded([Guard(compare(steps, ">" if target.name == state.name else ">=", S.Zero), True)], body)
        else:
            for axis, index in enumerate(indices):
                own = [(each.body, recurrence.step_of(each)) for each in recurrence.definitions]
                if all(self._reads_at(*each, target.name, axis, recurrence) for each in own):
                    steps = (recurrence.step_of(state) - index) * recurrence.direction
                    body = guarded([Guard(compare(steps, ">=", S.Zero), True)], body)
        return Definition(_tangent_name(state.name, target), (*state.indices, *indices), body)

    def _reads_at(self, expr: Expr, step: Index, target: str, axis: int, recurrence: Recurrence) -> bool:
        """Whether, but for earlier steps, `expr` reads the target only with its own step on that axis."""
        theory = self.theory

        def is_at_step(entry: Element) -> bool:
            spend(5)
            if entry.name in recurrence.axes or target not in theory.sources(entry):
                return True
            if entry.name in theory.states:
                return False
            if entry.name == target:
                return bool(entry.subscripts[axis] == step)
            return self._reads_at(
                theory.formula.defined[entry.name].body_at(entry.subscripts), step, target, axis, recurrence
            )

        return all(map(is_at_step, sorted(parts_of(unshadowed(expr, [step.name]), Element), key=Element.sort_key)))


def _tangent_name(state: str, target: Element) -> str:
    return f"(d{state}/d{target.name})"
