"""Rewrite logarithms and quotients of exponentials so that they cannot overflow.

Such a value is carried as `mantissa * exp(exponent)`. A sum takes out the size of its largest term, a quotient
subtracts exponents, and a logarithm adds the exponent back. The value does not depend on what a sum takes out, so
derivatives of every order stay right when that shift is held constant.
"""

from functools import cache, reduce
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..functions import Abs, Clip, LogAddExp, Logistic, Max, Shift, Sigmoid, weighted_exp
from ..indices import entry_limits, free_indices, rebound, substitute
from ..nodes import Amax, Chain, Delta, Element, Sum, Where, compare, is_bracket, names_in, rebuilt
from .arrange import grouped
from .hoisting import Rewriter

MAX_WEIGHT_SHIFT = 40
"""How far the size of a weight may move a shift: the exponential that it multiplies must stay finite in float32."""
MAX_UNFOLDINGS = 4

_SUMS = (sympy.Add, Chain)


class _Scaled(NamedTuple):
    mantissa: Expr
    exponent: Expr = S.Zero
    is_weighted: bool = False
    """The exponent is a shift that weights helped to set."""


class _Aim(NamedTuple):
    """The exponent that a numerator should have, to cancel that of the rest of its quotient."""

    exponent: Expr
    unfoldings: int = MAX_UNFOLDINGS


def stabilised(formula: Formula) -> Formula:
    return _Stabiliser(formula).run().pruned()


