"""Arrays as functions from subscripts to expressions, and the small algebra that the rows of the table share."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..functions import Floor
from ..indices import extent, free_indices, is_integral, limits
from ..nodes import COMPARISONS, Delta, Element, Reduction, Where, compare, parts_of
from .program import Kind, Unreadable

Entry = Callable[..., Expr]
Shape = tuple[Expr, ...]
INFINITIES = (S.Infinity, S.NegativeInfinity)


class Array(NamedTuple):
    shape: Shape
    at: Entry
    """Takes one whole-number expression for each axis. A truth value is 0 or 1."""
    kind: Kind = "real"


def signs(expr: Expr, least: Mapping[Expr, Expr] | None = None) -> list[int]:
    """Those that an expression in sizes may have. SymPy sees more of them once each size counts from zero."""
    sizes = (size for size in expr.free_symbols if size.is_positive)
    shifted = {size: sympy.Dummy(integer=True, nonnegative=True) + (least or {}).get(size, 1) for size in sizes}
    expr = sympy.expand(expr.xreplace(shifted)) if expr.is_polynomial() else expr
    return [
        sign for sign, never in ((-1, expr.is_nonnegative), (0, expr.is_nonzero), (1, expr.is_nonpositive)) if not never
    ]


def indicator(left: Expr | int, operator: str, right: Expr | int) -> Expr:
    left, right = sympy.sympify(left), sympy.sympify(right)
    if left == right or left in INFINITIES or right in INFINITIES:
        sides = (side if side in INFINITIES else 0 for side in (left, right))
        return sympy.Integer(bool(COMPARISONS[operator](*sides)))
    if not (left - right).has(Element) and (bounds := extent(left - right)):
        between = range(min(signs(bounds[0])), max(signs(bounds[1])) + 1)
        if len(outcomes := {COMPARISONS[operator](sign, 0) for sign in between}) == 1:
            return sympy.Integer(outcomes.pop())
    return Where(compare(left, operator, right), 1, 0)


def choose(truth: Expr, taken: Expr | int, otherwise: Expr | int) -> Expr:
    """`taken` where `truth` is not zero, under the tests that it was made from."""
    if truth.is_number:
        return sympy.sympify(taken if truth else otherwise)
    if isinstance(truth, Where):
        test, *branches = truth.args
        return Where(
            test, *(_knowing(test, side, choose(each, taken, otherwise)) for side, each in enumerate(branches, 1))
        )
    if isinstance(truth, Delta):
        return Where(compare(truth.args[0], "==", truth.args[1]), taken, otherwise)
    if truth.is_Mul:
        first, rest = truth.as_two_terms()
        return choose(first, choose(rest, taken, otherwise), otherwise)
    return Where(compare(truth, "!=", 0), taken, otherwise)


def _knowing(test: Expr, side: int, expr: Expr) -> Expr:
    """Without the branches that the outcome of this test rules out."""
    return expr.xreplace({each: each.args[side] for each in parts_of(expr, Where) if each.args[0] == test})


def by_branch(function: Entry, args: Sequence[Expr], opens: Callable[[Expr], bool] = lambda _: True) -> Expr:
    """`function(*args)`, with the branches that `opens` picks moved outside it."""
    branch = next(filter(None, (_first_branch(arg, opens) for arg in args)), None)
    if branch is None:
        return function(*args)
    sides = ([arg.xreplace({branch: side}) for arg in args] for side in branch.args[1:])
    return Where(branch.args[0], *(by_branch(function, each, opens) for each in sides))


def _first_branch(expr: Expr, opens: Callable[[Expr], bool]) -> Expr | None:
    if isinstance(expr, Where):
        return expr if opens(expr) else None
    children = () if isinstance(expr, Element | Reduction) else expr.args
    return next(filter(None, (_first_branch(child, opens) for child in children)), None)


def is_infinite(expr: Expr) -> bool:
    """In some branch. The language has no infinity, so such an entry is never named, and must vanish further on."""
    return bool(expr.has(*INFINITIES))


def with_infinities(function: Entry, args: Sequence[Expr]) -> Expr:
    """`function(*args)`, where a mask may have filled in an infinity."""

    def settled(*args: Expr) -> Expr:
        value = sympy.sympify(function(*args))
        if value.is_Add and (infinite := [term for term in value.args if term in INFINITIES]):
            return infinite[0]
        if not _is_plain(value):
            raise Unreadable("an infinity or a division by zero has no value")
        return value

    return by_branch(settled, args, is_infinite)


def _is_plain(expr: Expr) -> bool:
    if isinstance(expr, Where):
        return not is_infinite(expr.args[0]) and all(map(_is_plain, expr.args[1:]))
    return expr in INFINITIES or not expr.has(*INFINITIES, S.NaN, S.ComplexInfinity)


def floor(value: Expr) -> Expr:
    """With what is whole moved out, so that `floor((2 * K + 1) / 2)` is `K`."""
    terms = sympy.Add.make_args(value if value.has(Element) else sympy.expand(value))
    whole = [term for term in terms if is_integral(term)]
    return sympy.Add(*whole) + Floor(sympy.Add(*(term for term in terms if term not in whole)))


def flat(subscripts: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
    """The position among all entries, row by row."""
    position = S.Zero
    for subscript, size in zip(subscripts, sizes, strict=True):
        position = position * size + subscript
    return sympy.expand_mul(position) if len(sizes) > 1 else position


def unflat(position: Expr, sizes: Sequence[Expr]) -> list[Expr]:
    """The inverse of `flat`. It needs no `floor` where the position was made from indices of these sizes."""
    if len(sizes) < 2:
        return [position] * len(sizes)
    size, quotient, rest = sizes[-1], S.Zero, S.Zero
    terms = sympy.collect(sympy.expand_mul(position), list(free_indices(position)), evaluate=False)
    for index, step in terms.items():
        for part in [step] if size.is_Add else sympy.Add.make_args(step):
            times = floor(part / size) if (part / size).is_Rational and index == 1 else sympy.cancel(part / size)
            times = times if is_integral(times) else S.Zero
            quotient, rest = quotient + times * index, rest + sympy.expand_mul(part - times * size) * index
    carry = floor(rest / size) if limits(rest, size) else S.Zero
    return [*unflat(quotient + carry, sizes[:-1]), rest - carry * size]


def axis(dim: Expr | int, rank: int) -> int:
    return int(dim) % max(rank, 1)


def replaced(subscripts: Sequence[Expr], position: int, *others: Expr) -> tuple[Expr, ...]:
    """With none, one or several in place of the one at this position."""
    return (*subscripts[:position], *others, *subscripts[position + 1 :])
