"""An assumption says nothing where a read is off its axis or an index has no values, even if SymPy cancels those."""

from collections.abc import Collection, Mapping

from sympy import Add, Expr, S

from ..formula import Array, Definition
from ..indices import entry_limits, free_indices, on_axes
from ..nodes import COMPARISONS, Compare, Element, Index, Inverse, Reduction, Sum, Where, compare, evaluated, parts_of
from ..sums import Guard, guarded
from .expressions import value_of
from .ranges import sizes_read


def assumption_of(written: Compare, arrays: Mapping[str, Array]) -> Compare:
    """The test in SymPy's normal form, under a guard if that form would speak where the written one does not."""
    test: Compare = value_of(written)
    written = _with_bodies(written, parts_of(test, Element), arrays)
    if _limits(written, arrays) <= _limits(test, arrays):
        return test
    left, right = test.left, test.right
    idle = next(n for n in (1, 0, -1) if COMPARISONS[test.operator](n, 0))
    for guard in reversed(_guards(written, test, arrays)):
        left, right = Where(guard, left, idle), Where(guard, right, 0)
    return compare(left, test.operator, right)


def _with_bodies(expr: Expr, kept: Collection[Expr], arrays: Mapping[str, Array]) -> Expr:
    """A definition that cancels out takes its own reads with it, so its body is put beside it."""
    if isinstance(expr, Element) and expr not in kept and isinstance(definition := arrays.get(expr.name), Definition):
        others = {name: each for name, each in arrays.items() if name != expr.name}  # a recurrence is opened once
        return Add(expr, _with_bodies(definition.body_at(expr.subscripts), kept, others), evaluate=False)
    args = [_with_bodies(arg, kept, arrays) for arg in expr.args]
    return expr if tuple(args) == expr.args else expr.func(*args, evaluate=False)


def _guards(written: Compare, test: Compare, arrays: Mapping[str, Array]) -> list[Compare]:
    """Where `written` speaks, for some value of each index that `test` has lost."""
    guards = [value_of(each) for each in on_axes(written, lambda name: arrays[name].sizes)]
    lost = sorted(free_indices(written) - free_indices(test), key=Index.sort_key)
    tested = [index for index in lost if any(index in free_indices(guard) for guard in guards)]
    if tested:
        guards = [compare(Sum(guarded((Guard(each, True) for each in guards), S.One), *tested), ">", 0)]
    sizes = dict.fromkeys(index.size for index in lost if index not in tested and not index.size.is_positive)
    return [*(compare(size, ">", 0) for size in sizes), *guards]


def _limits(test: Compare, arrays: Mapping[str, Array]) -> set[object]:
    """The sizes of its free indices that may have no values, and the limits of its entries."""

    def reads(expr: Expr) -> set[object]:
        """Each limit with the branches and reductions that it stands in."""
        if isinstance(expr, Where):
            branches = {(evaluated(expr.args[0]), n, read) for n in (1, 2) for read in reads(expr.args[n])}
            return reads(expr.args[0]) | branches
        own = entry_limits(expr, sizes_read(expr, arrays)) if isinstance(expr, Element | Inverse) else []
        if isinstance(expr, Reduction):
            return {*own, *((expr.indices, read) for read in reads(expr.body))}
        return set[object](own).union(*map(reads, expr.args))

    return {index.size for index in free_indices(test) if not index.size.is_positive} | reads(test)
