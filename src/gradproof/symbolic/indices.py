"""Index binding: substitution without capture, fresh names, and the range of a subscript."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import chain, count
from typing import cast

import sympy
from sympy import Expr, S

from .functions import RULES, Floor
from .nodes import Compare, Element, Index, Inverse, Picked, Reduction, Sum, Where, compare, parts_of, rebuilt

INDEX_NAMES = "ijklmnpqrs"

Vacant = frozenset[Expr]
"""The named sizes that may be zero. Proofs have none; in generated code, an argument's axis may be empty."""


@lru_cache(maxsize=4096)
def free_indices(expr: Expr) -> frozenset[Index]:
    if isinstance(expr, Index):
        return frozenset([expr])
    inside = frozenset[Index]().union(*map(free_indices, expr.args))
    return inside - set(expr.indices) if isinstance(expr, Reduction) else inside


def ordered_indices(expr: Expr) -> tuple[Index, ...]:
    """The free indices, in the order of the entry that has most of them."""
    entries = sorted(parts_of(expr, Element), key=lambda entry: (-len(entry.subscripts), entry.sort_key()))
    free = free_indices(expr)
    named = [index for entry in entries for index in entry.subscripts if index in free]
    return tuple(dict.fromkeys([*named, *sorted(free, key=Index.sort_key)]))


def is_covered(expr: Expr) -> bool:
    """Whether `expr` is no larger than an array that it reads."""
    entries = parts_of(expr, Element)
    return not entries or any(free_indices(expr) <= free_indices(entry) for entry in entries)


def fresh_name(wanted: str, taken: Collection[str]) -> str:
    return next(name for name in chain([wanted], (f"{wanted}_{n}" for n in count(2))) if name not in taken)


def fresh_index(size: Expr, taken: Collection[str]) -> Index:
    names = chain(INDEX_NAMES, (f"i{n}" for n in count(1)))
    return Index(next(name for name in names if name not in taken), size)


def symbol_names(*exprs: Expr) -> set[str]:
    """Every name in the expressions, bound or free: a fresh index should look like none of them."""
    return {symbol.name for expr in exprs for symbol in parts_of(expr, sympy.Symbol)}


def renaming(indices: Iterable[Index], clashes: Collection[str], taken: Iterable[str]) -> dict[Index, Index]:
    """A fresh index for each one whose name is in `clashes`."""
    taken, renamed = {*taken, *clashes}, {}
    for index in indices:
        if index.name in clashes:
            renamed[index] = fresh_index(index.size, taken)
            taken.add(renamed[index].name)
    return renamed


def rebound(reduction: Reduction, avoid: Collection[str]) -> Reduction:
    """The same reduction, with none of its own indices named as in `avoid`."""
    if not any(index.name in avoid for index in reduction.indices):
        return reduction
    renamed = renaming(reduction.indices, avoid, symbol_names(reduction))
    indices = (renamed.get(index, index) for index in reduction.indices)
    return cast(Reduction, reduction.func(substitute(reduction.body, renamed), *indices, evaluate=False))


def inverse(entry: Expr, indices: Sequence[Index], subscripts: Sequence[Expr]) -> Inverse:
    """One entry of the inverse of the matrix over `indices`, which are renamed if the subscripts use their names."""
    clashes = {index.name for subscript in subscripts for index in free_indices(subscript)}
    renamed = renaming(indices, clashes, symbol_names(entry, *indices))
    picked = Picked(substitute(entry, renamed), *subscripts)
    return cast(Inverse, Inverse(picked, *(renamed.get(index, index) for index in indices)))


def substitute(expr: Expr, values: Mapping[Index, Expr]) -> Expr:
    """Replace free indices, all at once. A bound index that would capture a replacement is renamed."""
    values = {index: values[index] for index in free_indices(expr) if values.get(index, index) != index}
    if not values:
        return expr
    if isinstance(expr, Index):
        return values[expr]
    if isinstance(expr, Reduction):
        expr = rebound(expr, {index.name for value in values.values() for index in free_indices(value)})
        return expr.func(substitute(expr.body, values), *expr.indices)
    return rebuilt(expr, lambda child: substitute(child, values))


