"""Gathers and scatters. A write through a view is a scatter too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
from sympy import Expr, S

from ...functions import Max
from ...indices import extent, free_indices, is_integral
from ...nodes import Delta, Element, Index, Sum, Where, compare
from ...sums import total
from ..draft import Draft, finite
from ..entries import Array, Entry, Shape, axis, by_branch, choose, indicator, is_infinite, replaced
from ..program import Unreadable
from .elementwise import cast
from .table import Operation, row

Places = Callable[..., Sequence[Expr]]
"""From the subscripts of one array to those of another."""
WRAPPING = ("", "index_put", "_index_put_impl", "index_fill", "take", "put")
"""Others that torch writes in terms of `x[indices]`, such as `index_add`, refuse a negative position."""


def scattered(draft: Draft, base: Array, shape: Shape, places: Places, values: Entry) -> Entry:
    """For each entry of `base`, the sum of the values, over `shape`, that are placed there."""

    def entry(*at: Expr) -> Expr:
        if S.Zero in shape:
            return S.Zero
        indices, source = draft.subscripts(shape)

        # Axis by axis, or a branch in one subscript would hide the deltas of the others.
        def match(here: Expr, size: Expr, there: Expr) -> Expr:
            pairs = zip(draft.apart([here], (size,)), draft.apart([there], (size,)), strict=True)
            return sympy.Mul(*(_match(*pair, indices) for pair in pairs))

        axes = zip(at, base.shape, places(*source), strict=True)
        matches = (by_branch(partial(match, here, size), [there]) for here, size, there in axes)
        return total(indices, sympy.Mul(*matches, values(*source)))

    return entry


def _match(here: Expr, there: Expr, indices: Sequence[Index]) -> Expr:
    """With the offset on the other side, so that the sum can be solved for its index."""
    offset = sympy.Add(*(term for term in sympy.Add.make_args(there) if free_indices(term).isdisjoint(indices)))
    return Delta(here - offset, there - offset) if offset != there else Delta(here, there)


def overwritten(draft: Draft, base: Array, shape: Shape, places: Places, values: Entry, *, is_view: bool) -> Entry:
    """Of several values for one place, torch keeps any. A view has no place twice."""
    hits = scattered(draft, base, shape, places, lambda *at: S.One)
    placed = scattered(draft, base, shape, places, values)

    def entry(*at: Expr) -> Expr:
        count, value = hits(*at), values(*draft.subscripts(shape)[1])
        if not free_indices(value):
            return choose(count, value, base.at(*at) if count != 1 else 0)
        if is_infinite(value):
            raise Unreadable("it writes an infinity")
        if _is_truth_value(count):
            return choose(count, placed(*at), base.at(*at) if count != 1 else 0)
        if not (is_view or _is_ranked(draft, count)):
            raise Unreadable("it may write to one place twice")
        return placed(*at) + (1 - count) * finite(base.at(*at))

    return entry


def may_clash(draft: Draft, written: Array, read: Array, is_entrywise: bool) -> bool:
    """Whether an operator may read a place that it writes for another entry. The arrays hold subscripts of one base."""
    here = written.at(*(at := draft.subscripts(written.shape)[1]))
    if is_entrywise and written.shape == read.shape:
        pairs = zip(here, read.at(*at), strict=True)
        if all(a == b or not free_indices(sympy.Tuple(a, b)) for a, b in pairs):  # Two rows are the same or apart.
            return False
    return not any(map(partial(_always_differ, draft), here, read.at(*draft.subscripts(read.shape)[1])))


def _always_differ(draft: Draft, a: Expr, b: Expr) -> bool:
    """By their ranges, or by a remainder."""
    offset, moving = sympy.expand(a - b).as_coeff_Add()
    stride, rest = moving.primitive()
    if indicator(a, "==", b) == 0 or (moving != 0 and is_integral(rest) and offset % stride != 0):
        return True
    ends = zip(extent(a - b) or (), "><", strict=False)
    return any(draft.region.implies(compare(end, operator, 0)) for end, operator in ends)


def _is_ranked(draft: Draft, count: Expr) -> bool:
    """Whether it counts the ranks at which one position stands."""
    if not (isinstance(count, Sum) and isinstance(count.body, Delta) and len(count.indices) == 1):
        return False
    ranked, *others = sorted(count.body.args, key=lambda side: count.indices[0] not in free_indices(side))
    is_ranking = isinstance(ranked, Element) and ranked.name in draft.rankings and ranked.args[-1] == count.indices[0]
    return is_ranking and count.indices[0] not in free_indices(sympy.Tuple(*ranked.args[:-1], *others))


def _is_truth_value(count: Expr) -> bool:
    if isinstance(count, Where) or count.is_Mul:
        return all(map(_is_truth_value, count.args[isinstance(count, Where) :]))
    return isinstance(count, Delta) or count in (0, 1)


def _written(op: Operation, x: Array, shape: Shape, places: Places, values: Entry, adds: Any) -> Entry:
    if not adds:
        return overwritten(op.draft, x, shape, places, lambda *at: cast(op, values(*at)), is_view=False)
    added = scattered(op.draft, x, shape, places, values)
    return lambda *at: cast(op, x.at(*at) + added(*at))


def _by_index(op: Operation, x: Array, dim: Expr, index: Array) -> Places:
    n = axis(dim, len(x.shape))
    if not x.shape or not index.shape:
        raise Unreadable("it indexes a scalar")
    return lambda *at: replaced(at, n, op.position(index.at(*at), x.shape[n]))


@row("gather")
def gather(op: Operation, x: Array, dim: Expr, index: Array) -> Entry:
    places = _by_index(op, x, dim, index)
    return lambda *at: by_branch(x.at, places(*at))


@row("scatter")
def scatter(
    op: Operation, x: Array, dim: Expr, index: Array, src: Any = None, value: Any = None, reduce: Any = None
) -> Entry:
    if reduce not in (None, "add"):
        raise Unreadable(f"it reduces by {reduce}")
    values = op.broadcast(value) if src is None else src.at
    return _written(op, x, index.shape, _by_index(op, x, dim, index), values, reduce)


@row("scatter_add")
def scatter_add(op: Operation, x: Array, dim: Expr, index: Array, src: Array) -> Entry:
    return scatter(op, x, dim, index, src, reduce="add")


def _is_natural(subscript: Expr) -> bool:
    if isinstance(subscript, Element):
        return subscript.choices is not None and (subscript.choices.sentinel or 0) >= 0
    return any(map(_is_natural, subscript.args)) if isinstance(subscript, Max) else bool(subscript.is_nonnegative)


def _advanced(op: Operation, x: Array, indices: Sequence[Array | None]) -> tuple[Shape, Places]:
    """The shape of `x[indices]`, and where each of its entries is in `x`."""
    given = {n: each for n, each in enumerate(indices) if each is not None}
    if any(each.kind != "integer" for each in given.values()):
        raise Unreadable("it selects by a mask")
    rank = max(len(each.shape) for each in given.values())
    lengths = zip(*((S.One,) * (rank - len(each.shape)) + each.shape for each in given.values()), strict=True)
    common = tuple(next((size for size in each if size != 1), S.One) for each in lengths)
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [size for n, size in enumerate(x.shape) if n not in given]
    entries = {n: op.broadcast(each, common) for n, each in given.items()}

    def place(n: int, at: Sequence[Expr]) -> Expr:
        def wrapped(i: Expr) -> Expr:
            return i if _is_natural(i) else choose(indicator(i, "<", 0), i + x.shape[n], i)

        return by_branch(wrapped, [op.position(entries[n](*at), x.shape[n], op.part_of in WRAPPING)])

    def places(*at: Expr) -> list[Expr]:
        rest = iter((*at[:first], *at[first + rank :]))
        return [place(n, at[first : first + rank]) if n in given else next(rest) for n in range(len(x.shape))]

    return (*others[:first], *common, *others[first:]), places


@row("index _unsafe_index")
def index(op: Operation, x: Array, indices: Sequence[Array | None]) -> Entry:
    places = _advanced(op, x, indices)[1]
    return lambda *at: by_branch(x.at, places(*at))


@row("index_put _unsafe_index_put")
def index_put(
    op: Operation,
    x: Array,
    indices: Sequence[Array | None],
    values: Array,
    accumulate: Any = False,
    selected_by: Sequence[Array] = (),
) -> Entry:
    """`selected_by` are the masks of a selection, whose values still have the shape of `x`."""
    *before, mask = indices
    is_spread = selected_by or all(size == 1 for size in values.shape)
    if not (mask and mask.kind == "boolean" and is_spread and not any(before)):
        shape, places = _advanced(op, x, indices)
        return _written(op, x, shape, places, op.broadcast(values, shape), accumulate)

    def entry(*at: Expr) -> Expr:
        is_chosen = mask.at(*at[len(before) : len(before) + len(mask.shape)])
        if any(other.shape != mask.shape or other.at(*at) != is_chosen for other in selected_by):
            raise Unreadable("it puts a selection back under another mask")
        return choose(is_chosen, cast(op, op.broadcast(values)(*at) + (x.at(*at) if accumulate else 0)), x.at(*at))

    return entry
