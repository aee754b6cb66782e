"""The scalar functions. One row says all that the engine knows of one."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from inspect import signature
from typing import TYPE_CHECKING, Any

import sympy
from sympy import Expr, S

from .algebra.linear import ANY, NEGATIVE, NONNEGATIVE, POSITIVE, Signs, sign_power
from .nodes import Compare, MissingRule, Node, Where, compare, evaluated

if TYPE_CHECKING:
    from .algebra.polynomials import Poly

Exprs = tuple[Expr, ...]


@dataclass(frozen=True)
class Rule:
    name: str
    slopes: Callable[..., Exprs]
    """The partial derivative for each argument, with its value at each kink."""
    numpy: str = ""
    torch: str = ""
    """Without spellings, generated code computes `value`."""
    value: str | Callable[..., Expr] = ""
    """Exactly: the name of mpmath's function, or an expression in simpler functions."""
    law: "Callable[..., Poly] | None" = None
    """Its normal form, from the algebra and those of its arguments. Without one, proofs use that of `value`."""
    signs: Callable[..., Signs] = lambda *args: ANY
    """The signs that it can have, from those of its arguments."""
    domain: Callable[..., tuple[Compare, ...]] = lambda *args: ()
    kinks: Callable[..., Exprs] = lambda *args: ()
    """Expressions that are zero at a kink or a jump; for a staircase, at a few of them."""
    pieces: Callable[..., Exprs] = lambda *args: ()
    """Linear functions that it follows, or keeps near: a kink further on is traced back through these."""
    is_flat: bool = False
    """Its slope is zero wherever it has one."""
    scales: bool = False
    """f(c * u) = c * f(u) for c > 0, and whole numbers give whole numbers."""
    is_odd: bool = False
    """Near zero it follows its argument, and far from zero it stays small."""
    tex: str | tuple[str, str] = ""
    """LaTeX's command for it, or its fences."""
    is_internal: bool = False
    """It is not in the language."""

    @property
    def arity(self) -> int:
        return len(signature(self.slopes).parameters)


RULES: dict[type, Rule] = {}


def rule_of(node: Expr) -> Rule:
    if type(node) not in RULES:
        raise MissingRule(node)
    return RULES[type(node)]


@lru_cache(maxsize=4096)
def in_simpler_terms(node: Expr) -> Expr:
    value = rule_of(node).value
    if not callable(value):
        raise MissingRule(node)
    return value(*node.args)


class Function(Node):
    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        """Evaluated on exact numbers, so that a size such as `floor(T / 2)` becomes a number when T does."""
        rule = RULES[cls]
        if not all(arg.is_Rational for arg in args):
            return None
        if rule.scales and callable(rule.value):
            return rule.value(*args)
        return sympy.floor(*args) if cls is Floor else None


def _row(name: str, slopes: Callable[..., Exprs], *spellings: Any, **columns: Any) -> Any:
    """Add a row, and return the class of its nodes."""
    node = type(name.title().replace("_", ""), (Function,), {})
    RULES[node] = Rule(name, slopes, *spellings, **columns)
    return node


def _smooth(function: type, law: Callable[..., "Poly"], numpy: str = "", **columns: Any) -> None:
    """Add a row for one of SymPy's functions, whose slope it knows."""
    name = function.__name__
    spellings = numpy or f"np.{name}", f"torch.{name}"
    RULES[function] = Rule(name, lambda u: (function(u, evaluate=False).fdiff(),), *spellings, name, law, **columns)


def _if(left: Expr, operator: str, right: Expr | int, taken: Expr | int = 1, otherwise: Expr | int = 0) -> Expr:
    return Where(compare(left, operator, right), taken, otherwise)


def _share(a: Expr, b: Expr) -> Expr:
    """The slope of max(a, b) in a: a tie splits it."""
    return _if(a, ">=", b, _if(a, "==", b, S.Half, 1))


def _flat(u: Expr) -> Exprs:
    return (S.Zero,)


def _itself(u: Expr, *others: Expr) -> Exprs:
    return (u,)


def _positive(*args: Expr) -> tuple[Compare, ...]:
    return (compare(args[-1], ">", 0),)


def _within_one(u: Expr) -> tuple[Compare, ...]:
    return compare(u, ">=", -1), compare(u, "<=", 1)


def _atan2_slopes(y: Expr, x: Expr) -> Exprs:
    squared = x**2 + y**2
    return _if(squared, "!=", 0, x / squared), _if(squared, "!=", 0, -y / squared)


def _polygamma(order: Expr, u: Expr) -> Expr:
    n = evaluated(order)
    return (-1) ** (n + 1) * sympy.factorial(n) * Zeta(n + 1, u) if n else Digamma(u)


def _special(name: str) -> Callable[..., "Poly"]:
    return lambda algebra, *args: algebra.special(name, *args)


