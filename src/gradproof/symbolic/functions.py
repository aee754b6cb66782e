"""The scalar functions: one row each, with slopes, kinks and spellings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import sympy
from sympy import Expr, S

from .nodes import Node, Where, compare


class Sigmoid(Node):
    pass


class _Exact(Node):
    """Evaluated on exact numbers, so that a size such as `floor(T / 2)` becomes a number when T does."""

    exact: ClassVar[Callable[..., Any]]

    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        return cls.exact(*args) if all(arg.is_Rational for arg in args) else None


class Abs(_Exact):
    exact = sympy.Abs


class Sign(Node):
    pass


class Floor(_Exact):
    exact = sympy.floor


class Round(Node):
    """To the nearest integer; halves go to the even one."""


class Max(_Exact):
    exact = max


class Min(_Exact):
    exact = min


class Clip(_Exact):
    """`Clip(x, low, high)` is `Min(Max(x, low), high)`, with the whole gradient to x on the closed interval."""

    exact = staticmethod(lambda x, low, high: min(max(x, low), high))


class LogAddExp(Node):
    """`log(exp(a) + exp(b))`."""


class Shift(Node):
    """What `stabilise` subtracts from exponents: its argument, or 0 if that is not finite. It has no gradient."""


class Power(Node):
    """A power whose exponent has no gradient. Unlike SymPy's, its slope is 0 wherever the exponent is, also at 0^0."""


INTERNAL = (LogAddExp, Shift, Power)
"""Not in the language: only code generation has these."""


@dataclass(frozen=True)
class Rule:
    name: str
    arity: int
    slopes: Callable[..., tuple[Expr, ...]]
    """The partial derivative for each argument. At a kink it is torch's."""
    numpy: str
    torch: str
    kinks: Callable[..., tuple[Expr, ...]] = lambda *args: ()
    """Expressions that are zero at a kink or a jump; for a staircase, at a few of them."""


def _share(a: Expr, b: Expr) -> Expr:
    """The slope of max(a, b) in a: a tie splits it."""
    return Where(compare(a, ">=", b), Where(compare(a, "==", b), S.Half, 1), 0)


def _clip_slopes(x: Expr, low: Expr, high: Expr) -> tuple[Expr, ...]:
    return (
        Where(compare(x, ">=", low), Where(compare(x, "<=", high), 1, 0), 0),
        Where(compare(x, "<", low), Where(compare(low, "<=", high), 1, 0), 0),
        Where(compare(Max(x, low), ">", high), 1, 0),
    )


def _power_slopes(base: Expr, exponent: Expr) -> tuple[Expr, ...]:
    return Where(compare(exponent, "!=", 0), exponent * Power(base, exponent - 1), 0), S.Zero


def _flat(u: Expr) -> tuple[Expr, ...]:
    return (S.Zero,)


def _at_zero(u: Expr) -> tuple[Expr, ...]:
    return (u,)


def _at_tie(a: Expr, b: Expr) -> tuple[Expr, ...]:
    return (a - b,)


def _smooth(function: type, numpy: str = "") -> Rule:
    """A row whose slope SymPy knows."""
    name = function.__name__
    return Rule(name, 1, lambda u: (function(u, evaluate=False).fdiff(),), numpy or f"np.{name}", f"torch.{name}")


RULES: dict[type, Rule] = {
    **{function: _smooth(function) for function in (sympy.exp, sympy.log, sympy.tanh, sympy.sin, sympy.cos)},
    sympy.erf: _smooth(sympy.erf, "scipy.special.erf"),
    Sigmoid: Rule("sigmoid", 1, lambda u: (Sigmoid(u) * (1 - Sigmoid(u)),), "_sigmoid", "torch.sigmoid"),
    Abs: Rule("abs", 1, lambda u: (Sign(u),), "np.abs", "torch.abs", _at_zero),
    Sign: Rule("sign", 1, _flat, "np.sign", "torch.sign", _at_zero),
    Floor: Rule("floor", 1, _flat, "np.floor", "torch.floor", lambda u: (u + 1, u, u - 1)),
    Round: Rule("round", 1, _flat, "np.rint", "torch.round", lambda u: (u + S.Half, u - S.Half, u - 3 * S.Half)),
    Max: Rule("max", 2, lambda a, b: (_share(a, b), _share(b, a)), "np.maximum", "torch.maximum", _at_tie),
    Min: Rule("min", 2, lambda a, b: (_share(b, a), _share(a, b)), "np.minimum", "torch.minimum", _at_tie),
    Clip: Rule("clip", 3, _clip_slopes, "np.clip", "torch.clamp", lambda x, low, high: (x - low, x - high)),
    LogAddExp: Rule("logaddexp", 2, lambda a, b: (Sigmoid(a - b), Sigmoid(b - a)), "np.logaddexp", "torch.logaddexp"),
    Power: Rule("power", 2, _power_slopes, "np.power", "torch.pow"),
    Shift: Rule("shift", 1, _flat, "_finite", "_finite"),
}
