"""Operators that only move entries, and those that make an array from nothing."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import sympy
from sympy import Expr, S

from ...indices import is_integral
from ..draft import Draft
from ..entries import Array, Entry, Shape, axis, choose, flat, indicator, replaced, unflat
from .elementwise import cast
from .table import Operation, row


@row("full")
def full(op: Operation, fill_value: Expr) -> Entry:
    return lambda *at: cast(op, fill_value)


@row("arange")
def arange(op: Operation, start: Expr, step: Expr = S.One) -> Entry:
    return lambda i: start + step * i


@row("expand")
def expand(op: Operation, x: Array, size: Any) -> Entry:
    return op.broadcast(x)


@row("view _unsafe_view unsqueeze")
def view(op: Operation, x: Array, size: Any = None, dim: Any = None) -> Entry:
    groups = [] if S.Zero in op.shape else list(_groups(x.shape, op.shape))
    for old, new in groups:
        _refine(op.draft, x.shape[old], op.shape[new])

    def entry(*at: Expr) -> Expr:
        found = (_spread(flat(at[new], op.shape[new]), x.shape[old]) for old, new in groups)
        return x.at(*(each for part in found for each in part))

    return entry


def _ends(shape: Shape) -> list[Expr]:
    return [sympy.expand(each) for each in accumulate(shape, sympy.Mul, initial=S.One)]


def _refine(draft: Draft, *shapes: Shape) -> None:
    """Split the axes of both shapes into parts that they share, if there are such."""
    ends = list(dict.fromkeys(end for shape in shapes for end in _ends(shape)))
    ends = sorted(ends, key=lambda end: sum(is_integral(sympy.cancel(end / other)) for other in ends))
    parts = [sympy.cancel(after / before) for before, after in pairwise(ends)]
    for shape in shapes if all(map(is_integral, parts)) else ():
        for size, (start, end) in zip(shape, pairwise(map(ends.index, _ends(shape))), strict=True):
            draft.split(size, tuple(parts[start:end]))


def _groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The runs of axes that hold the same entries in both shapes."""
    ends = _ends(old), _ends(new)
    cuts = [(i, ends[1].index(end)) for i, end in enumerate(ends[0]) if end in ends[1] and ends[0].index(end) == i]
    cuts = [*sorted(cuts), (len(old), len(new))]
    return ((slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(cuts))


def _spread(position: Expr, sizes: Shape) -> list[Expr]:
    long = iter(unflat(position, [size for size in sizes if size != 1]))
    return [S.Zero if size == 1 else next(long) for size in sizes]


@row("permute")
def permute(op: Operation, x: Array, dims: Sequence[Expr | int]) -> Entry:
    order = [axis(dim, len(dims)) for dim in dims]
    return lambda *at: x.at(*(at[order.index(n)] for n in range(len(order))))


@row("t transpose")
def transpose(op: Operation, x: Array, dim0: Expr | int = 0, dim1: Expr | int = -1) -> Entry:
    a, b = (axis(dim, len(x.shape)) for dim in (dim0, dim1))
    return permute(op, x, [{a: b, b: a}.get(n, n) for n in range(len(x.shape))])


def _along(x: Array, dim: Expr | int, position: Callable[[Expr], Expr]) -> Entry:
    n = axis(dim, len(x.shape))
    return lambda *at: x.at(*replaced(at, n, position(at[n])))


@row("slice")
def sliced(op: Operation, x: Array, dim: Expr, start: Expr, end: Expr, step: Expr) -> Entry:
    """The tracer has put `start` on the axis."""
    size = x.shape[axis(dim, len(x.shape))]
    if (size / step).is_integer:
        op.draft.split(size, (size / step, step))
    return _along(x, dim, lambda i: start + step * i)


@row("select")
def select(op: Operation, x: Array, dim: Expr, index: Expr) -> Entry:
    n = axis(dim, len(x.shape))
    return lambda *at: x.at(*at[:n], index, *at[n:])


@row("flip")
def flip(op: Operation, x: Array, dims: Sequence[Expr]) -> Entry:
    flipped = {axis(dim, len(x.shape)) for dim in dims}
    return lambda *at: x.at(*(x.shape[n] - 1 - i if n in flipped else i for n, i in enumerate(at)))


@row("diagonal")
def diagonal(op: Operation, x: Array, offset: Expr = S.Zero, dim1: Expr | int = 0, dim2: Expr | int = 1) -> Entry:
    shifts = {axis(dim1, len(x.shape)): max(-offset, 0), axis(dim2, len(x.shape)): max(offset, 0)}

    def entry(*at: Expr) -> Expr:
        others = iter(at)
        return x.at(*(at[-1] + shifts[n] if n in shifts else next(others) for n in range(len(x.shape))))

    return entry


@row("unfold")
def unfold(op: Operation, x: Array, dimension: Expr, size: Expr, step: Expr) -> Entry:
    n = axis(dimension, len(x.shape))
    return lambda *at: x.at(*replaced(at[:-1], n, step * at[n] + at[-1])) if x.shape else x.at()


@row("cat")
def cat(op: Operation, tensors: Sequence[Array], dim: Expr | int = 0) -> Entry:
    n = axis(dim, len(op.shape))
    parts = [x for x in tensors if S.Zero not in x.shape]
    starts = list(accumulate((x.shape[n] for x in parts), initial=S.Zero))

    def entry(*at: Expr, first: int = 0) -> Expr:
        if first == len(parts):
            return S.Zero
        is_inside = indicator(at[n], "<", starts[first + 1]) if parts[first + 1 :] else S.One
        here = parts[first].at(*replaced(at, n, at[n] - starts[first])) if is_inside != 0 else S.Zero
        return choose(is_inside, here, entry(*at, first=first + 1) if is_inside != 1 else 0)

    return entry


@row("constant_pad_nd")
def pad(op: Operation, x: Array, pad: Sequence[Expr], value: Expr = S.Zero) -> Entry:
    sides = [*[(S.Zero, S.Zero)] * (len(x.shape) - len(pad) // 2), *list(zip(pad[::2], pad[1::2], strict=True))[::-1]]

    def entry(*at: Expr) -> Expr:
        inner, is_inside = [i - before for i, (before, _) in zip(at, sides, strict=True)], S.One
        for i, size, (before, after) in zip(inner, x.shape, sides, strict=True):
            is_inside = is_inside if before.is_nonpositive else choose(indicator(i, ">=", 0), is_inside, 0)
            is_inside = is_inside if after.is_nonpositive else choose(indicator(i, "<", size), is_inside, 0)
        return choose(is_inside, x.at(*inner) if is_inside != 0 else 0, cast(op, value))

    return entry
