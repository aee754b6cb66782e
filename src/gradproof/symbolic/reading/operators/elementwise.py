"""Operators that work entry by entry: one line for each, on scalars."""

import inspect
from collections.abc import Callable
from typing import Any

import sympy
from sympy import Expr, S

from ...functions import Abs, Acos, Asin, Atan, Clip, Digamma, Lgamma, Max, Min, Polygamma, Round, Sigmoid, Sign, Tanh
from ...nodes import Element, Stop, Surrogate, parts_of
from ..entries import INFINITIES, Array, Entry, choose, floor, indicator, with_infinities
from ..numbers import truncated
from ..program import Unreadable
from .table import ROWS, Operation

FLIPPED = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}
BORDER = "border"
"""A comparison may take its border to the other side only where that is proved to change no output."""
POINT = "point"
"""A test for equality, whose branch has no slope of its own."""
DEPENDS_ON_NAN = "its result depends on whether a value is NaN or infinite"
SATURATED = 20
"""From here on, torch takes `log(1 + exp(x))` to be `x`, which is a matter of rounding."""
CLOSED, OPEN, EVEN = range(3)
"""At a tie of `a` and `b`, the gradient goes to `a`, to `b`, or half to each."""


def power(op: Operation, base: Expr, exponent: Expr | int) -> Expr:
    exponent = sympy.sympify(exponent)
    if op.kind != "real" and not exponent.is_nonnegative:
        raise Unreadable("an integer has a power that may be negative")
    is_total = exponent.is_integer and exponent.is_nonnegative
    return base**exponent if is_total else op.draft.kept_whole(base**exponent)


def log(op: Operation, x: Expr) -> Expr:
    return op.draft.kept_whole(sympy.log(x))


def _quotient(op: Operation, x: Expr, other: Expr) -> Expr:
    return _joined(op, x * (inverse := op.draft.kept_whole(1 / other)), x, inverse)


def _divided(op: Operation, x: Expr, other: Expr, rounding_mode: str | None = None) -> Expr:
    rounding: dict[str | None, Entry] = {None: lambda value: value, "floor": floor, "trunc": truncated}
    return rounding[rounding_mode](_quotient(op, x, other))


def _extreme(op: Operation, function: Any, a: Expr, b: Expr | None, tie: int) -> Expr:
    """`Max` or `Min`, with torch's rule for a tie unless another is being tried."""
    operator = ">" if function is Max else "<"
    if b is None or a in INFINITIES or b in INFINITIES:
        return a if b is None else choose(indicator(a, operator, b), a, b)
    if not op.draft.moves(a - b):
        return function(a, b)
    if not op.draft.is_stopped(a - b):
        tie = (tie + op.convention(operator, 3, a - b)) % 3
    if tie == EVEN:
        return function(a, b)
    return choose(indicator(a, operator + "=" * (tie == CLOSED), b), a, b)


