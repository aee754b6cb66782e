"""The indices of a closed form: the author's names, windows for deltas, and no test that always holds."""

from collections.abc import Collection, Iterator

import sympy
from sympy import Expr, S

from ..algebra.theory import Theory
from ..formula import Definition
from ..indices import (
    extent,
    free_indices,
    fresh_index,
    is_integral,
    is_never_negative,
    limits,
    rebound,
    substitute,
    symbol_names,
)
from ..nodes import Compare, Delta, Element, Index, Reduction, Sum, Where, names_in, parts_of, rebuilt
from ..sums import Guard, guarded, total, unguarded


def without_idle_tests(expr: Expr) -> Expr:
    if not parts_of(expr, Where):
        return expr
    if isinstance(expr, Where) and (outcome := _outcome(expr.args[0])) is not None:
        return without_idle_tests(expr.args[1 if outcome else 2])
    return rebuilt(expr, without_idle_tests)


def _outcome(test: Compare) -> bool | None:
    """If the sizes of its indices settle it."""
    gap = test.left - test.right
    if not (is_integral(gap) and free_indices(gap) and (ends := extent(gap))):
        return None
    possible = {
        "<": not is_never_negative(ends[0], gap),
        ">": not is_never_negative(-ends[1], gap),
        "=": not (is_never_negative(ends[0] - 1, gap) or is_never_negative(-ends[1] - 1, gap)),
    }
    accepted = "<>" if test.operator == "!=" else test.operator
    outcomes = {relation in accepted for relation, is_possible in possible.items() if is_possible}
    return outcomes.pop() if len(outcomes) == 1 else None


def with_windows(expr: Expr, gradients: Collection[str]) -> Expr:
    """`sum(t, k, delta(i, t + k) * w[k] * dy[t])` as `sum(k, where(0 <= i - k < T, w[k] * dy[i - k], 0))`."""
    if not parts_of(expr, Delta):
        return expr
    expr = rebuilt(expr, lambda child: with_windows(child, gradients))
    if not isinstance(expr, Sum):
        return expr
    guards, value = unguarded(expr.body)
    read = {at for entry in parts_of(value, Element) if entry.name in gradients for at in entry.subscripts}
    for delta in (factor for factor in sympy.Mul.make_args(value) if isinstance(factor, Delta)):
        gap = delta.args[0] - delta.args[1]
        for index in sorted(expr.indices, key=lambda index: index not in read):
            solution = index - gap.coeff(index) * gap
            if gap.coeff(index) in (S.One, S.NegativeOne) and index not in free_indices(solution):
                on_axis = [Guard(test, True) for test in limits(solution, index.size)]
                term = substitute(guarded([*guards, *on_axis], value / delta), {index: solution})
                return with_windows(total([each for each in expr.indices if each != index], term), gradients)
    return expr


def in_own_names(theory: Theory, name: str, gradient: Definition) -> Definition:
    """The gradient of the named array, with the indices that the author writes on each axis."""
    own = dict(zip(gradient.indices, _own_indices(theory, name, gradient), strict=True))
    body = _rebound(theory, substitute(gradient.body, own), {index.name for index in own.values()})
    return Definition(gradient.name, tuple(own.values()), body, gradient.axes)


def _own_indices(theory: Theory, name: str, gradient: Definition) -> list[Index]:
    formula = theory.forward
    if name in formula.defined:
        return list(gradient.indices)
    claimed = [(entry, claim.indices) for claim in formula.claims for entry in _entries(claim.left, gradient.name)]
    reads = [(entry, each.indices) for each in formula.definitions for entry in _entries(each.body, name)]
    reads.sort(key=lambda read: not set(read[0].subscripts) <= set(read[1]))
    written = symbol_names(*(part for each in formula.definitions for part in (each.head, each.body))) | formula.names
    indices: list[Index] = []
    for axis, size in enumerate(gradient.sizes):
        alone = (free_indices(entry.subscripts[axis]) for entry, _ in (*claimed, *reads))
        names = (index.name for found in alone if len(found) == 1 for index in found if _fits(index, size))
        chosen = next((each for each in names if each not in symbol_names(*indices)), None)
        indices.append(Index(chosen, size) if chosen else fresh_index(size, written | symbol_names(*indices)))
    return indices


def _fits(index: Index, size: Expr) -> bool:
    """Whether it runs over this axis, or over a padded copy. In `x[label[n]]`, n does not."""
    return bool(size.free_symbols <= index.size.free_symbols and (size.free_symbols or size == index.size))


def _entries(expr: Expr, name: str) -> Iterator[Element]:
    return (part for part in sympy.preorder_traversal(expr) if isinstance(part, Element) and part.name == name)


def _rebound(theory: Theory, expr: Expr, scope: set[str]) -> Expr:
    """A bound index with a name that the author never gave its size takes one that they did, if that is free."""
    if not parts_of(expr, Reduction):
        return expr
    if isinstance(expr, Reduction):
        expr = rebound(expr, scope)
        used = [index for each in theory.forward.definitions for index in _indices_in(each)]
        renamed: dict[Index, Index] = {}
        for index in expr.indices:
            taken = scope | names_in(expr) | {each.name for each in (*expr.indices, *renamed.values())}
            free = (each for each in used if each.size == index.size and each.name not in taken)
            renamed[index] = index if index in used else next(free, index)
        expr = expr.func(substitute(expr.body, renamed), *renamed.values())
        scope = scope | {index.name for index in renamed.values()}
    return rebuilt(expr, lambda child: _rebound(theory, child, scope))


def _indices_in(definition: Definition) -> list[Index]:
    return [*definition.indices, *sorted(parts_of(definition.body, Index), key=Index.sort_key)]
