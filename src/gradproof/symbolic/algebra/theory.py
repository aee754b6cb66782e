"""A formula with all that a claim may name: its own arrays, and their gradients."""

from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

import sympy
from sympy import Expr

from ..formula import Argument, Formula, as_written
from ..indices import free_indices
from ..nodes import Delta, Diff, Element, Expect, Index, Inverse, evaluated, names_in, parts_of
from ..recurrence import Recurrence
from ..reverse import reverse
from ..workload import workload

MAX_WRITTEN_OUT = 20
"""An expression that rests on more definitions than this is first tried with only the nearest levels of them."""
NEAR_LEVELS = 2


class Theory:
    def __init__(self, formula: Formula) -> None:
        self.forward = formula
        self.workload = workload(formula)
        self.gradient = reverse(formula, contain=formula.contains)
        self.formula = self.gradient.formula
        """The forward definitions, then the gradients."""
        self.noise = frozenset(argument.name for argument in formula.arguments if argument.kind == "noise")
        self.definitions = dict(self.formula.defined)
        """All of them, also those that `near` takes as unknown arrays."""
        self.states: dict[str, Recurrence] = {}
        """Definitions through which every circle passes. They are unknown arrays until a step is unfolded."""
        self._sources: dict[str, frozenset[str]] = {}
        self._straying: set[str] = set()
        for definition in self.formula.definitions:
            if (recurrence := self.formula.recurrence_of(definition.name)) is None:
                self._sources[definition.name] = self.sources(as_written(definition))
                if self.may_stray(as_written(definition)):
                    self._straying.add(definition.name)
            elif definition.name not in self._sources:
                self._note(recurrence, _states(recurrence, is_gradient=definition.name not in formula.defined))

    def _note(self, recurrence: Recurrence, states: Iterable[str]) -> None:
        sources = self.sources(sympy.Tuple(*map(as_written, recurrence.definitions)))
        # New tables, since a copy of the theory shares the old ones.
        self._sources = self._sources | dict.fromkeys(recurrence.axes, sources)
        self._straying = self._straying | recurrence.axes.keys()
        self.states = self.states | dict.fromkeys(states, recurrence)

    def add(self, recurrence: Recurrence) -> None:
        self.formula = replace(self.formula, definitions=(*self.formula.definitions, *recurrence.definitions))
        self.definitions = self.definitions | {each.name: each for each in recurrence.definitions}
        self._note(recurrence, recurrence.axes)

    def sources(self, expr: Expr) -> frozenset[str]:
        """The arrays that `expr` reads, directly or through definitions."""
        names = names_in(expr)
        return frozenset(names).union(*(self._sources.get(name, ()) for name in names))

    def may_stray(self, expr: Expr) -> bool:
        """Whether `expr` reads, directly or through definitions, at any subscript but an index of that axis."""
        if expr.has(Diff) or not self._straying.isdisjoint(names_in(expr)):
            return True
        reads = [(entry.subscripts, self.formula.arrays[entry.name].sizes) for entry in expr.atoms(Element)]
        reads += [(each.subscripts, tuple(index.size for index in each.indices)) for each in expr.atoms(Inverse)]
        return not all(
            isinstance(at, Index) and at.size == size for read in reads for at, size in zip(*read, strict=True)
        )

    def has_windows(self, expr: Expr) -> bool:
        """Whether `expr` reads, directly or through definitions, at a subscript that is more than an index moved on."""
        defined = self.formula.defined
        whole = [expr, *(defined[name].body for name in self.sources(expr) & defined.keys())]
        subscripts = {at for each in whole for entry in parts_of(each, Element) for at in entry.subscripts}
        subscripts |= {side for each in whole for delta in parts_of(each, Delta) for side in delta.args}
        moved = (evaluated(at).as_coeff_Add()[1] for at in subscripts if free_indices(at))
        return not all(isinstance(at, Index | Element) for at in moved)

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


def _states(recurrence: Recurrence, is_gradient: bool) -> list[str]:
    """Few definitions that break every circle: what a step hands on, such as h and c, or the gradients of those."""
    reads = {each.name: names_in(as_written(each)) | names_in(each.body) for each in recurrence.definitions}
    others: dict[str, frozenset[str]] = {}
    for name in reversed(reads) if is_gradient else reads:
        with suppress(CycleError):
            TopologicalSorter(others | {name: reads[name]}).prepare()
            others[name] = reads[name]
    return [name for name in reads if name not in others]


def theory_of(formula: Formula) -> Theory:
    # Formulas compare by their evaluated definitions, in which x / x is 1.
    return _theory(formula, tuple(map(as_written, formula.definitions)))


@lru_cache(maxsize=16)
def _theory(formula: Formula, written: tuple[Expr, ...]) -> Theory:
    return Theory(formula)
