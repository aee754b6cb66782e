"""Operators that reduce along axes: sums, extremes, softmax and matrix products."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import sympy
from sympy import Expr, S

from ...nodes import Amax, Amin, Prod
from ..draft import finite
from ..entries import Array, Entry, Shape, axis, choose, indicator, is_infinite, replaced, with_infinities
from ..program import Unreadable
from .elementwise import cast, log, power
from .table import ROWS, Operation, row

MAX_FACTORS = 12
"""A product of no more than this is written out."""
Dims = Any
"""An axis, a list of them, or None for all."""
Reduce = Callable[[Operation, Shape, Entry], Expr]
"""From the lengths of the reduced axes, and the entry along them."""


def reduced(op: Operation, x: Array, dim: Dims, keepdim: Any, reduce: Reduce) -> Entry:
    rank = len(x.shape)
    dims = dim if isinstance(dim, Sequence) else [] if dim is None else [dim]
    axes = [n for n in range(rank) if not dims or n in (axis(each, rank) for each in dims)]

    def entry(*at: Expr) -> Expr:
        kept = [each for n, each in enumerate(at) if n not in axes] if keepdim else at

        def term(*along: Expr) -> Expr:
            inner, outer = iter(along), iter(kept)
            return x.at(*(next(inner if n in axes else outer) for n in range(rank)))

        return cast(op, reduce(op, tuple(x.shape[n] for n in axes), term))

    return entry


def _sum(op: Operation, shape: Shape, term: Entry) -> Expr:
    return op.draft.summed(shape, term)


def _mean(op: Operation, shape: Shape, term: Entry) -> Expr:
    return _sum(op, shape, term) * power(op, sympy.Mul(*shape), -1)


def _product(op: Operation, shape: Shape, term: Entry) -> Expr:
    if not (count := sympy.Mul(*shape)).is_Integer or count > MAX_FACTORS:
        indices, at = op.draft.subscripts(shape)
        return Prod(finite(term(*at)), *indices)
    return finite(sympy.Mul(*(term(*map(sympy.Integer, at)) for at in product(*map(range, shape)))))


def _sum_of_exponentials(op: Operation, shape: Shape, term: Entry) -> Expr:
    return _sum(op, shape, lambda *at: with_infinities(sympy.exp, [term(*at)]))


def _extreme(node: Any, op: Operation, shape: Shape, term: Entry) -> Expr:
    indices, at = op.draft.subscripts(shape)
    body = term(*at)
    if is_infinite(body):
        # A masked entry may be replaced by any that is no more extreme than the others, if one of them is left.
        mask, other = (S.NegativeInfinity, Amin) if node is Amax else (S.Infinity, Amax)
        spare = _extreme(other, op, shape, lambda *at: term(*at).xreplace({mask: S.Zero}))
        op.draft.assumed["no row is masked throughout"] = None
        body = body.xreplace({mask: spare})
    return node(finite(body), *indices)


def _position(node: Any, op: Operation, shape: Shape, term: Entry) -> Expr:
    if len(shape) != 1:
        raise Unreadable("it finds a position along several axes")
    return S.Zero if shape[0] == 1 else op.draft.positions(_extreme(node, op, shape, term), shape[0])()


def _attained(node: Any, op: Operation, shape: Shape, term: Entry) -> Expr:
    """At a tie, all the gradient may go to the entry that the code picked."""
    if op.reads_positions and len(shape) == 1 and not is_infinite(picked := term(_position(node, op, shape, term))):
        return picked
    return _extreme(node, op, shape, term)


def _add_row(name: str, reduce: Reduce) -> None:
    ROWS[name] = lambda op, x, dim=None, keepdim=False: reduced(op, x, dim, keepdim, reduce)


def _add_extreme(name: str, node: Any) -> None:
    _add_row(f"a{name}", partial(_attained, node))
    _add_row(f"arg{name}", partial(_position, node))
    ROWS[name] = lambda op, x, dim=None, keepdim=False: [
        reduced(op, x, dim, keepdim, partial(each, node)) for each in (_attained, _position)[: len(op.shapes)]
    ]


_add_row("sum", _sum)
_add_row("mean", _mean)
_add_row("prod", _product)
_add_row("logsumexp", lambda op, *given: log(op, _sum_of_exponentials(op, *given)))
_add_extreme("max", Amax)
_add_extreme("min", Amin)


@row("topk")
def topk(op: Operation, x: Array, k: Any, dim: Expr | int = -1, largest: Any = True, sorted: Any = True) -> list[Entry]:
    n = axis(dim, len(x.shape))
    if not (x.shape and sorted):
        raise Unreadable("its results have no order")

    def position(*at: Expr) -> Expr:
        along = _extreme(Amax if largest else Amin, op, (x.shape[n],), lambda i: x.at(*replaced(at, n, i)))
        return op.draft.positions(along, x.shape[n], (op.shape[n],))(at[n])

    return [lambda *at: x.at(*replaced(at, n, position(*at))), position]


@row("sort")
def sort(op: Operation, x: Array, dim: Expr | int = -1, descending: Any = False, stable: Any = None) -> list[Entry]:
    return topk(op, x, None, dim, descending)


@row("any")
def some(op: Operation, x: Array, dim: Dims = None, keepdim: Any = False) -> Entry:
    if dim == []:
        raise Unreadable("it reduces along no axis")
    return reduced(op, x._replace(at=lambda *at: choose(x.at(*at), 1, 0)), dim, keepdim, _sum)


def _kept(op: Operation, x: Array, dim: Dims, reduce: Reduce, name: str) -> Entry:
    """A reduction under a name of its own, as an entry of the shape of `x`."""
    return op.draft.named(Array(x.shape, reduced(op, x, dim, True, reduce)), name).at


@row("var")
def variance(op: Operation, x: Array, dim: Dims = None, correction: Expr | None = None, keepdim: Any = False) -> Entry:
    mean, lost = _kept(op, x, dim, _mean, "mu"), S.One if correction is None else correction
    squares = x._replace(at=lambda *at: (x.at(*at) - mean(*at)) ** 2)

    def spread(op: Operation, shape: Shape, term: Entry) -> Expr:
        count = sympy.Mul(*shape) - lost
        # Without a degree of freedom, torch divides by zero.
        count = count if (count.is_nonnegative and count != 0) else choose(indicator(count, ">", 0), count, 0)
        return _sum(op, shape, term) * with_infinities(lambda n: power(op, n, -1), [count])

    return reduced(op, squares, dim, keepdim, spread)


@row("_softmax")
def softmax(op: Operation, x: Array, dim: Expr, half_to_float: Any = False) -> Entry:
    x = op.draft.named(x, "logits")
    total = _kept(op, x, dim, _sum_of_exponentials, "total")
    return lambda *at: with_infinities(sympy.exp, [x.at(*at)]) * power(op, total(*at), -1)


@row("_log_softmax")
def log_softmax(op: Operation, x: Array, dim: Expr, half_to_float: Any = False) -> Entry:
    x = op.draft.named(x, "logits")
    normaliser = _kept(op, x, dim, lambda op, *given: log(op, _sum_of_exponentials(op, *given)), "lse")
    return lambda *at: with_infinities(lambda value: value - normaliser(*at), [x.at(*at)])


@row("cumsum")
def cumsum(op: Operation, x: Array, dim: Expr) -> Entry:
    n = axis(dim, len(x.shape))

    def entry(*at: Expr) -> Expr:
        def term(j: Expr) -> Expr:
            return choose(indicator(j, "<=", at[n]), x.at(*replaced(at, n, j)), 0)

        return _sum(op, (x.shape[n],), term) if x.shape else x.at()

    return entry


@row("logcumsumexp")
def logcumsumexp(op: Operation, x: Array, dim: Expr) -> Entry:
    total = cumsum(op, x._replace(at=lambda *at: with_infinities(sympy.exp, [x.at(*at)])), dim)
    return lambda *at: log(op, total(*at))


@row("mm bmm")
def matrix_product(op: Operation, x: Array, mat2: Array) -> Entry:
    return lambda *at: _sum(op, x.shape[-1:], lambda k: x.at(*at[:-1], k) * mat2.at(*at[:-2], k, at[-1]))