def unshadowed(expr: Expr, scope: Collection[str]) -> Expr:
    """The same expression, in which no reduction reuses the name of an index that is in scope."""
    if not parts_of(expr, Reduction):
        return expr
    if isinstance(expr, Reduction):
        expr = rebound(expr, scope)
        scope = {*scope, *(index.name for index in expr.indices)}
    return rebuilt(expr, lambda child: unshadowed(child, scope))


def canonical(expr: Expr, depth: int = 0) -> Expr:
    """Name bound indices by their depth, so that expressions which differ only in those names compare equal."""
    if not isinstance(expr, Reduction):
        return rebuilt(expr, lambda child: canonical(child, depth)) if parts_of(expr, Reduction) else expr
    renamed = {index: Index(f"#{depth + n}", index.size) for n, index in enumerate(expr.indices)}
    return expr.func(canonical(substitute(expr.body, renamed), depth + len(renamed)), *renamed.values())


@lru_cache(maxsize=4096)
def is_integral(expr: Expr) -> bool:
    """Whether `expr` is built from indices, sizes and `index` arguments by operations that keep integers exact."""
    if isinstance(expr, Element):
        return expr.choices is not None
    if isinstance(expr, Floor):
        return all(map(is_integral, expr.args[0].as_numer_denom()))
    return keeps_whole(expr, is_integral)


@lru_cache(maxsize=4096)
def is_subscript(expr: Expr) -> bool:
    """Whether `expr` is integral but for floors of real values. With one of those it is computed, and may be NaN."""
    return isinstance(expr, Floor) or is_integral(expr) or keeps_whole(expr, is_subscript)


def keeps_whole(expr: Expr, is_whole: Callable[[Expr], bool]) -> bool:
    """Whether `expr` is a whole number, or an operation on whole numbers that gives one."""
    if expr.is_Pow:
        return is_whole(expr.base) and expr.exp.is_Integer and bool(expr.exp > 0)
    if expr.is_Add or expr.is_Mul or (type(expr) in RULES and RULES[type(expr)].scales):
        return all(map(is_whole, expr.args))
    return bool(expr.is_Atom and expr.is_integer)


def extent(subscript: Expr) -> tuple[Expr, Expr] | None:
    """The least and greatest value of a subscript, in terms of sizes; None unless it is linear in its indices."""
    if isinstance(subscript, Element):
        choices = subscript.choices
        is_read = all(isinstance(inner, Index | Element) and extent(inner) for inner in subscript.subscripts)
        return (S.Zero, choices.size - 1) if choices is not None and choices.sentinel is None and is_read else None
    if subscript.has(Element) or not is_integral(subscript):
        return None
    low = high = substitute(subscript, dict.fromkeys(free_indices(subscript), S.Zero))
    for index in free_indices(subscript):
        step = sympy.expand(substitute(subscript, {index: index + 1}) - subscript)
        if free_indices(step) or not (is_never_negative(step) or is_never_negative(-step)):
            return None
        if is_never_negative(step):
            high += step * (index.size - 1)
        else:
            low += step * (index.size - 1)
    return sympy.expand(low), sympy.expand(high)


@lru_cache(maxsize=4096)
def is_never_negative(expr: Expr, given: Expr = S.Zero) -> bool:
    """For all sizes at which the indices of `given` have values.

    SymPy takes every size as positive, as proofs do. But in generated code an argument's axis may be empty.
    """
    ranges = [index.size for index in free_indices(given)]
    sizes = [
        size for size in expr.free_symbols if not any(is_never_negative(-n.xreplace({size: S.Zero})) for n in ranges)
    ]
    relaxed = sympy.expand(expr).xreplace({size: sympy.Dummy(integer=True, nonnegative=True) for size in sizes})
    return bool(relaxed.is_nonnegative)


