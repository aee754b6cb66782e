"""Rewrite logarithms and quotients of exponentials so that they cannot overflow.

Such a value is carried as `mantissa * exp(exponent)`. A sum takes out its largest exponent, a quotient subtracts
exponents, and a logarithm adds the exponent back. The value does not depend on what a sum takes out, so derivatives
of every order stay right when that shift is held constant.
"""

from functools import cache, reduce
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..functions import LogAddExp, Max, Shift, Sigmoid
from ..indices import free_indices, substitute
from ..nodes import Amax, Chain, Delta, Element, Sum, Where, compare, names_in, rebuilt
from .arrange import grouped
from .hoisting import Rewriter

_SUMS = (sympy.Add, Chain)


class _Scaled(NamedTuple):
    mantissa: Expr
    exponent: Expr = S.Zero


def stabilised(formula: Formula) -> Formula:
    return _Stabiliser(formula).run()


class _Stabiliser(Rewriter):
    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        self.bodies: dict[str, Definition] = {}
        self.scaled: dict[str, _Scaled] = {}
        self.growing: set[str] = set()
        self.varying = {argument.name for argument in formula.inputs}
        self.rewrite = cache(self._rewrite)
        self._grows = cache(self._grows_uncached)

    def rewritten(self, definition: Definition) -> Definition:
        name, body = definition.name, self._with_sigmoids(definition.body)
        self.bodies[name] = definition.with_body(body)
        if not self.varying.isdisjoint(names_in(body)):
            self.varying.add(name)
        if self._is_exponential(body):
            self.scaled[name] = self._split(body)
        if self._grows(body):
            self.growing.add(name)
        return definition.with_body(self.rewrite(body))

    def _grows_uncached(self, expr: Expr) -> bool:
        """Whether `expr` is an exponential that nothing has normalised, or a sum or multiple of one."""
        if isinstance(expr, Element):
            return expr.name in self.growing
        if expr.is_Pow:
            return bool(expr.exp.is_positive) and self._grows(expr.base)
        if expr.is_Mul and self._divides(expr):
            return False
        if isinstance(expr, (*_SUMS, sympy.Mul, Sum, Where, Max)):
            return any(map(self._grows, expr.args))
        return isinstance(expr, sympy.exp) and not expr.is_number

    def _is_exponential(self, expr: Expr) -> bool:
        """Whether `expr` is worth carrying with an exponent: it grows, or is a product of powers of what does."""
        if isinstance(expr, Element):
            return expr.name in self.scaled
        if expr.is_Pow:
            return expr.exp.is_number and self._is_exponential(expr.base)
        return any(map(self._is_exponential, expr.args)) if expr.is_Mul else self._grows(expr)

    def _divides(self, expr: Expr) -> bool:
        """Whether `expr` divides by an exponential, or multiplies one by a quotient that has a name."""
        factors = [factor for factor in sympy.Mul.make_args(expr) if self._is_exponential(factor)]
        if any(factor.is_Pow and factor.exp.is_negative for factor in factors):
            return True
        return bool(expr.is_Mul) and {self._grows(factor) for factor in factors} == {True, False}

    def _unfolded(self, expr: Expr) -> Expr:
        while isinstance(expr, Element) and expr.name in self.bodies:
            expr = self.bodies[expr.name].body_at(expr.subscripts)
        return expr

    def _with_sigmoids(self, expr: Expr) -> Expr:
        """`1 / (1 + exp(u))` is a sigmoid, unless another exponential in the product has to cancel against it."""
        if expr.is_Mul and sum(map(self._is_exponential, expr.args)) > 1:
            return rebuilt(expr, lambda factor: rebuilt(factor, self._with_sigmoids))
        if expr.is_Pow and expr.exp == -1 and isinstance(rest := expr.base - 1, sympy.exp):
            return Sigmoid(-self._with_sigmoids(rest.args[0]))
        return rebuilt(expr, self._with_sigmoids)

    def _rewrite(self, expr: Expr) -> Expr:
        if isinstance(expr, sympy.log):
            large, small = self._log(expr.args[0])
            return Chain(large, small) if large != 0 and small != 0 else large + small
        if self._divides(expr):
            mantissa, exponent = self._split(expr)
            return mantissa * sympy.exp(exponent)
        if isinstance(expr, _SUMS):
            # In x - logsumexp(x), the shift must meet x first: added to the small part, it would swallow that.
            large, small = zip(*map(self._in_two_parts, expr.args), strict=True)
            if any(part != 0 for part in small):
                return Chain(*large, *(part for part in small if part != 0))
        return rebuilt(expr, self.rewrite)

    def _in_two_parts(self, term: Expr) -> tuple[Expr, Expr]:
        scale, rest = term.as_coeff_Mul()
        if isinstance(plain := self._unfolded(rest), sympy.log) and self._grows(plain.args[0]):
            large, small = self._log(plain.args[0])
            if large != 0 and small != 0:
                return scale * grouped(large), scale * small
        return self.rewrite(term), S.Zero

    def _log(self, argument: Expr) -> tuple[Expr, Expr]:
        """The logarithm as a sum of two parts, of which the first may be large."""
        plain = self._unfolded(argument)
        for sign, probability in (-1, plain), (1, self._unfolded(1 - plain)):
            if isinstance(probability, Sigmoid):
                return -LogAddExp(0, sign * self.rewrite(probability.args[0])), S.Zero
        if not self._is_exponential(argument):
            return S.Zero, sympy.log(self.rewrite(argument))
        if isinstance(plain, _SUMS) and len(plain.args) == 2:
            # Adding to the larger term first would lose a small one altogether.
            terms = [self._split(term) for term in plain.args]
            if all(term.mantissa.is_positive for term in terms):
                return LogAddExp(*(term.exponent + sympy.log(term.mantissa) for term in terms)), S.Zero
        mantissa, exponent = self._split(argument)
        return exponent, sympy.log(mantissa)

    def _split(self, expr: Expr) -> _Scaled:
        if not self._is_exponential(expr):
            return _Scaled(self.rewrite(expr))
        if isinstance(expr, sympy.exp):
            return _Scaled(S.One, grouped(self.rewrite(expr.args[0])))
        if isinstance(expr, Element):
            values = dict(zip(self.bodies[expr.name].indices, expr.subscripts, strict=True))
            return _Scaled(*(substitute(part, values) for part in self.scaled[expr.name]))
        if expr.is_Pow:
            mantissa, exponent = self._split(expr.base)
            return _Scaled(mantissa**expr.exp, exponent * expr.exp)
        if expr.is_Mul:
            return self._split_product(expr.args)
        if isinstance(expr, Where):
            return self._split_branches(expr)
        if isinstance(expr, Sum):
            return self._split_sum(expr)
        terms = [self._split(term) if self._grows(term) else _Scaled(self.rewrite(term)) for term in expr.args]
        exponents = list(dict.fromkeys(term.exponent for term in terms))
        shift = exponents[0] if len(exponents) == 1 else self.hoist("shift", Shift(reduce(Max, exponents)))
        return _Scaled(self.hoist("scaled", expr.func(*(_relative(term, shift) for term in terms))), shift)

    def _split_product(self, factors: tuple[Expr, ...]) -> _Scaled:
        parts = [self._split(factor) for factor in factors]
        # A factor with no gradient may be a mask, and an entry that it hides must not set a shift.
        masks = [
            part.mantissa
            for factor, part in zip(factors, parts, strict=True)
            if free_indices(factor) and self.varying.isdisjoint(names_in(factor))
            if not isinstance(factor, Delta) and not self._is_exponential(factor)
        ]
        exponents = []
        for factor, (_, exponent) in zip(factors, parts, strict=True):
            for mask in masks if self._grows(factor) else ():
                exponent = Where(compare(mask, "!=", 0), exponent, S.NegativeInfinity)
            exponents.append(exponent)
        return _Scaled(sympy.Mul(*(part.mantissa for part in parts)), sympy.Add(*exponents))

    def _split_branches(self, where: Where) -> _Scaled:
        test, branches = self.rewrite(where.args[0]), [self._split(branch) for branch in where.args[1:]]
        for zero, other in (0, 1), (1, 0):
            if branches[zero].mantissa is S.Zero:
                mantissa = branches[other].mantissa
                branches[zero] = _Scaled(mantissa if mantissa.is_number else S.Zero, S.NegativeInfinity)
        return _Scaled(*(Where(test, *parts) for parts in zip(*branches, strict=True)))

    def _split_sum(self, summed: Sum) -> _Scaled:
        term = self._split(summed.body)
        candidates = term.exponent
        for factor in sympy.Mul.make_args(term.mantissa):
            if isinstance(factor, Delta):  # each segment has a shift of its own
                candidates = Where(compare(factor.args[0], "==", factor.args[1]), candidates, S.NegativeInfinity)
        varying = [index for index in summed.indices if index in free_indices(candidates)]
        shift = self.hoist("shift", Shift(Amax(candidates, *varying))) if varying else term.exponent
        return _Scaled(self.hoist("sum", Sum(_relative(term, shift), *summed.indices)), shift)


def _relative(term: _Scaled, shift: Expr) -> Expr:
    return term.mantissa * sympy.exp(term.exponent - shift)
