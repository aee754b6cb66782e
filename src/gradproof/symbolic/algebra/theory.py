"""A formula with all that a claim may name: its gradients, and the derivatives that `diff` stands for."""

from copy import copy
from dataclasses import replace
from functools import lru_cache

import sympy
from sympy import Expr

from ..formula import Argument, Formula, as_written
from ..indices import entry_limits, free_indices, unshadowed
from ..nodes import Diff, Element, Expect, Index, evaluated, names_in
from ..reverse import reverse
from ..slopes import paths
from ..sums import Guard, guarded, product, total
from ..workload import workload
from .budget import Unsupported, spend

STEPS_PER_SYMPY_TERM = 150
"""Building a term with SymPy takes about as long as this many steps of the algebra."""
MAX_WRITTEN_OUT = 20
"""An expression that rests on more definitions than this is first tried with only the nearest levels of them."""
NEAR_LEVELS = 2


class Theory:
    def __init__(self, formula: Formula) -> None:
        self.forward = formula
        self.workload = workload(formula)
        self.gradient = reverse(formula)
        self.formula = self.gradient.formula
        """The forward definitions, then the gradients."""
        self.noise = frozenset(argument.name for argument in formula.arguments if argument.kind == "noise")
        self._sources: dict[str, frozenset[str]] = {}
        self._straying: set[str] = set()
        for definition in self.formula.definitions:
            self._sources[definition.name] = self.sources(as_written(definition))
            if self.may_stray(as_written(definition)):
                self._straying.add(definition.name)

    def sources(self, expr: Expr) -> frozenset[str]:
        """The arrays that `expr` reads, directly or through definitions."""
        names = names_in(expr)
        return frozenset(names).union(*(self._sources.get(name, ()) for name in names))

    def may_stray(self, expr: Expr) -> bool:
        """Whether `expr` reads, directly or through definitions, at any subscript but an index of that axis."""
        if expr.has(Diff) or not self._straying.isdisjoint(names_in(expr)):
            return True
        return not all(
            isinstance(at, Index) and at.size == size
            for entry in expr.atoms(Element)
            for at, size in zip(entry.subscripts, self.formula.arrays[entry.name].sizes, strict=True)
        )

    def is_noisy(self, expr: Expr) -> bool:
        return not self.noise.isdisjoint(self.sources(expr))

    def near(self, expr: Expr, levels: int = NEAR_LEVELS, deep: int = MAX_WRITTEN_OUT) -> "Theory | None":
        """If `expr` rests on over `deep` definitions: this theory with those past `levels` as unknown arrays.

        What holds for any values of those arrays holds for their own, and takes less to show.
        """
        defined = self.formula.defined
        if expr.has(Expect) or len(self.sources(expr) & defined.keys()) <= deep:
            return None
        kept: set[str] = set()
        for _ in range(levels):
            kept |= names_in(expr).union(*(names_in(as_written(defined[name])) for name in kept & defined.keys()))
        # A derivative must still find its way to the entry that it is taken in.
        targets = {each.args[1].name for each in expr.atoms(Diff)}
        kept |= {name for name, sources in self._sources.items() if sources & targets}
        unknown = [Argument(name, "data", each.sizes, each.axes) for name, each in defined.items() if name not in kept]
        near = copy(self)
        near.formula = replace(
            self.formula,
            arguments=(*self.formula.arguments, *unknown),
            definitions=tuple(each for each in self.formula.definitions if each.name in kept),
        )
        return near


def theory_of(formula: Formula) -> Theory:
    # Formulas compare by their evaluated definitions, in which x / x is 1.
    return _theory(formula, tuple(map(as_written, formula.definitions)))


@lru_cache(maxsize=16)
def _theory(formula: Formula, written: tuple[Expr, ...]) -> Theory:
    return Theory(formula)


class Derivatives:
    """Writes out `diff`. Each proof has its own, so that the steps it is charged do not depend on earlier proofs."""

    def __init__(self, theory: Theory) -> None:
        self.theory = theory
        self._found: dict[tuple[Expr, Element], Expr] = {}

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
            if path.entry.name == target.name:
                inner, limits = path.deltas(target), entry_limits(target, theory.formula.arrays[target.name].sizes)
            else:
                definition = theory.formula.defined[path.entry.name]
                inner = self.total(definition.body_at(path.entry.subscripts), target)
                limits = entry_limits(path.entry, definition.sizes)
            # Off its axis an entry has no gradient, and passes none.
            guards = (*path.guards, *(Guard(test, True) for test in limits))
            for term in sympy.Add.make_args(inner):
                spend(STEPS_PER_SYMPY_TERM)
                terms.append(unshadowed(total(path.bound, guarded(guards, product(path.slope, term))), scope))
        return sympy.Add(*terms)