# fmt: off
_smooth(sympy.exp, lambda algebra, u: algebra.exp(u), signs=lambda u: POSITIVE, tex=r"\exp")
_smooth(sympy.log, lambda algebra, u: algebra.log(u), domain=_positive, tex=r"\log")
_smooth(sympy.sin, lambda algebra, u: algebra.sin(u), is_odd=True, tex=r"\sin")
_smooth(sympy.cos, lambda algebra, u: algebra.cos(u), tex=r"\cos")
_smooth(sympy.erf, lambda algebra, u: algebra.erf(u), "scipy.special.erf", signs=lambda u: u, is_odd=True)

Tanh: Any = _row(  # SymPy's own takes minutes to build when it is nested.
    "tanh", lambda u: (1 - Tanh(u) ** 2,), "np.tanh", "torch.tanh", value="tanh",
    law=lambda algebra, u: 1 - 2 * algebra.power(1 + algebra.exp(2 * u), -1), signs=lambda u: u, is_odd=True,
    tex=r"\tanh",
)
Sigmoid: Any = _row(
    "sigmoid", lambda u: (Sigmoid(u) * (1 - Sigmoid(u)),), "_sigmoid", "torch.sigmoid", value="sigmoid",
    law=lambda algebra, u: 1 - algebra.power(1 + algebra.exp(u), -1), signs=lambda u: POSITIVE,
)
Log1P = _row(
    "log1p", lambda u: (1 / (1 + u),), "np.log1p", "torch.log1p", value="log1p",
    law=lambda algebra, u: algebra.log(1 + u), signs=lambda u: u, domain=lambda u: (compare(u, ">", -1),),
)
Expm1 = _row(
    "expm1", lambda u: (sympy.exp(u),), "np.expm1", "torch.expm1", value="expm1",
    law=lambda algebra, u: algebra.exp(u) - 1, signs=lambda u: u,
)
Sinh: Any = _row(
    "sinh", lambda u: (Cosh(u),), "np.sinh", "torch.sinh", value="sinh",
    law=lambda algebra, u: (algebra.exp(u) - algebra.exp(-u)) * Fraction(1, 2), signs=lambda u: u, tex=r"\sinh",
)
Cosh: Any = _row(
    "cosh", lambda u: (Sinh(u),), "np.cosh", "torch.cosh", value="cosh",
    law=lambda algebra, u: (algebra.exp(u) + algebra.exp(-u)) * Fraction(1, 2), signs=lambda u: POSITIVE, tex=r"\cosh",
)
Tan: Any = _row(
    "tan", lambda u: (1 + Tan(u) ** 2,), "np.tan", "torch.tan", value="tan",
    law=lambda algebra, u: algebra.sin(u) * algebra.power(algebra.cos(u), -1),
    domain=lambda u: (compare(sympy.cos(u), "!=", 0),), tex=r"\tan",
)
Asin = _row(
    "asin", lambda u: (1 / sympy.sqrt(1 - u**2),), "np.arcsin", "torch.asin", value="asin",
    law=_special("asin"), signs=lambda u: u, domain=_within_one, is_odd=True, tex=r"\arcsin",
)
Acos = _row(
    "acos", lambda u: (-1 / sympy.sqrt(1 - u**2),), "np.arccos", "torch.acos", value="acos",
    law=lambda algebra, u: algebra.arccos(u), signs=lambda u: NONNEGATIVE, domain=_within_one, tex=r"\arccos",
)
Atan = _row(
    "atan", lambda u: (1 / (1 + u**2),), "np.arctan", "torch.atan", value="atan",
    law=_special("atan"), signs=lambda u: u, is_odd=True, tex=r"\arctan",
)
Atan2 = _row(  # It jumps where y is 0 and x is negative. At the origin it is 0, and flat.
    "atan2", _atan2_slopes, "np.arctan2", "torch.atan2", value="atan2",
    law=_special("atan2"), kinks=_itself,
)
# Generated code computes these left of zero too, between their poles. Proofs keep to the right.
Lgamma = _row(
    "lgamma", lambda u: (Digamma(u),), "scipy.special.gammaln", "torch.lgamma", value="loggamma",
    law=_special("lgamma"), domain=_positive,
)
Digamma: Any = _row(
    "digamma", lambda u: (Polygamma(1, u),), "scipy.special.digamma", "torch.digamma", value="digamma",
    law=_special("digamma"), domain=_positive,
)
Polygamma: Any = _row(  # Its order is a numeral.
    "polygamma", lambda n, u: (S.Zero, Polygamma(n + 1, u)), value=_polygamma, domain=_positive,
)
Zeta: Any = _row(  # Hurwitz's. Unlike their polygamma, NumPy's and torch's take arrays and keep the dtype.
    "zeta", lambda n, u: (S.Zero, -n * Zeta(n + 1, u)), "scipy.special.zeta", "torch.special.zeta", value="zeta",
    law=_special("zeta"), signs=lambda n, u: POSITIVE if u == POSITIVE else ANY, domain=_positive, is_internal=True,
)
Sign = _row(
    "sign", _flat, "np.sign", "_sign", value=lambda u: _if(u, ">", 0, 1, _if(u, "<", 0, -1)),
    law=lambda algebra, u: algebra.test(u, POSITIVE) - algebra.test(u, NEGATIVE), signs=lambda u: u,
    kinks=_itself, is_flat=True,
)
Abs = _row(
    "abs", lambda u: (Sign(u),), "np.abs", "torch.abs", value=lambda u: _if(u, "<", 0, -u, u),
    law=lambda algebra, u: algebra.absolute(u), signs=lambda u: sign_power(u, 2),
    kinks=_itself, pieces=lambda u: (u, -u), scales=True, tex=(r"\lvert", r"\rvert"),
)
RULES[sympy.Abs] = RULES[Abs]  # SymPy writes it for the root of an integer's square.
Floor = _row(
    "floor", _flat, "np.floor", "torch.floor", value="floor", law=lambda algebra, u: algebra.floor(u),
    kinks=lambda u: (u + 1, u, u - 1), is_flat=True, tex=(r"\lfloor", r"\rfloor"),
)
Round = _row(  # Halves go to the even neighbour.
    "round", _flat, "np.rint", "torch.round",
    value=lambda u: _if(Floor(u + S.Half), "==", u + S.Half, 2 * Floor(u / 2 + S.Half / 2), Floor(u + S.Half)),
    law=lambda algebra, u: algebra.round(u),
    kinks=lambda u: (u + S.Half, u - S.Half, u - 3 * S.Half), pieces=_itself, is_flat=True,
)
Max = _row(
    "max", lambda a, b: (_share(a, b), _share(b, a)), "np.maximum", "torch.maximum",
    value=lambda a, b: _if(a, "<", b, b, a), law=lambda algebra, a, b: algebra.maximum(a, b),
    signs=lambda a, b: Signs(max(x, y) for x in a for y in b), kinks=lambda a, b: (a - b,), scales=True, tex=r"\max",
)
Min = _row(
    "min", lambda a, b: (_share(b, a), _share(a, b)), "np.minimum", "torch.minimum",
    value=lambda a, b: _if(a, ">", b, b, a), law=lambda algebra, a, b: algebra.minimum(a, b),
    signs=lambda a, b: Signs(min(x, y) for x in a for y in b), kinks=lambda a, b: (a - b,), scales=True, tex=r"\min",
)