class _Stabiliser(Rewriter):
    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        self.bodies: dict[str, Definition] = {}
        self.scaled: dict[str, _Scaled] = {}
        self.degrees: dict[str, Expr | None] = {}
        self.carried = {name for each in formula.recurrences for name in each.carried}
        self.rewrite = cache(self._rewrite)
        self.degree = cache(self._degree)
        self.split = cache(self._split)

    def rewritten(self, definition: Definition) -> Definition:
        name, body = definition.name, self._with_sigmoids(definition.body)
        if name in self.carried:  # Later steps read its value, so that must be finite anyway.
            return definition.with_body(self.rewrite(body))
        self.bodies[name], self.degrees[name] = definition.with_body(body), self.degree(body)
        if self._is_exponential(body):
            mantissa, exponent, is_weighted = self.split(body)
            self.scaled[name] = _Scaled(self.short(mantissa), self.short(exponent), is_weighted)
        return definition.with_body(self.rewrite(body))

    def _degree(self, expr: Expr) -> Expr | None:
        """How many exponentials `expr` multiplies, less those that it divides by: 0 for a softmax.

        None if it is not worth carrying with an exponent.
        """
        if isinstance(expr, Element):
            return self.degrees.get(expr.name)
        if isinstance(expr, sympy.exp):
            return None if expr.is_number else S.One
        if expr.is_Pow:
            return None if not expr.exp.is_number or (base := self.degree(expr.base)) is None else base * expr.exp
        if not isinstance(expr, (*_SUMS, sympy.Mul, Sum, Where, Max)):
            return None
        parts = (
            [expr.body]
            if isinstance(expr, Sum)
            else [each for each in expr.args[isinstance(expr, Where) :] if each != 0]
        )
        degrees = [degree for degree in map(self.degree, parts) if degree is not None]
        if not degrees or expr.is_Mul or is_bracket(expr):
            return sympy.Add(*degrees) if degrees else None
        if max(degrees) > 0:
            return max(degrees)
        # Probabilities that are added may all underflow. Values that are averaged with them are ordinary values.
        factors = _factors(expr.body) if isinstance(expr, Sum) else parts
        is_pure = all(
            self._is_exponential(each) or (isinstance(expr, Sum) and not each.has(Element)) for each in factors
        )
        return max(degrees) if is_pure and not isinstance(expr, Max) else None

    def _is_exponential(self, expr: Expr) -> bool:
        return self.degree(expr) is not None

    def _grows(self, expr: Expr) -> bool:
        """Whether `expr` is an exponential that nothing has normalised."""
        return bool((self.degree(expr) or 0) > 0)

    def _exponentials(self, expr: Expr) -> list[Expr]:
        return [factor for factor in _factors(expr) if self._is_exponential(factor)]

    def _divides(self, expr: Expr) -> bool:
        """Whether `expr` divides by an exponential, or multiplies one by a quotient that has a name."""
        factors = self._exponentials(expr) if expr.is_Mul or expr.is_Pow else []
        if any(map(_is_pole, factors)):
            return True
        return {self._grows(factor) for factor in factors} == {True, False}

    def _unfolded(self, expr: Expr) -> Expr:
        if is_bracket(expr):
            return self._unfolded(expr.args[0])
        while isinstance(expr, Element) and expr.name in self.bodies:
            if entry_limits(expr, self.bodies[expr.name].sizes):
                break
            expr = self.bodies[expr.name].body_at(expr.subscripts)
        return expr

    def _with_sigmoids(self, expr: Expr) -> Expr:
        """`1 / (1 + exp(u))` is a sigmoid, unless another exponential in the product has to cancel against it."""
        if expr.is_Mul and len(self._exponentials(expr)) > 1:
            return self._with_sigmoids_inside(expr)
        if expr.is_Pow and expr.exp == -1 and isinstance(rest := expr.base - 1, sympy.exp):
            return Logistic(-self._with_sigmoids(rest.args[0]))
        return rebuilt(expr, self._with_sigmoids)

    def _with_sigmoids_inside(self, expr: Expr) -> Expr:
        return rebuilt(expr, self._with_sigmoids_inside if expr.is_Mul or is_bracket(expr) else self._with_sigmoids)

    def _rewrite(self, expr: Expr) -> Expr:
        if isinstance(expr, sympy.log):
            large, small = self._log(expr.args[0])
            return Chain(large, small) if large != 0 and small != 0 else large + small
        if self._divides(expr):
            return _relative(self.split(expr, _Aim(S.Zero)), S.Zero)
        if isinstance(expr, _SUMS):
            # In x - logsumexp(x), the shift must meet x first: added to the small part, it would swallow that.
            # But beside another reader of it, as in l - amax(l), a name has to keep the one value that is stored.
            stored = self.formula.needed_by(
                name for term in expr.args if not self._logarithm(term) for name in names_in(term)
            )
            large, small = zip(*(self._in_two_parts(term, stored) for term in expr.args), strict=True)
            if any(part != 0 for part in small):
                return Chain(*large, *(part for part in small if part != 0))
        return rebuilt(expr, self.rewrite)

    def _logarithm(self, term: Expr) -> list[Expr]:
        """The argument, if the term is a multiple of the logarithm of something that grows."""
        plain = self._unfolded(term.as_coeff_Mul()[1])
        return list(plain.args) if isinstance(plain, sympy.log) and self._grows(plain.args[0]) else []

    def _in_two_parts(self, term: Expr, stored: set[str]) -> tuple[Expr, Expr]:
        scale, rest = term.as_coeff_Mul()
        for argument in () if isinstance(rest, Element) and rest.name in stored else self._logarithm(term):
            large, small = self._log(argument)
            if large != 0 and small != 0:
                return scale * grouped(large), scale * small
        return self.rewrite(term), S.Zero

    def _log(self, argument: Expr) -> tuple[Expr, Expr]:
        """The logarithm as a sum of two parts, of which the first may be large."""
        plain = self._unfolded(argument)
        for sign, probability in (-1, plain), (1, self._unfolded(1 - plain)):
            if isinstance(probability, Sigmoid | Logistic):
                return -LogAddExp(0, sign * self.rewrite(probability.args[0])), S.Zero
        if not self._is_exponential(argument):
            return S.Zero, sympy.log(self.rewrite(argument))
        if isinstance(plain, _SUMS) and len(plain.args) == 2:
            # Adding to the larger term first would lose a small one altogether.
            terms = [self.split(term) for term in plain.args]
            if all(
                term.mantissa.is_number and term.mantissa.is_positive and not _may_be_hidden(term) for term in terms
            ):
                return LogAddExp(*(term.exponent + sympy.log(term.mantissa) for term in terms)), S.Zero
        mantissa, exponent, _ = self.split(argument)
        return exponent, sympy.log(mantissa)

    def _split(self, expr: Expr, aim: _Aim | None = None) -> _Scaled:
        if not self._is_exponential(expr):
            return _Scaled(self.rewrite(expr))
        if aim and not self.split(expr).is_weighted:
            return self.split(expr)
        if is_bracket(expr):
            return self.split(expr.args[0], aim)
        if isinstance(expr, sympy.exp):
            return _Scaled(S.One, grouped(self.rewrite(expr.args[0])))
        if isinstance(expr, Element):
            return self._split_entry(expr, aim)
        if expr.is_Pow:
            mantissa, exponent, _ = self.split(expr.base)
            stays_whole = mantissa.is_Mul and (expr.exp < 0 or not expr.exp.is_integer)
            return _Scaled((Chain(mantissa) if stays_whole else mantissa) ** expr.exp, exponent * expr.exp)
        if expr.is_Mul:
            return self._split_product(expr.args, aim)
        if isinstance(expr, Where):
            return self._split_branches(expr, aim)
        return self._split_sum(expr, aim) if isinstance(expr, Sum) else self._split_terms(expr, aim)

    def _split_entry(self, entry: Element, aim: _Aim | None) -> _Scaled:
        definition = self.bodies[entry.name]
        if aim and aim.unfoldings:
            part = self.split(definition.body_at(entry.subscripts), _Aim(aim.exponent, aim.unfoldings - 1))
        else:
            values = dict(zip(definition.indices, entry.subscripts, strict=True))
            mantissa, exponent, is_weighted = self.scaled[entry.name]
            part = _Scaled(substitute(mantissa, values), substitute(exponent, values), is_weighted)
        on_axis = reduce(lambda rest, test: Where(test, rest, S.NaN), entry_limits(entry, definition.sizes), S.One)
        return part._replace(mantissa=part.mantissa * on_axis)

    def _split_product(self, factors: tuple[Expr, ...], aim: _Aim | None) -> _Scaled:
        # Each weight stands alone, so that one of zero also hides the term from the gradients of the others.
        factors = tuple(part for each in factors for part in (_factors(each) if _is_plain_product(each) else [each]))
        parts = [self.split(factor) for factor in factors]
        weighted = [n for n, part in enumerate(parts) if part.is_weighted]
        if aim and weighted:
            others = sympy.Add(*(part.exponent for n, part in enumerate(parts) if n != weighted[0]))
            parts[weighted[0]] = self.split(factors[weighted[0]], aim._replace(exponent=aim.exponent - others))
        mantissas, exponents, _ = zip(*parts, strict=True)
        return _Scaled(sympy.Mul(*mantissas), sympy.Add(*exponents), bool(weighted))

    def _split_branches(self, where: Where, aim: _Aim | None) -> _Scaled:
        test, branches = self.rewrite(where.args[0]), [self.split(branch, aim) for branch in where.args[1:]]
        for zero, other in (0, 1), (1, 0):
            if branches[zero].mantissa is S.Zero:
                mantissa = branches[other].mantissa
                branches[zero] = _Scaled(mantissa if mantissa.is_number else S.Zero, S.NegativeInfinity)
        mantissas, exponents, weighted = zip(*branches, strict=True)
        return _Scaled(Where(test, *mantissas), Where(test, *exponents), any(weighted))

    def _split_terms(self, expr: Expr, aim: _Aim | None) -> _Scaled:
        terms = [self.split(term, aim) for term in expr.args]
        is_weighted = any(term.is_weighted or _weights(term.mantissa) for term in terms)
        if aim:
            shift = aim.exponent
        elif len({term.exponent for term in terms}) == 1:
            shift = terms[0].exponent
        else:
            # A negative term of a maximum is not its value, however large.
            sizes = (_size(term, _weights(term.mantissa), signed=isinstance(expr, Max)) for term in terms)
            shift = self.hoist("shift", Shift(reduce(Max, dict.fromkeys(sizes))))
        return _Scaled(self.hoist("scaled", expr.func(*(_relative(term, shift) for term in terms))), shift, is_weighted)

    def _split_sum(self, summed: Sum, aim: _Aim | None) -> _Scaled:
        summed = rebound(summed, {index.name for index in free_indices(aim.exponent)}) if aim else summed
        term = self.split(summed.body, aim)
        weights = [each for each in _weights(term.mantissa) if not free_indices(each).isdisjoint(summed.indices)]
        candidates = _size(term, weights)
        if aim:
            shift = aim.exponent
        elif free_indices(term.exponent).isdisjoint(summed.indices):
            shift = term.exponent
        else:
            shift = self.hoist("shift", Shift(Amax(candidates, *summed.indices)))
        total = self.hoist("sum", Sum(_relative(term, shift), *summed.indices))
        return _Scaled(total, shift, term.is_weighted or bool(weights))


