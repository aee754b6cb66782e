"""Make a formula round as its author wrote it.

SymPy reorders sums and products and multiplies numbers out, which is exact for it and ruinous in floats:
`s + (1 - m) * -1e30` would become `(1e30 * m + s) - 1e30`, and `x / s * 127` would miss 127 at `x = s`.
"""

import itertools
from dataclasses import replace
from functools import cache

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..functions import RULES, Floor, Max, MovingPower, Power, Sigmoid, Tanh, in_simpler_terms
from ..indices import canonical, entry_limits, free_indices, is_covered, is_integral, may_be_empty, substitute
from ..nodes import (
    Chain,
    Compare,
    Delta,
    Element,
    Index,
    Literal,
    Mean,
    Reduction,
    Stop,
    Sum,
    Where,
    compare,
    evaluated,
    names_in,
    parts_of,
    rebuilt,
)
from ..reducers import reducer_of
from .exact import as_fraction, whole_test
from .hoisting import MAX_OPERATIONS, Rewriter, operations

MAX_INSTANCES = 64
MAX_OPEN_FACTORS = 5
"""A longer product is taken as typed if one of its factors is as large as itself."""
MAX_CHOICES = 8
"""Each `where` in arithmetic on indices may double the cases that are computed exactly."""


def arranged(formula: Formula) -> Formula:
    return _Arranger(formula).run().pruned()