def _clip(name: str, slopes: Callable[..., Exprs], **columns: Any) -> Any:
    return _row(
        name, slopes, "np.clip", "torch.clamp", value=lambda x, low, high: Min(Max(x, low), high),
        kinks=lambda x, low, high: (x - low, x - high), pieces=_itself, scales=True, **columns,
    )


Clip = _clip("clip", lambda x, low, high: (
    _if(x, ">=", low, _if(x, "<=", high)), _if(x, "<", low, _if(low, "<=", high)), _if(Max(x, low), ">", high),
))
OTHER_CLIPS = (
    _clip("open_clip", is_internal=True, slopes=lambda x, low, high: (
        _if(x, ">", low, _if(x, "<", high)), _if(x, "<=", low, _if(low, "<", high)), _if(Max(x, low), ">=", high),
    )),
    _clip("tied_clip", is_internal=True, slopes=lambda x, low, high: (
        _share(x, low) * _share(high, Max(x, low)), _share(low, x) * _share(high, Max(x, low)),
        _share(Max(x, low), high),
    )),
)
"""The other conventions for the slope at a bound: none of it goes to x, or half."""

# What `numerics` rewrites to.
Logistic: Any = _row(  # A sigmoid that was typed as a quotient, whose slope is accurate in both tails.
    "logistic", lambda u: (Logistic(u) * Logistic(-u),), "_sigmoid", "torch.sigmoid", is_internal=True,
)
LogAddExp = _row(
    "logaddexp", lambda a, b: (Logistic(a - b), Logistic(b - a)), "np.logaddexp", "torch.logaddexp", is_internal=True,
)
Power: Any = _row(  # Its exponent has no gradient. Unlike SymPy's, its slope is 0 wherever the exponent is.
    "power", lambda base, n: (_if(n, "!=", 0, n * Power(base, n - 1)), S.Zero), "np.power", "torch.pow",
    is_internal=True,
)
MovingPower: Any = _row(  # Its slope is 0 at 0^0 alone: at any other base, that slope still moves with the exponent.
    "moving_power", lambda base, n: (
        _if(Abs(base) + Abs(n), "!=", 0, n * MovingPower(base, n - 1)),
        _if(base, "!=", 0, MovingPower(base, n) * sympy.log(base)),
    ), "np.power", "torch.pow", is_internal=True,
)
Shift = _row("shift", _flat, "_shift", "_shift", is_flat=True, is_internal=True)  # Its argument if finite, else 0.
# fmt: on


def weighted_exp(exponent: Expr, *weights: Expr) -> Expr:
    """`exp(exponent)` times the weights. A weight of zero makes it zero, even where the exponential overflows."""
    return WeightedExp(exponent, *weights) if weights else sympy.exp(exponent)


WeightedExp: Any = _row(
    "weighted_exp",
    lambda u, *ws: (WeightedExp(u, *ws), *(weighted_exp(u, *ws[:n], *ws[n + 1 :]) for n in range(len(ws)))),
    value=lambda u, *ws: _if(ws[0], "!=", 0, ws[0] * weighted_exp(u, *ws[1:])),
    is_internal=True,
)