def _clamp(op: Operation, x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    if not op.draft.for_proof and all(each not in (None, *INFINITIES) for each in (x, min, max)):
        return Clip(x, min, max)
    return _extreme(op, Min, _extreme(op, Max, x, min, CLOSED), max, CLOSED)


def _absolute(op: Operation, x: Expr) -> Expr:
    if x.is_number:
        return abs(x)
    way = op.convention("abs", 3, x) if op.draft.moves(x) and not op.draft.is_stopped(x) else 0
    return choose(indicator(x, ">" + "=" * (way == 1), 0), x, -x) if way else Abs(x)


def _sign(op: Operation, x: Expr) -> Expr:
    """Beside a factor that is zero there, its jump may be on either side of zero."""
    way = op.convention(BORDER, 3, x) if op.draft.moves(x) else 0
    return choose(indicator(x, ">" + "=" * (way == 1), 0), 1, -1) if way else Sign(x)


def _saturating(op: Operation, x: Expr, threshold: Expr | int, beyond: Expr, value: Expr) -> Expr:
    if threshold < SATURATED:
        return choose(indicator(x, ">", threshold), beyond, value)
    op.draft.assumed["softplus is exact beyond its threshold"] = None
    return value


def _for_numbers(op: Operation, operand: Expr, value: Expr) -> Expr:
    """A result that no longer shows its operand holds only if that is a finite number."""
    if op.draft.is_partial(operand):
        raise Unreadable(DEPENDS_ON_NAN)
    return value


def _joined(op: Operation, result: Expr, *operands: Expr) -> Expr:
    cancelled = parts_of(sympy.Tuple(*operands), Element) - parts_of(result, Element)
    return _for_numbers(op, sympy.Tuple(*cancelled), result)


def _comparison(operator: str) -> Callable[..., Expr]:
    def compared(op: Operation, x: Expr, other: Expr) -> Expr:
        if x == other or x in INFINITIES or other in INFINITIES:
            return _for_numbers(op, sympy.Tuple(x, other), indicator(x, operator, other))
        if operator not in FLIPPED and not op.part_of:
            op.draft.compared(x, other)
        kink = (BORDER, 2) if operator in FLIPPED else (POINT, 1)
        is_flipped = op.draft.moves(x - other) and op.convention(*kink, x - other)
        return indicator(x, FLIPPED[operator] if is_flipped else operator, other)

    return compared


def _bits(logic: Callable[..., Expr]) -> Callable[..., Expr]:
    def on_truth_values(op: Operation, *args: Expr, **options: Expr) -> Expr:
        if op.kind != "boolean":
            raise Unreadable("it works on bits")
        return logic(op, *args, **options)

    return on_truth_values


def cast(op: Operation, x: Expr) -> Expr:
    """To the kind of the result. Between floating formats it is the identity."""
    return choose(x, 1, 0) if op.kind == "boolean" else x


# fmt: off
_LOGIC: dict[str, Callable[..., Expr]] = {
    "and": lambda op, x, other: choose(x, other, 0),
    "or": lambda op, x, other: choose(x, 1, other),
    "xor": lambda op, x, other: choose(x, choose(other, 0, 1), other),
    "not": lambda op, x: choose(x, 0, 1),
}
SCALARS: dict[str, Callable[..., Expr]] = {
    "add": lambda op, x, other, alpha=1: _joined(op, x + alpha * other, x, other),
    "sub": lambda op, x, other, alpha=1: _joined(op, x - alpha * other, x, other),
    "rsub": lambda op, x, other, alpha=1: _joined(op, other - alpha * x, x, other),
    "mul": lambda op, x, other: _joined(op, x * other, x, other) or _for_numbers(op, sympy.Tuple(x, other), S.Zero),
    "neg": lambda op, x: -x,
    "div": _divided,
    "floor_divide": lambda op, x, other: _divided(op, x, other, "floor"),
    "remainder": lambda op, x, other: x - other * _divided(op, x, other, "floor"),
    "reciprocal": lambda op, x: _quotient(op, S.One, x),
    "pow": lambda op, x, exponent: power(op, x, exponent),
    "sqrt": lambda op, x: power(op, x, S.Half),
    "rsqrt": lambda op, x: power(op, x, -S.Half),
    "exp": lambda op, x: sympy.exp(x),
    "exp2": lambda op, x: sympy.exp(x * sympy.log(2)),
    "expm1": lambda op, x: sympy.exp(x) - 1,
    "log": log,
    "log1p": lambda op, x: log(op, 1 + x),
    "log2": lambda op, x: log(op, x) / sympy.log(2),
    "log10": lambda op, x: log(op, x) / sympy.log(10),
    "logaddexp": lambda op, x, other: log(op, sympy.exp(x) + sympy.exp(other)),
    "softplus": lambda op, x, beta=1, threshold=20: _saturating(
        op, x * beta, threshold, x, log(op, 1 + sympy.exp(x * beta)) / beta
    ),
    "softplus_backward": lambda op, dy, self, beta, threshold: _saturating(
        op, self * beta, threshold, dy, dy * Sigmoid(self * beta)
    ),
    "sigmoid": lambda op, x: Sigmoid(x),
    "tanh": lambda op, x: Tanh(x),
    "sinh": lambda op, x: (sympy.exp(x) - sympy.exp(-x)) / 2,
    "cosh": lambda op, x: (sympy.exp(x) + sympy.exp(-x)) / 2,
    "asinh": lambda op, x: log(op, x + power(op, x**2 + 1, S.Half)),
    "acosh": lambda op, x: log(op, x + power(op, x**2 - 1, S.Half)),
    "atanh": lambda op, x: (log(op, 1 + x) - log(op, 1 - x)) / 2,
    "sin": lambda op, x: sympy.sin(x),
    "cos": lambda op, x: sympy.cos(x),
    "tan": lambda op, x: _quotient(op, sympy.sin(x), sympy.cos(x)),
    "asin": lambda op, x: op.draft.kept_whole(Asin(x)),
    "acos": lambda op, x: op.draft.kept_whole(Acos(x)),
    "atan": lambda op, x: Atan(x),
    "lgamma": lambda op, x: op.draft.kept_whole(Lgamma(x)),
    "digamma": lambda op, x: op.draft.kept_whole(Digamma(x)),
    "polygamma": lambda op, n, self: op.draft.kept_whole(Polygamma(n, self)),
    "erf": lambda op, x: sympy.erf(x),
    "erfc": lambda op, x: 1 - sympy.erf(x),
    "abs": _absolute,
    "sign": _sign,
    "sgn": _sign,
    "floor": lambda op, x: floor(x),
    "ceil": lambda op, x: -floor(-x),
    "trunc": lambda op, x: truncated(x),
    "round": lambda op, x, decimals=0: Round(x * 10**decimals) / 10**decimals,
    "maximum": lambda op, x, other: _extreme(op, Max, x, other, EVEN),
    "minimum": lambda op, x, other: _extreme(op, Min, x, other, EVEN),
    "relu": lambda op, x: _extreme(op, Max, x, S.Zero, OPEN),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": _clamp,
    "where": lambda op, condition, self, other: choose(condition, self, other),
    "masked_fill": lambda op, x, mask, value: choose(mask, value, x),
    "isnan": lambda op, x: _for_numbers(op, x, S.Zero),
    **{name: _comparison(operator) for name, operator in [
        ("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="),
    ]},
    **{f"logical_{name}": logic for name, logic in _LOGIC.items()},
    **{f"bitwise_{name}": _bits(logic) for name, logic in _LOGIC.items()},
    "clone": lambda op, x: x,
    "to_integer": lambda op, x: truncated(x),
    "stop": lambda op, x: Stop(x) if op.draft.moves(x) else x,
    "surrogate": lambda op, x, other: Surrogate(x, other) if op.draft.moves(other) else x,
}
# fmt: on


def _row(scalar: Callable[..., Expr]) -> Callable[..., Entry]:
    def elementwise(op: Operation, first: Any, /, **options: Any) -> Entry:
        given = {name: each for name, each in options.items() if isinstance(each, Array | Expr)}
        operands = [op.broadcast(each) for each in (first, *given.values())]

        def value(x: Expr, *others: Expr) -> Expr:
            return cast(op, sympy.sympify(scalar(op, x, **options | dict(zip(given, others, strict=True)))))

        return lambda *at: with_infinities(value, [operand(*at) for operand in operands])

    vars(elementwise)["__signature__"] = inspect.signature(scalar)
    return elementwise


ROWS.update({name: _row(scalar) for name, scalar in SCALARS.items()})
