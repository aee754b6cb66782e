"""Giving a part of a definition a definition of its own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import sympy
from sympy import Expr

from ..formula import Array, Definition, Formula
from ..indices import canonical, fresh_name, is_subscript, ordered_indices, substitute
from ..nodes import Chain, Compare, Element, Index, Picked, element, parts_of, rebuilt
from ..recurrence import in_order

MAX_OPERATIONS = 12
"""A longer part gets a definition of its own. The derivatives of one expression grow with a power of its length."""


@lru_cache(maxsize=16384)
def operations(expr: Expr) -> int:
    """A function counts twice, since its slope repeats its argument."""
    if not expr.args or isinstance(expr, Element):
        return 0
    own = len(expr.args) - 1 if isinstance(expr, (sympy.Add, sympy.Mul, Chain)) else 2
    return own + sum(map(operations, expr.args))


def shape_of(body: Expr) -> Expr:
    """The same for bodies that differ only in the names of their indices."""
    blanks = {index: Index(f"${n}", index.size) for n, index in enumerate(ordered_indices(body))}
    return canonical(substitute(body, blanks))


class Rewriter:
    """Rewrites the definitions of a formula in order."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self._definitions: dict[str, Definition] = {}
        self._hoisted: dict[Expr, tuple[str, list[int]]] = {}
        self._taken = set(formula.names)
        self._owner = ""

    def run(self) -> Formula:
        for definition in self.formula.definitions:
            self._owner = definition.name
            self.place(self.rewritten(definition))
        return replace(self.formula, definitions=in_order(list(self._definitions.values())))

    def rewritten(self, definition: Definition) -> Definition:
        raise NotImplementedError

    def place(self, definition: Definition) -> None:
        """Put it after those placed so far, unless it is among them."""
        self._definitions.setdefault(definition.name, definition)

    def array(self, name: str) -> Array:
        return self._definitions.get(name) or self.formula.arrays[name]

    def fresh(self, wanted: str) -> str:
        name = fresh_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def in_parts(self, expr: Expr) -> Expr:
        return rebuilt(expr, lambda child: self.short(self.in_parts(child)))

    def short(self, expr: Expr) -> Expr:
        """`expr`, or an entry that holds it if it is long."""
        # Tests of subscripts have no slope, and must stay beside the read that they keep on its axis.
        tests = (test for test in parts_of(expr, Compare) if is_subscript(test.left) and is_subscript(test.right))
        bounds = sum(operations(test) + 2 for test in tests)
        is_long = (
            operations(expr) - bounds > MAX_OPERATIONS
            and not isinstance(expr, (Compare, Picked))
            and not is_subscript(expr)
        )
        return self.hoist("part", expr) if is_long and not expr.is_number else expr

    def hoist(self, role: str, body: Expr) -> Expr:
        return self.hoist_as(f"{self._owner}_{role}", body)

    def hoist_as(self, name: str, body: Expr, order: Sequence[Index] = ()) -> Expr:
        """An entry that holds `body`: of a new definition, or of the one that it already has.

        Its indices come in the given order, if that has them all.
        """
        indices, key = ordered_indices(body), shape_of(body)
        if key not in self._hoisted:
            axes = [
                indices.index(index) for index in (order if set(indices) <= set(order) else indices) if index in indices
            ]
            self._hoisted[key] = self.fresh(name), axes
            self.place(Definition(self._hoisted[key][0], tuple(indices[n] for n in axes), body))
        name, axes = self._hoisted[key]
        return element(name, tuple(indices[n] for n in axes))
