"""Putting the engine's expressions in the order in which a person would write them.

The result is unevaluated, and built as the parser builds an as-written expression, so one printer serves both.
There too subscripts and sizes are evaluated, so the printers arrange those.
"""

from collections.abc import Collection, Iterable, Sequence

import sympy
from sympy import Expr, S

from ..closed import length
from ..functions import Floor
from ..indices import is_integral
from ..junctions import Junction, Test
from ..nodes import Compare, Delta, Diff, Element, Index, Literal, Node, Reduction, Stop, Sum, Surrogate, Where
from ..notation import decimal, lower_bound_first


class Partial(Node):
    """`Partial(result, source)`: the derivative of one definition, with every other name held fixed."""


class Kept(Node):
    """Its argument, which SymPy must not merge with what is around it."""


def minus(term: Expr) -> Expr:
    return sympy.Mul(S.NegativeOne, term, evaluate=False)


def unsigned(term: Expr) -> tuple[bool, Expr]:
    """Whether an as-written term starts with a minus, and the term without it."""
    if not term.is_Mul:
        return False, term
    first, *rest = term.args
    if first is S.NegativeOne:
        return True, times(rest)
    negative, first = unsigned(first)
    return negative, times([first, *rest]) if negative else term


def times(factors: Sequence[Expr]) -> Expr:
    return sympy.Mul(*factors, evaluate=False)


def plus(terms: Iterable[Expr]) -> Expr:
    """As-written terms in the order given, without brackets or zeros."""
    flat = [part for term in terms for part in (term.args if term.is_Add else [term]) if part is not S.Zero]
    return sympy.Add(*flat, evaluate=False)


def is_divisor(factor: Expr) -> bool:
    return bool(factor.is_Pow and factor.exp is S.NegativeOne)


def chained(test: Test) -> Test:
    """With two bounds on one value turned to form a chain: `low <= x < high`."""
    if not isinstance(test, Junction) or test.word != "and":
        return test
    return Junction("and", (*map(lower_bound_first, test.parts, test.parts[1:]), test.parts[-1]))


class Arranger:
    def __init__(self, names: Sequence[str], gradients: Collection[str]) -> None:
        """`names` are the arrays in the order of the file."""
        self._places = {name: place for place, name in enumerate(names)}
        self._gradients = gradients

    def __call__(self, expr: Expr) -> Expr:
        if isinstance(expr, Element) or (expr.is_Atom and not expr.is_Rational):
            return expr
        if isinstance(expr, (Kept, Stop, Surrogate)):  # Once a formula is differentiated, only values matter.
            return self(expr.args[0])
        if expr.is_Add:
            return plus(map(self, self.terms(expr)))
        if expr.is_Mul or expr.is_Rational or _is_reciprocal(expr):
            return self._product(expr)
        if expr.is_Pow and expr.exp is S.Half:
            return sympy.Pow(self(expr.base), S.Half, evaluate=False)
        if isinstance(expr, Floor) and is_integral(expr) and expr.args[0].is_Add:  # A size holds it multiplied out.
            top, bottom = map(self, expr.args[0].as_numer_denom())
            divisor = [sympy.Pow(bottom, S.NegativeOne, evaluate=False)] * (bottom != 1)
            return Floor(times([top, *divisor]), evaluate=False)
        args = [self(arg) for arg in expr.args]
        if isinstance(expr, Compare):
            return Compare(*args)
        if (position := _signed_part(expr)) is not None and (split := unsigned(args[position]))[0]:
            args[position] = split[1]
            return minus(expr.func(*args, evaluate=False))
        if isinstance(expr, Delta):
            args.sort(key=lambda side: (not side.is_Symbol, side.is_Symbol and side.name.endswith("'")))
        return expr.func(*args, evaluate=False)

    def terms(self, expr: Expr) -> list[Expr]:
        """Still evaluated, in the order in which they are written."""
        return sorted(sympy.Add.make_args(expr), key=self._term_order)

    def _product(self, expr: Expr) -> Expr:
        number, rest = expr.as_coeff_Mul()
        negative, number = bool(number < 0), abs(number)
        digits = decimal(number)
        top, bottom = (Literal(digits), S.One) if digits else number.as_numer_denom()
        over, under = [top] * (top != 1), [bottom] * (bottom != 1)
        for factor in sorted(sympy.Mul.make_args(rest), key=self._factor_order) if rest != 1 else ():
            flipped, arranged = unsigned(self(factor.base**-factor.exp if _is_reciprocal(factor) else factor))
            negative ^= flipped
            (under if _is_reciprocal(factor) else over).append(arranged)
        divisor = [sympy.Pow(times(under), S.NegativeOne, evaluate=False)] if under else []
        whole = times([*(over or [S.One]), *divisor])
        return minus(whole) if negative else whole

    def _place(self, expr: Expr) -> int:
        return max((self._places.get(entry.name, -1) for entry in expr.atoms(Element)), default=-1)

    def _term_order(self, term: Expr) -> tuple[object, ...]:
        """x - mu, var + eps, 1 + exp(x); and of longer terms, those with fewer sums first."""
        rank = 0 if isinstance(term, (Element, Index, Floor)) else 3 if term.is_Atom else 2
        rank = 1 if term.is_Number and term > 0 else 4 if term.is_Number else rank
        negative = bool(term.as_coeff_Mul()[0] < 0)
        return negative, rank, len(term.atoms(Reduction)), -len(term.atoms(Delta)), length(term), term.sort_key()

    def _factor_order(self, factor: Expr) -> tuple[object, ...]:
        """Numbers and sizes, entries, brackets and functions, deltas, gradients, and last whatever holds a sum."""
        base = factor.base if factor.is_Pow else factor
        kinds = [
            factor.is_number,
            not factor.has(Element, Delta),
            isinstance(base, Element) and base.name not in self._gradients,
            not factor.has(Delta, Reduction, Diff) and not self._has_gradient(factor),
            isinstance(factor, Delta),
            not factor.has(Reduction),
            True,
        ]
        return kinds.index(True), isinstance(factor, Reduction), self._place(factor), factor.sort_key()

    def _has_gradient(self, expr: Expr) -> bool:
        return any(entry.name in self._gradients for entry in expr.atoms(Element))


def _is_reciprocal(factor: Expr) -> bool:
    return bool(factor.is_Pow and factor.exp.is_Rational and factor.exp < 0)


def _signed_part(expr: Expr) -> int | None:
    """The position of an argument whose sign may stand in front of the whole."""
    if isinstance(expr, Where) and S.Zero in expr.args[1:]:
        return 1 if expr.args[2] is S.Zero else 2
    return 0 if isinstance(expr, Sum) else None