def _factors(expr: Expr) -> list[Expr]:
    return [part for arg in expr.args for part in _factors(arg)] if expr.is_Mul or is_bracket(expr) else [expr]


def _is_pole(factor: Expr) -> bool:
    return bool(factor.is_Pow and factor.exp.is_negative)


def _is_plain_product(expr: Expr) -> bool:
    return is_bracket(expr) and not any(_is_pole(factor) or factor.is_Add for factor in _factors(expr))


def _may_be_hidden(term: _Scaled) -> bool:
    return bool(term.exponent.has(S.NegativeInfinity))


def _weights(mantissa: Expr) -> list[Expr]:
    """The factors that may be zero."""
    factors = [each for each in sympy.Mul.make_args(mantissa) if not (each.is_number or each.is_positive)]
    return [each for each in factors if not _is_pole(each) and not isinstance(each, Delta)]


def _size(term: _Scaled, weights: list[Expr], *, signed: bool = False) -> Expr:
    """About the logarithm of the term; minus infinity where a weight or a delta hides it."""
    size = term.exponent
    if weights:
        size += Clip(sympy.Add(*(sympy.log(Abs(weight)) for weight in weights)), -MAX_WEIGHT_SHIFT, MAX_WEIGHT_SHIFT)
    tests = [compare(term.mantissa, ">", 0)] if signed else [compare(weight, "!=", 0) for weight in weights]
    deltas = [factor for factor in sympy.Mul.make_args(term.mantissa) if isinstance(factor, Delta)]
    # With the deltas outermost, each segment gets its shift by a scatter.
    for test in (*tests, *(compare(delta.args[0], "==", delta.args[1]) for delta in deltas)):
        size = Where(test, size, S.NegativeInfinity)
    return size


def _relative(term: _Scaled, shift: Expr) -> Expr:
    """The term over `exp(shift)`. A weight that the shift cannot have ignored stays a factor, for a matrix product."""
    exponent = S.Zero if term.exponent == shift else term.exponent - shift
    weights = [
        each for each in _weights(term.mantissa) if exponent != 0 and free_indices(each) <= free_indices(exponent)
    ]
    others = (factor for factor in sympy.Mul.make_args(term.mantissa) if factor not in weights)
    return sympy.Mul(*others, weighted_exp(exponent, *weights))
