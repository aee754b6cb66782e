"""How much work a formula is to derive."""

import sympy

from .formula import Formula
from .indices import is_covered
from .nodes import Sum
from .numerics.hoisting import operations

MAX_WORKLOAD = 150
"""Up to here, a module and a report each take under ten seconds."""
PER_INPUT = 6
"""Each has a closed form to be found and proved."""


def workload(formula: Formula) -> int:
    """Its inputs and operations, and each pair of factors in a contraction: no part of that can be named and shared."""
    bodies = [each.body for each in formula.definitions]
    sums = [part for body in bodies for part in body.atoms(Sum)]
    lengths = [len(part.args) for each in sums for part in each.atoms(sympy.Mul) if not is_covered(part)]
    pairs = sum((n - 1) * (n - 2) // 2 for n in lengths)
    return PER_INPUT * len(formula.inputs) + sum(max(operations(body), 1) for body in bodies) + pairs
