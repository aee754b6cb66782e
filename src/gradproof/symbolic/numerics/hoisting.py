"""Giving a part of a definition a definition of its own."""

from dataclasses import replace

from sympy import Expr

from ..formula import Definition, Formula
from ..indices import canonical, fresh_name, ordered_indices, substitute
from ..nodes import Index


class Rewriter:
    """Rewrites the definitions of a formula in order."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self._definitions: list[Definition] = []
        self._hoisted: dict[Expr, str] = {}
        self._owner = ""

    def run(self) -> Formula:
        for definition in self.formula.definitions:
            self._owner = definition.name
            self._definitions.append(self.rewritten(definition))
        return replace(self.formula, definitions=tuple(self._definitions)).pruned()

    def rewritten(self, definition: Definition) -> Definition:
        raise NotImplementedError

    def hoist(self, role: str, body: Expr) -> Expr:
        """An entry that holds `body`: of a new definition, or of the one that it already has."""
        indices = ordered_indices(body)
        key = canonical(substitute(body, {index: Index(f"${n}", index.size) for n, index in enumerate(indices)}))
        if key not in self._hoisted:
            self._hoisted[key] = fresh_name(f"{self._owner}_{role}", {*self.formula.names, *self._hoisted.values()})
            self._definitions.append(Definition(self._hoisted[key], indices, body))
        return Definition(self._hoisted[key], indices, body).head
