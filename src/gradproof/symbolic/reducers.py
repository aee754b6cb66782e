"""The reductions. One row says all that the engine knows of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import sympy
from sympy import Expr, S

from .algebra import matrices
from .algebra.linear import ANY, NONNEGATIVE, POSITIVE, Signs, sign_sum
from .algebra.polynomials import Poly, multiply
from .indices import inverse
from .nodes import Amax, Amin, Det, Inverse, LogDet, Mean, MissingRule, Prod, Reduction, Sum, Where, compare

if TYPE_CHECKING:
    from .algebra.reductions import Algebra, Indices


@dataclass(frozen=True)
class Reducer:
    name: str
    slope: Callable[[Any, Any], Expr]
    """In the term at its own indices, from the reduction and a copy of it under other index names."""
    value: Callable[..., Any]
    """From the evaluator and the terms. For a matrix, from the solved matrix and any subscripts."""
    law: Callable[..., Poly]
    """From the algebra, the indices, the term and any subscripts."""
    tex: str
    """Its big operator. A function of a matrix has none."""
    numpy: str = ""
    torch: str = ""
    """Format strings over the array and its `axes`."""
    empty: int | None = None
    """Its value over no terms, if it has one."""
    signs: Callable[[Signs], Signs] = lambda terms: sign_sum([terms, terms])
    """Over at least one term."""
    side: int = 0
    """1 if it is its largest term, and -1 if its smallest. Such a one has a kink at each tie."""


def ties(extreme: Reduction) -> Expr:
    """How many terms attain the extreme."""
    return Sum(Where(compare(extreme.body, "==", extreme), 1, 0), *extreme.indices)


def _shared_among_ties(own: Reduction, extreme: Reduction) -> Expr:
    return Where(compare(own.body, "==", extreme), 1 / ties(extreme), 0)


def _product_of_others(own: Reduction, whole: Reduction) -> Expr:
    """With no division, so that it and its own derivatives are right at zeros."""
    factor = S.One
    for other, index in reversed(list(zip(whole.indices, own.indices, strict=True))):
        factor = Where(compare(other, "==", index), factor, whole.body)
    return Prod(factor, *whole.indices)


def _transposed_inverse(own: Reduction, whole: Reduction) -> Expr:
    return inverse(whole.body, whole.indices, own.indices[::-1])


def _inverse_slope(own: Inverse, whole: Inverse) -> Expr:
    (i, j), (row, column) = own.subscripts, own.indices
    return -inverse(whole.entry, whole.indices, (i, row)) * inverse(whole.entry, whole.indices, (column, j))


def _total(algebra: "Algebra", indices: "Indices", body: Poly, *weights: Poly) -> Poly:
    # The algebra's rules for sums hold for sizes that are not negative. Over any other there are no terms.
    return multiply([*(algebra.test(i.arg, NONNEGATIVE) for i in indices), *weights, algebra.total(indices, body)])


# fmt: off
REDUCERS: dict[type, Reducer] = {
    Sum: Reducer(
        "sum", lambda own, whole: S.One, lambda at, terms: at.arithmetic.sum(terms), _total,
        r"\sum", "{0}.sum(axis={axes})", "{0}.sum(dim={axes})", empty=0,
    ),
    Mean: Reducer(
        "mean", lambda own, whole: 1 / sympy.Mul(*(index.size for index in whole.indices)),
        lambda at, terms: at.arithmetic.product(at.arithmetic.sum(terms), at.mp.one / len(terms)),
        lambda algebra, indices, body: _total(algebra, indices, body, *(algebra.power(i.arg, -1) for i in indices)),
        r"\sum",
    ),
    Amax: Reducer(
        "amax", _shared_among_ties, lambda at, terms: at.extreme(terms, 1),
        lambda algebra, indices, body: algebra.largest(indices, body),
        r"\max", "{0}.max(axis={axes}, initial=-np.inf)", "_amax({0}, {axes})", side=1,
    ),
    Amin: Reducer(
        "amin", _shared_among_ties, lambda at, terms: at.extreme(terms, -1),
        lambda algebra, indices, body: -algebra.largest(indices, -body),
        r"\min", "{0}.min(axis={axes}, initial=np.inf)", "_amin({0}, {axes})", side=-1,
    ),
    Prod: Reducer(
        "prod", _product_of_others,
        lambda at, terms: reduce(at.arithmetic.product, terms, at.mp.one),
        lambda algebra, indices, body: algebra.product(indices, body),
        r"\prod", "{0}.prod(axis={axes})", "_prod({0}, {axes})", empty=1,
        signs=lambda terms: terms | POSITIVE if -1 in terms else terms,
    ),
    LogDet: Reducer(
        "logdet", _transposed_inverse, lambda at, solved: at.logarithm(abs(solved.determinant)),
        lambda algebra, indices, entry: algebra.log(matrices.determinant(algebra, indices, entry)),
        "", empty=0, signs=lambda terms: ANY,
    ),
    Det: Reducer(
        "det", lambda own, whole: whole * _transposed_inverse(own, whole), lambda at, solved: solved.determinant,
        matrices.determinant, "", empty=1, signs=lambda terms: ANY,
    ),
    Inverse: Reducer(
        "inv", _inverse_slope, lambda at, solved, i, j: solved.inverse[i][j], matrices.inverse,
        "", signs=lambda terms: ANY,
    ),
}
# fmt: on


def reducer_of(node: Reduction) -> Reducer:
    if type(node) not in REDUCERS:
        raise MissingRule(node)
    return REDUCERS[type(node)]
