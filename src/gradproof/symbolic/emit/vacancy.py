"""Where an empty axis can matter. Code tests for one only there.

A factor that leaves a sum is guarded by a test that the sum has terms. Most such values end up in an array that has
the same axis, and is then empty itself.
"""

from sympy import Expr, S

from ..formula import Formula
from ..indices import Vacant, within
from ..nodes import Compare, Element, Reduction, Where, parts_of, rebuilt


def vacant_sizes(formula: Formula) -> dict[str, Vacant]:
    """For each definition, the sizes that may be zero while an output still depends on it."""
    stepped = [name for each in formula.recurrences for name in each.axes]  # visited before some of their readers
    found: dict[str, Vacant] = dict.fromkeys([*formula.outputs, *stepped], formula.vacant)

    def visit(expr: Expr, vacant: Vacant) -> None:
        if isinstance(expr, Element):
            found[expr.name] = found.get(expr.name, vacant) | vacant
        elif isinstance(expr, Where):
            for arg, inner in zip(expr.args, (vacant, vacant - {_tested(expr.args[0])}, vacant), strict=True):
                visit(arg, inner)
        else:
            for arg in expr.args:
                visit(arg, within(vacant, expr.indices) if isinstance(expr, Reduction) else vacant)

    for definition in reversed(formula.definitions):
        found[definition.name] = within(found.get(definition.name, formula.vacant), definition.indices)
        visit(definition.body, found[definition.name])
    return found


def settled(expr: Expr, vacant: Vacant) -> Expr:
    """`expr` without the tests for an empty axis that cannot fail."""
    if not parts_of(expr, Where):
        return expr
    if isinstance(expr, Where) and (size := _tested(expr.args[0])) is not None and size not in vacant:
        return settled(expr.args[1], vacant)
    inner = within(vacant, expr.indices) if isinstance(expr, Reduction) else vacant
    return rebuilt(expr, lambda child: settled(child, inner))


def _tested(test: Compare) -> Expr | None:
    """The named size that the test finds positive."""
    is_size = test.left.is_Symbol and test.left.is_positive
    return test.left if is_size and test.operator == ">" and test.right is S.Zero else None