class _Arranger(Rewriter):
    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        self.fractions: dict[str, Definition] = {}
        """The definitions that are arithmetic on indices and sizes."""
        self._moving = {argument.name for argument in formula.inputs}
        """The arrays through which a gradient can reach an input."""
        self._unfolded = cache(self._with_fractions_unfolded)

    def rewritten(self, definition: Definition) -> Definition:
        recurrence = self.formula.recurrence_of(definition.name)
        together = recurrence.definitions if recurrence else [definition]
        if any(self._moves(each.body) for each in together):
            self._moving.update(each.name for each in together)
        if definition.written is None:
            return definition.with_body(self.in_parts(definition.body))
        whole = self._unfolded(definition.body)
        if not _needs_entries(definition.written) and as_fraction(whole) and operations(whole) <= MAX_OPERATIONS:
            self.fractions[definition.name] = definition.with_body(whole)
        body = self._with_named_candidates(self._as_typed(definition.written))
        if recurrence and not isinstance(body, (Tanh, Sigmoid)):
            # What has a name in a loop is kept for the gradient. Anything else is computed again.
            calls = [each for each in (*parts_of(body, Tanh), *parts_of(body, Sigmoid)) if _is_whole(each, definition)]
            body = body.xreplace({each: self.hoist(RULES[type(each)].name, each) for each in sorted(calls, key=str)})
        return replace(definition, body=body)

    def _moves(self, expr: Expr) -> bool:
        if isinstance(expr, Element):
            return expr.name in self._moving
        is_flat = isinstance(expr, Stop | Compare) or (type(expr) in RULES and RULES[type(expr)].is_flat)
        return not is_flat and any(map(self._moves, expr.args))

    def _with_fractions_unfolded(self, expr: Expr) -> Expr:
        if isinstance(expr, Element):
            definition = self.fractions.get(expr.name)
            is_read = definition is not None and not entry_limits(expr, definition.sizes)
            return definition.body_at(expr.subscripts) if definition and is_read else expr
        return rebuilt(expr, self._unfolded)

    def _as_typed(self, written: Expr, is_summed: bool = False) -> Expr:
        """Evaluate, with a `Chain` wherever SymPy would regroup. In a sum, a contraction is left open."""
        if isinstance(written, Literal):
            return written.value
        if not written.args or isinstance(written, Element):
            return written
        if (exact := self._exact(written)) is not None:
            return exact
        if _may_jump_on_a_choice(written) and (exact := self._exact_by_cases(written)) is not None:
            return compare(self.short(exact), ">", 0) if isinstance(written, Compare) else exact
        if written.is_Mul:
            return self._product(written.args, is_summed)
        is_summed = isinstance(written, Sum | Mean) or (is_summed and (written.is_Add or isinstance(written, Where)))
        args = [self._as_typed(arg, is_summed) for arg in written.args]
        args = [arg if is_summed and _is_contraction(arg) else self.short(arg) for arg in args]
        if written.is_Add:
            is_regrouped = len(args) > 2 or any(arg.is_Add for arg in args)
            is_spread = is_summed and any(map(_is_contraction, args))
            plain = sympy.Add(*args)
            is_chain = is_regrouped or (is_summed and not is_spread and not is_covered(plain))
            return Chain(*args) if is_chain and not plain.is_number and not is_integral(plain) else plain
        if isinstance(written, Mean):
            counts = (Max(index.size, 0) if may_be_empty(index) else index.size for index in written.indices)
            # SymPy would make 0 of 0 / N.
            return (Chain(0) if args[0] is S.Zero else Sum(*args)) / sympy.Mul(*counts)
        if written.is_Pow:
            is_named = _may_cancel(written.base) and isinstance(args[0], (sympy.Add, Chain))
            base = self.hoist("part", args[0]) if is_named else args[0]
            if self._moves(written.base) and self._moves(written.exp):
                return MovingPower(base, args[1])
            return _power(base, args[1], is_fixed=not self._moves(written.exp))
        return written.func(*args)

    def _exact(self, written: Expr) -> Expr | None:
        """Arithmetic on indices, with at most one rounding: that of the last division."""
        if not all(entry.choices or entry.name in self.fractions for entry in written.atoms(Element)):
            return None
        if _needs_entries(written):
            return None
        expr, rule = self._unfolded(evaluated(written)), RULES.get(type(written))
        if isinstance(expr, Compare):
            return whole_test(expr)
        if rule and rule.is_flat and type(expr) is type(written) and (fraction := as_fraction(expr.args[0])):
            if isinstance(expr, Floor):
                return Floor(fraction[0] / fraction[1])
            return self._as_typed(in_simpler_terms(expr.func(fraction[0] / fraction[1], evaluate=False)))
        if (fraction := as_fraction(expr)) is None or not (expr.is_number or fraction[1] == 1 or expr.has(sympy.Add)):
            return None
        return grouped(fraction[0], always=True) / fraction[1] if fraction[1] != 1 else fraction[0]

    def _exact_by_cases(self, written: Expr) -> Expr | None:
        """The same, with each `where` taken outside. A test becomes one or zero."""
        where = next((part for part in sympy.preorder_traversal(written) if isinstance(part, Where)), None)
        if where is None:
            exact = self._exact(written)
            return Where(exact, 1, 0) if isinstance(exact, Compare) else exact
        cases = []
        for branch in where.args[1:]:
            if (case := self._exact_by_cases(written.xreplace({where: branch}))) is None:
                return None
            cases.append(case)
        return Where(self._as_typed(where.args[0]), *cases)

    def _product(self, factors: tuple[Expr, ...], is_summed: bool) -> Expr:
        """From left to right."""

        def sealed(expr: Expr) -> Expr:
            if is_summed and _is_contraction(expr):
                return expr
            sign, rest = expr.as_coeff_Mul()
            is_product = expr.is_Mul and not expr.is_number and (abs(sign) != 1 or rest.is_Mul)
            return self.short(Chain(expr) if is_product else expr)

        result = S.One
        for factor in factors:
            divides = factor.is_Pow and factor.exp is S.NegativeOne
            value = self._as_typed(factor.base if divides else factor, is_summed)
            if divides:
                value = Chain(value) if not result.is_number and _has_inexact_reciprocal(value) else value
                result = sealed(grouped(result) if value.is_number else result) / sealed(value)
            elif S.One in (result, value):
                result *= value
            else:
                # SymPy multiplies a sum out by a number.
                pair = (grouped(result), grouped(value)) if result.is_number or value.is_number else (result, value)
                result = sympy.Mul(*(pair if S.NegativeOne in pair else map(sealed, pair)))
        return result

    def _with_named_candidates(self, expr: Expr) -> Expr:
        """The winner of a maximum is found by equality, so its candidates must be computed once, and read twice."""
        if isinstance(expr, Compare):
            for side, extreme in (expr.left, expr.right), (expr.right, expr.left):
                if _is_extreme(extreme) and (values := _instance(side, extreme)):
                    named = self._with_named_candidates(extreme)
                    sides = {side: substitute(named.body, values), extreme: named}
                    return compare(sides[expr.left], expr.operator, sides[expr.right])
        args = [self._with_named_candidates(arg) for arg in expr.args]
        if _is_extreme(expr) and not isinstance(args[0], Element) and not args[0].is_number:
            args[0] = self.hoist("candidates", args[0])
        return expr if tuple(args) == expr.args else expr.func(*args)

    def hoist(self, role: str, body: Expr) -> Expr:
        return super().hoist(role, self._with_named_candidates(body) if role == "part" else body)


