"""Rewrite logarithms and quotients of exponentials so that they cannot overflow.

Such a value is carried as `mantissa * exp(exponent)`. A sum takes out its largest exponent, a quotient subtracts
exponents, and a logarithm adds the exponent back. The value does not depend on what a sum takes out, so derivatives
of every order stay right when that shift is held constant.
"""

from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

import sympy
from sympy import Expr, S

from .formula import Definition, Formula
from .functions import LogAddExp, Max, Shift, Sigmoid
from .indices import canonical, free_indices, fresh_name, ordered_indices, substitute
from .nodes import Amax, Element, Index, Sum, Where, rebuilt


class _Scaled(NamedTuple):
    mantissa: Expr
    exponent: Expr = S.Zero


def stabilised(formula: Formula) -> Formula:
    return _Stabiliser(formula).run()


class _Stabiliser:
    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.definitions: list[Definition] = []
        self.hoisted: dict[Expr, str] = {}
        self.owner = ""
        self.scaled_definitions: dict[str, _Scaled] = {}
        self.growing: set[str] = set()
        self.exponential: set[str] = set()
        self.rewrite = cache(self._rewrite)

    def run(self) -> Formula:
        for definition in self.formula.definitions:
            name = self.owner = definition.name
            if self._is_exponential(definition.body):
                self.exponential.add(name)
                self.scaled_definitions[name] = self._split(definition.body)
            if self._grows(definition.body):
                self.growing.add(name)
            self.definitions.append(definition.with_body(self.rewrite(definition.body)))
        return replace(self.formula, definitions=tuple(self.definitions)).pruned()

    def _grows(self, expr: Expr) -> bool:
        """Whether `expr` is an exponential that nothing has normalised, or a sum or multiple of one."""
        if isinstance(expr, Element):
            return expr.name in self.growing
        if expr.is_Pow:
            return bool(expr.exp.is_positive) and self._grows(expr.base)
        if expr.is_Mul and self._divides(expr):
            return False
        if isinstance(expr, (sympy.Add, sympy.Mul, Sum, Where)):
            return any(map(self._grows, expr.args))
        return isinstance(expr, sympy.exp) and not expr.is_number

    def _is_exponential(self, expr: Expr) -> bool:
        """Whether `expr` is worth carrying with an exponent: it grows, or is a product of powers of what does."""
        if isinstance(expr, Element):
            return expr.name in self.exponential
        if expr.is_Pow:
            return expr.exp.is_number and self._is_exponential(expr.base)
        return any(map(self._is_exponential, expr.args)) if expr.is_Mul else self._grows(expr)

    def _divides(self, expr: Expr) -> bool:
        factors = sympy.Mul.make_args(expr)
        return any(factor.is_Pow and factor.exp.is_negative and self._is_exponential(factor) for factor in factors)

    def _unfolded(self, expr: Expr) -> Expr:
        while isinstance(expr, Element) and expr.name in self.formula.defined:
            expr = self.formula.defined[expr.name].body_at(expr.subscripts)
        return expr

    def _rewrite(self, expr: Expr) -> Expr:
        if isinstance(expr, sympy.log):
            return self._log(expr.args[0])
        if self._divides(expr):
            mantissa, exponent = self._split(expr)
            return mantissa * sympy.exp(exponent)
        return rebuilt(expr, self.rewrite)

    def _log(self, argument: Expr) -> Expr:
        plain = self._unfolded(argument)
        for sign, probability in (-1, plain), (1, self._unfolded(1 - plain)):
            if isinstance(probability, Sigmoid):
                return -LogAddExp(0, sign * self.rewrite(probability.args[0]))
        if not self._is_exponential(argument):
            return sympy.log(self.rewrite(argument))
        if plain.is_Add and len(plain.args) == 2:
            # Adding to the larger term first would lose a small one altogether.
            terms = [self._split(term) for term in plain.args]
            if all(term.mantissa.is_positive for term in terms):
                return LogAddExp(*(term.exponent + sympy.log(term.mantissa) for term in terms))
        mantissa, exponent = self._split(argument)
        return sympy.log(mantissa) + exponent

    def _split(self, expr: Expr) -> _Scaled:
        if not self._is_exponential(expr):
            return _Scaled(self.rewrite(expr))
        if isinstance(expr, sympy.exp):
            return _Scaled(S.One, self.rewrite(expr.args[0]))
        if isinstance(expr, Element):
            values = dict(zip(self.formula.defined[expr.name].indices, expr.subscripts, strict=True))
            return _Scaled(*(substitute(part, values) for part in self.scaled_definitions[expr.name]))
        if expr.is_Pow:
            mantissa, exponent = self._split(expr.base)
            return _Scaled(mantissa**expr.exp, exponent * expr.exp)
        if expr.is_Mul:
            mantissas, exponents = zip(*map(self._split, expr.args), strict=True)
            return _Scaled(sympy.Mul(*mantissas), sympy.Add(*exponents))
        if isinstance(expr, Where):
            return self._split_branches(expr)
        if isinstance(expr, Sum):
            term = self._split(expr.body)
            varying = [index for index in expr.indices if index in free_indices(term.exponent)]
            shift = self._hoist("shift", Shift(Amax(term.exponent, *varying))) if varying else term.exponent
            return _Scaled(self._hoist("sum", Sum(_relative(term, shift), *expr.indices)), shift)
        terms = [self._split(term) if self._grows(term) else _Scaled(self.rewrite(term)) for term in expr.args]
        exponents = tuple(dict.fromkeys(term.exponent for term in terms))
        shift = exponents[0] if len(exponents) == 1 else self._hoist("shift", Shift(reduce(Max, exponents)))
        return _Scaled(self._hoist("sum", sympy.Add(*(_relative(term, shift) for term in terms))), shift)

    def _split_branches(self, where: Where) -> _Scaled:
        test, branches = self.rewrite(where.args[0]), [self._split(branch) for branch in where.args[1:]]
        for zero, other in (0, 1), (1, 0):
            if branches[zero].mantissa is S.Zero:
                # A masked entry must not set the shift, however large it is.
                mantissa = branches[other].mantissa
                branches[zero] = _Scaled(mantissa if mantissa.is_number else S.Zero, S.NegativeInfinity)
        return _Scaled(*(Where(test, *parts) for parts in zip(*branches, strict=True)))

    def _hoist(self, role: str, body: Expr) -> Element:
        """Give `body` a definition, or find the one that it has."""
        indices = ordered_indices(body)
        key = canonical(substitute(body, {index: Index(f"${n}", index.size) for n, index in enumerate(indices)}))
        if key not in self.hoisted:
            self.hoisted[key] = fresh_name(f"{self.owner}_{role}", {*self.formula.names, *self.hoisted.values()})
            self.definitions.append(Definition(self.hoisted[key], indices, body))
        return Definition(self.hoisted[key], indices, body).head


def _relative(term: _Scaled, shift: Expr) -> Expr:
    return term.mantissa * sympy.exp(term.exponent - shift)