@lru_cache(maxsize=4096)
def is_positive(expr: Expr, vacant: Vacant) -> bool:
    """For all sizes. SymPy takes each as positive."""
    zeroable = {size: sympy.Dummy(integer=True, nonnegative=True) for size in vacant & expr.free_symbols}
    return bool(expr.xreplace(zeroable).is_positive)


def may_be_empty(index: Index, vacant: Vacant = frozenset()) -> bool:
    """Whether its size may be zero or less, or less than zero where any axis is empty."""
    return not (is_positive(index.size, vacant) and is_never_negative(index.size))


def within(vacant: Vacant, indices: Iterable[Index]) -> Vacant:
    """The sizes that may still be zero where these indices have values."""
    return vacant and vacant - {index.size for index in indices}


@lru_cache(maxsize=4096)
def limits(subscript: Expr, size: Expr) -> tuple[Compare, ...]:
    """The tests that put the subscript in `range(size)`, without those that hold for all sizes and values."""
    if isinstance(subscript, Index) and subscript.size == size:
        return ()
    may_stray = (
        isinstance(subscript, Element) and subscript.choices and entry_limits(subscript, subscript.choices.sizes)
    )
    bounds = None if may_stray else extent(subscript)
    is_above = isinstance(subscript, Index) or (bounds and is_never_negative(bounds[0], subscript))
    is_below = bounds and is_never_negative(size - 1 - bounds[1], subscript)
    return (compare(subscript, ">=", 0),) * (not is_above) + (compare(subscript, "<", size),) * (not is_below)


def entry_limits(entry: Element | Inverse, sizes: Iterable[Expr]) -> list[Compare]:
    """The tests that put the entry on its array."""
    return [test for subscript, size in zip(entry.subscripts, sizes, strict=True) for test in limits(subscript, size)]


def nonzero_divisors(*exprs: Expr) -> list[Compare]:
    """The tests that give these subscripts or sizes a value, the innermost first."""

    def exact_parts(expr: Expr) -> Iterator[Expr]:
        """A real value may bind indices and have branches, and is visited as any other value is."""
        if not isinstance(expr, Floor) or is_integral(expr):
            for arg in expr.args:
                yield from exact_parts(arg)
            yield expr

    powers = (part for expr in exprs for part in exact_parts(expr) if part.is_Pow and part.exp < 0)
    return list(dict.fromkeys(compare(power.base, "!=", 0) for power in powers if not power.base.is_positive))


def on_axes(expr: Expr, sizes_of: Callable[[str], Iterable[Expr]]) -> list[Compare]:
    """The tests that put each entry that `expr` reads on its array. Each reads only what the earlier ones allow."""

    def failures(part: Expr) -> Expr:
        return reduce(lambda rest, test: Where(test, rest, 1), reversed(on_axes(part, sizes_of)), S.Zero)

    def none(count: Expr) -> list[Compare]:
        return [] if count is S.Zero else [compare(count, "==", 0)]

    if isinstance(expr, Where):  # A branch not taken reads nothing.
        return [*on_axes(expr.args[0], sizes_of), *none(Where(expr.args[0], *map(failures, expr.args[1:])))]
    if isinstance(expr, Inverse):
        reads = [test for subscript in expr.subscripts for test in on_axes(subscript, sizes_of)]
        own = [*nonzero_divisors(*expr.subscripts), *entry_limits(expr, (index.size for index in expr.indices))]
        return list(dict.fromkeys([*reads, *own, *none(Sum(failures(expr.entry), *expr.indices))]))
    if isinstance(expr, Reduction):
        return none(Sum(failures(expr.body), *expr.indices))
    tests = [test for arg in expr.args for test in on_axes(arg, sizes_of)]
    if isinstance(expr, Element):
        tests += [*nonzero_divisors(*expr.subscripts), *entry_limits(expr, sizes_of(expr.name))]
    return list(dict.fromkeys(tests))