def _is_whole(call: Expr, definition: Definition) -> bool:
    """Whether the function is applied to a plain entry at the indices of the definition."""
    return isinstance(call.args[0], Element) and call.args[0].subscripts == definition.indices


def _may_jump_on_a_choice(written: Expr) -> bool:
    """Whether it is a test or a staircase, of something that a few `where`s choose."""
    may_jump = isinstance(written, Compare) or (type(written) in RULES and RULES[type(written)].is_flat)
    if not may_jump or not 0 < len(parts_of(written, Where)) <= MAX_CHOICES:
        return False
    return not any(parts_of(each, Where) for each in parts_of(written, Reduction))


def _may_cancel(base: Expr) -> bool:
    """Whether two of its terms read one array. Unless it has a name, second order multiplies their slopes out."""
    return bool(base.is_Add) and sum(len(names_in(term)) for term in base.args) > len(names_in(base))


def _needs_entries(written: Expr) -> bool:
    """Whether SymPy may take it that no axis is empty: it makes `N - 1` of `sqrt((N - 1)^2)`, and 0 of `mean(i, 0)`."""
    roots = (not power.base.is_number and not evaluated(power.exp).is_Integer for power in written.atoms(sympy.Pow))
    return any(roots) or bool(parts_of(written, Mean))


def _is_contraction(expr: Expr) -> bool:
    """Whether a sum over `expr` can be had without computing `expr` itself, which would be too large."""
    if isinstance(expr, Where | sympy.Add):
        return any(map(_is_contraction, expr.args)) or (isinstance(expr, Where) and S.Zero in expr.args[1:])
    if expr.is_Mul and len(expr.args) > MAX_OPEN_FACTORS and free_indices(expr) in map(free_indices, expr.args):
        return False
    if expr.is_Mul:
        return not is_covered(expr) or any(
            isinstance(each, Delta | Where) and _is_contraction(each) for each in expr.args
        )
    return isinstance(expr, Delta)


def _has_inexact_reciprocal(divisor: Expr) -> bool:
    """SymPy would multiply by the reciprocal, which is itself rounded or may overflow."""
    if divisor.is_number:
        # No float is exactly a root, so a root is left to cancel in the slopes.
        return not (divisor.has(sympy.Pow) or (divisor.is_Rational and 1 in (abs(divisor.p), divisor.q)))
    return isinstance(divisor, sympy.exp)


def _is_extreme(expr: Expr) -> bool:
    return isinstance(expr, Reduction) and bool(reducer_of(expr).side)


def _instance(expr: Expr, extreme: Reduction) -> dict[Index, Expr]:
    """The values of the bound indices at which the body of `extreme` is `expr`; nothing if there are none."""
    options = [[each for each in free_indices(expr) if each.size == index.size] for index in extreme.indices]
    for choice in itertools.islice(itertools.product(*options), MAX_INSTANCES):
        values = dict(zip(extreme.indices, choice, strict=True))
        if canonical(substitute(extreme.body, values)) == canonical(expr):
            return values
    return {}


def grouped(expr: Expr, *, always: bool = False) -> Expr:
    """A sum in brackets that SymPy will not open. One of whole numbers needs them only before a division."""
    if not expr.is_Add or expr.is_number:
        return expr
    return Chain(*expr.args) if not is_integral(expr) else Chain(expr) if always else expr


def _power(base: Expr, exponent: Expr, *, is_fixed: bool) -> Expr:
    """`is_fixed` says that the exponent has no gradient."""
    if base.is_Rational and base < 0 and not exponent.is_number and is_integral(exponent):
        # Past 2^24, every float32 is even.
        sign = Power(-1, exponent - 2 * Floor(exponent / 2))
        return sign if base == -1 else sign * Power(-base, exponent)
    if not exponent.is_number and is_fixed:
        return Power(base, exponent)
    if not base.is_number and (base.is_Mul or (base.is_Pow and not exponent.is_Integer)):
        return Chain(base) ** exponent  # (a / b)^4 is finite where a^4 is not
    return base**exponent
