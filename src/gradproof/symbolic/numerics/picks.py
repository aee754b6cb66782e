"""A definition of which only some entries are picked is computed at those alone, and so is its gradient."""

from collections import Counter
from dataclasses import replace

import sympy

from ..formula import Definition, Formula
from ..indices import entry_limits, free_indices, nonzero_divisors
from ..nodes import Element, Reduction, parts_of


def with_picks_inlined(formula: Formula) -> Formula:
    entries = [
        part
        for each in formula.definitions
        for part in sympy.preorder_traversal(each.body)
        if isinstance(part, Element)
    ]
    readings = Counter(entry.name for entry in entries)

    def inlined(definition: Definition) -> Definition:
        entry = definition.body
        if isinstance(entry, Element) and readings[entry.name] == 1 and _is_pick(entry, formula):
            return definition.with_body(formula.defined[entry.name].body_at(entry.subscripts))
        return definition

    return replace(formula, definitions=tuple(map(inlined, formula.definitions))).pruned()


def _is_pick(entry: Element, formula: Formula) -> bool:
    definition = formula.arrays[entry.name]
    if not isinstance(definition, Definition) or entry.name in formula.outputs or formula.recurrence_of(entry.name):
        return False
    is_inside = not (entry_limits(entry, definition.sizes) or nonzero_divisors(*entry.subscripts))
    is_smaller = len(free_indices(entry)) < len(definition.indices)
    return is_inside and is_smaller and not parts_of(definition.body, Reduction)
