"""Sizes, and the numbers that code computes from them, from the tracer's expressions to the language's."""

import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import sympy
from sympy import Expr, S

from ..functions import Floor, Max, Min, Round
from ..nodes import rebuilt
from .entries import choose, floor, indicator
from .program import Symbolic, Unreadable


def truncated(value: Expr) -> Expr:
    return value if value == floor(value) else choose(indicator(value, "<", 0), -floor(-value), floor(value))


def _extreme(function: Any, a: Expr, b: Expr) -> Expr:
    wins = ">=" if function is Max else "<="
    return next((one for one, other in ((a, b), (b, a)) if indicator(one, wins, other) == 1), function(a, b))


_SPELLINGS: dict[str, Callable[..., Expr]] = {
    "Add": sympy.Add,
    "Mul": sympy.Mul,
    "Pow FloatPow PowByNatural": operator.pow,
    "FloorDiv CleanDiv": lambda a, b: floor(a / b),
    "Mod PythonMod": lambda a, b: a - b * floor(a / b),
    "ToFloat Identity": lambda a: a,
    "FloorToInt floor": floor,
    "CeilToInt ceiling": lambda a: -floor(-a),
    "TruncToInt TruncToFloat": truncated,
    "RoundToInt": Round,
    "Max": lambda *args: reduce(partial(_extreme, Max), args),
    "Min": lambda *args: reduce(partial(_extreme, Min), args),
    "OpaqueUnaryFn_sqrt": sympy.sqrt,
    "OpaqueUnaryFn_exp": sympy.exp,
    "OpaqueUnaryFn_log": sympy.log,
    "And": lambda *args: reduce(lambda a, b: choose(a, b, 0), args),
    "Or": lambda *args: reduce(lambda a, b: choose(a, 1, b), args),
    "Not": lambda a: choose(a, 0, 1),
}
SPELLINGS = {name: meaning for names, meaning in _SPELLINGS.items() for name in names.split()}
"""The functions in torch's expressions for sizes and for the numbers that code computes from them."""

QUOTIENTS = ("IntTrueDiv", "FloatTrueDiv")
PARTIAL = ("FloatPow", "OpaqueUnaryFn_sqrt", "OpaqueUnaryFn_log")


def translated(expr: Symbolic, leaf: Callable[[Any], Expr], whole: Callable[[Expr], Expr] = lambda part: part) -> Expr:
    """A tracer's expression in the language. `leaf` reads its symbols and floats, `whole` what may be undefined."""
    if isinstance(expr, bool | int) or expr is S.true or expr is S.false:
        return sympy.Integer(expr if isinstance(expr, int) else bool(expr))
    if isinstance(expr, float) or expr.is_Float:
        return leaf(float(expr))
    if expr.is_Rational:
        return expr
    if expr.is_Symbol:
        return leaf(expr)
    if type(expr).__name__.endswith("ToInt") and not all(
        float(each * 2**20).is_integer() for each in expr.atoms(sympy.Float)
    ):
        raise Unreadable("a whole number depends on how a float is rounded")
    args = [translated(arg, leaf, whole) for arg in expr.args]
    if expr.is_Relational:
        return indicator(args[0], expr.rel_op, args[1])
    if (name := type(expr).__name__) in QUOTIENTS:
        return args[0] * whole(1 / args[1])
    if name not in SPELLINGS:
        raise Unreadable(f"{name} of sizes has no rule")
    return whole(SPELLINGS[name](*args)) if name in PARTIAL else SPELLINGS[name](*args)


def with_sizes(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    if not expr.args:
        return values.get(expr, expr)
    changed = rebuilt(expr, lambda child: with_sizes(child, values))
    if isinstance(changed, Max | Min):
        return _extreme(type(changed), *changed.args)
    return floor(changed.args[0]) if isinstance(changed, Floor) else changed
