"""The reductions. One row says all that the engine knows of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sympy
from sympy import Expr, S

from .algebra.linear import NONNEGATIVE, Signs, sign_sum
from .algebra.polynomials import Poly, multiply
from .nodes import Amax, Amin, Mean, MissingRule, Reduction, Sum, Where, compare

if TYPE_CHECKING:
    from .algebra.reductions import Algebra, Indices
    from .prove.evaluate import Evaluator


@dataclass(frozen=True)
class Reducer:
    name: str
    slope: Callable[[Expr, Reduction], Expr]
    """In one term, from that term and the whole under other index names."""
    value: "Callable[[Evaluator, list[Any]], Any]"
    law: "Callable[[Algebra, Indices, Poly], Poly]"
    tex: str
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


def _shared_among_ties(term: Expr, extreme: Reduction) -> Expr:
    return Where(compare(term, "==", extreme), 1 / ties(extreme), 0)


def _total(algebra: "Algebra", indices: "Indices", body: Poly, *weights: Poly) -> Poly:
    # The algebra's rules for sums hold for sizes that are not negative. Over any other there are no terms.
    return multiply([*(algebra.test(i.arg, NONNEGATIVE) for i in indices), *weights, algebra.total(indices, body)])


# fmt: off
REDUCERS: dict[type, Reducer] = {
    Sum: Reducer(
        "sum", lambda term, whole: S.One, lambda at, terms: at.arithmetic.sum(terms), _total,
        r"\sum", "{0}.sum(axis={axes})", "{0}.sum(dim={axes})", empty=0,
    ),
    Mean: Reducer(
        "mean", lambda term, whole: 1 / sympy.Mul(*(index.size for index in whole.indices)),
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
}
# fmt: on


def reducer_of(node: Reduction) -> Reducer:
    if type(node) not in REDUCERS:
        raise MissingRule(node)
    return REDUCERS[type(node)]
