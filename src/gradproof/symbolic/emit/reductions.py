"""The reductions that are no contraction: extremes, products, functions of a matrix, and any over a prefix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import sympy
from sympy import Expr, S

from ..indices import free_indices, substitute
from ..nodes import Amax, Amin, Index, Inverse, LogDet, Prod, Reduction, Sum, Where
from ..reducers import REDUCERS, reducer_of
from ..sums import Guard
from .affine import filled_in, peeled
from .program import Value
from .ranges import Bound, prefix_bound
from .subscripts import pinned

if TYPE_CHECKING:
    from .lower import Lowering

NEUTRAL: dict[type, Expr] = {Sum: S.Zero, Prod: S.One, Amax: S.NegativeInfinity, Amin: S.Infinity}
"""The term that changes nothing."""


def reduced(lowering: "Lowering", reduction: Reduction) -> Value:
    if isinstance(reduction, (LogDet, Inverse)):
        return _of_matrix(lowering, reduction)
    body, indices, how, name = reduction.body, reduction.indices, type(reduction), reducer_of(reduction).name
    if how is Amax and isinstance(body, Where) and body.args[2] is S.NegativeInfinity:
        targets, _ = pinned(indices, [], [Guard(body.args[0], True)])
        if targets:
            return lowering.subscripts.scattered(Amax, targets, indices, substitute(body.args[1], targets), None)
    guards, value = peeled(body, NEUTRAL[how]) if how in NEUTRAL else ([], body)
    if (prefix := prefix_bound(indices, guards, [value])) and free_indices(prefix.end).isdisjoint(indices):
        return running(lowering, how, indices, prefix, guards, value)
    if isinstance(reduction, Prod) and (found := _left_out(reduction)):
        terms, left_out = _spanning(lowering, found[0], indices), found[1]
        axes = [left_out.get(index, index) for index in terms.axes]
        return lowering.program.value("others", [terms.op], "real", axes, axes=tuple(map(terms.axes.index, indices)))
    return lowering.program.reduced(name, _spanning(lowering, body, indices), indices)


def running(
    lowering: "Lowering",
    how: type[Reduction],
    indices: Sequence[Index],
    prefix: Bound,
    guards: Sequence[Guard],
    value: Expr,
) -> Value:
    """A reduction over a prefix. Its other indices are reduced first."""
    term = filled_in([guard for guard in guards if guard != prefix.guard], value, NEUTRAL[how])
    terms = _spanning(lowering, how(term, *(index for index in indices if index != prefix.index)), [prefix.index])
    kind, axis = f"running {REDUCERS[how].name}", terms.axes.index(prefix.index)
    op = lowering.program.value(kind, [terms.op], "real", terms.axes, axis=axis, back=prefix.is_lower).op
    return lowering.subscripts.read(op, [prefix.last if i == prefix.index else i for i in terms.axes], NEUTRAL[how])


def _spanning(lowering: "Lowering", expr: Expr, indices: Sequence[Index]) -> Value:
    """With an axis for each of the indices, also for one that it lacks."""
    value = lowering.array(expr)
    axes = tuple(dict.fromkeys([*value.axes, *indices]))
    return value if axes == value.axes else Value(lowering.filled(lowering.program.aligned(value, axes), axes), axes)


def _of_matrix(lowering: "Lowering", node: LogDet | Inverse) -> Value:
    program, indices = lowering.program, node.indices
    entries = _spanning(lowering, node.entry if isinstance(node, Inverse) else node.body, indices)
    batch = [index for index in entries.axes if index not in indices]
    matrices = program.aligned(entries, [*batch, *indices])
    if isinstance(node, LogDet):
        return program.value("logdet", [matrices], "real", batch)
    inverses = program.value("inv", [matrices], "real", [*batch, *indices])
    return lowering.subscripts.read(inverses.op, [*batch, *node.subscripts])


def _left_out(reduction: Prod) -> tuple[Expr, dict[Index, Index]] | None:
    """If it is the product of all terms but one: the term, and the free indices that name the one."""
    rest, terms, named = reduction.body, set(), {}
    for index in reduction.indices:
        test = rest.args[0] if isinstance(rest, Where) else None
        if test is None or test.operator not in ("==", "!=") or index not in (test.left, test.right):
            return None
        rest, term = rest.args[1:] if test.operator == "==" else rest.args[:0:-1]
        named[index] = test.right if test.left == index else test.left
        terms.add(term)
    others = set(named.values()) - free_indices(sympy.Tuple(*terms, *named))
    is_plain = all(isinstance(other, Index) and other.size == index.size for index, other in named.items())
    is_whole = rest is S.One and len(terms) == 1 and len(others) == len(named)
    return (terms.pop(), named) if is_plain and is_whole else None
