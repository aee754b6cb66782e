"""Make a formula round as its author wrote it.

SymPy reorders sums and multiplies numbers out, which is exact for it and ruinous in floats: `s + (1 - m) * -1e30`
would become `(1e30 * m + s) - 1e30`.
"""

import itertools
from dataclasses import replace

import sympy
from sympy import Expr

from ..formula import Definition, Formula
from ..functions import Power
from ..indices import canonical, free_indices, is_integral, substitute
from ..nodes import Amax, Amin, Chain, Compare, Element, Index, Literal, compare
from .hoisting import Rewriter

MAX_INSTANCES = 64


def arranged(formula: Formula) -> Formula:
    return _Arranger(formula).run()


class _Arranger(Rewriter):
    def rewritten(self, definition: Definition) -> Definition:
        if definition.written is None:
            return definition
        return replace(definition, body=self._with_named_candidates(_as_written(definition.written)))

    def _with_named_candidates(self, expr: Expr) -> Expr:
        """The winner of a maximum is found by equality, so its candidates must be computed once, and read twice."""
        if isinstance(expr, Compare):
            for side, extreme in (expr.left, expr.right), (expr.right, expr.left):
                if isinstance(extreme, (Amax, Amin)) and (values := _instance(side, extreme)):
                    named = self._with_named_candidates(extreme)
                    sides = {side: substitute(named.body, values), extreme: named}
                    return compare(sides[expr.left], expr.operator, sides[expr.right])
        args = [self._with_named_candidates(arg) for arg in expr.args]
        if isinstance(expr, (Amax, Amin)) and not isinstance(args[0], Element) and not args[0].is_number:
            args[0] = self.hoist("candidates", args[0])
        return expr if tuple(args) == expr.args else expr.func(*args)


def _instance(expr: Expr, extreme: Amax | Amin) -> dict[Index, Expr]:
    """The values of the bound indices at which the body of `extreme` is `expr`; nothing if there are none."""
    options = [[each for each in free_indices(expr) if each.size == index.size] for index in extreme.indices]
    for choice in itertools.islice(itertools.product(*options), MAX_INSTANCES):
        values = dict(zip(extreme.indices, choice, strict=True))
        if canonical(substitute(extreme.body, values)) == canonical(expr):
            return values
    return {}


def _as_written(written: Expr) -> Expr:
    """Evaluate, with a `Chain` wherever SymPy would regroup."""
    if isinstance(written, Literal):
        return written.value
    if not written.args or isinstance(written, Element):
        return written
    args = [_as_written(arg) for arg in written.args]
    if written.is_Add:
        plain = sympy.Add(*args)
        is_regrouped = len(args) > 2 or any(arg.is_Add for arg in args)
        return Chain(*args) if is_regrouped and not plain.is_number and not is_integral(plain) else plain
    if written.is_Mul and sum(not arg.is_number for arg in args) == 1:
        args = [grouped(arg) for arg in args]
    if written.is_Pow:
        return _power(*args)
    return written.func(*args)


def grouped(expr: Expr) -> Expr:
    """A sum in brackets that SymPy will not open."""
    return Chain(*expr.args) if expr.is_Add and not expr.is_number and not is_integral(expr) else expr


def _power(base: Expr, exponent: Expr) -> Expr:
    if not exponent.is_number and all(entry.choices for entry in exponent.atoms(Element)):
        return Power(base, exponent)
    if base.is_Mul and not base.is_number and exponent != -1:
        return Chain(base) ** exponent  # (a / b)^4 is finite where a^4 is not
    return base**exponent
