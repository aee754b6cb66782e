"""Expectations over the noise, written in a formula's own names."""

import sympy
from sympy import Expr, S

from ..algebra.identities import value_among
from ..algebra.theory import Theory
from ..functions import Clip
from ..nodes import Compare, Element, Expect, Stop, Sum, Surrogate, Where, rebuilt
from .terms import length

STEPS_PER_GUESS = 30_000


def without_expect(theory: Theory, expr: Expr) -> Expr:
    """With each `expect` written out for which a form was found. The caller proves the result."""
    if not expr.has(Expect):
        return expr
    expr = rebuilt(expr, lambda child: without_expect(theory, child))
    states = theory.sources(expr) & theory.states.keys()
    if not isinstance(expr, Expect) or any(theory.is_noisy(theory.definitions[name].head) for name in states):
        return expr
    return _mean(theory, _noise_exposed(theory, expr.args[0]))


def _noise_exposed(theory: Theory, expr: Expr) -> Expr:
    if not theory.noise & theory.sources(expr):
        return expr
    if isinstance(expr, Stop | Surrogate):
        return _noise_exposed(theory, expr.args[0])
    if isinstance(expr, Element) and expr.name in theory.formula.defined:
        return _noise_exposed(theory, theory.formula.defined[expr.name].body_at(expr.subscripts))
    return rebuilt(expr, lambda child: _noise_exposed(theory, child))


def _mean(theory: Theory, expr: Expr) -> Expr:
    entries = [entry for entry in expr.atoms(Element) if entry.name in theory.noise]
    if not entries:
        return expr
    if isinstance(expr, Sum):
        return Sum(_mean(theory, expr.body), *expr.indices)
    if expr.is_Add or (expr.is_Mul and sum(arg.has(*entries) for arg in expr.args) == 1):
        return expr.func(*(_mean(theory, arg) for arg in expr.args))
    if len(entries) > 1:
        return Expect(expr)
    tests = [test for test in expr.atoms(Compare) if test.has(entries[0])]
    u = sympy.Dummy()
    if not tests:
        polynomial = expr.xreplace({entries[0]: u}).as_poly(u)
        return Expect(expr) if polynomial is None else sympy.Add(*(c / (n + 1) for (n,), c in polynomial.terms()))
    offset, rising = (tests[0].left - tests[0].right).xreplace({entries[0]: u}).as_independent(u, as_Add=True)
    if len(tests) > 1 or not (slope := rising / u).is_Rational or tests[0].operator in ("==", "!="):
        return Expect(expr)
    edge = -offset / slope
    below = value_among(theory, Clip(edge, 0, 1), [edge], STEPS_PER_GUESS)
    below = Clip(edge, 0, 1) if below is None else below
    chance = below if tests[0].operator.startswith("<") == bool(slope > 0) else 1 - below
    taken, otherwise = (_deciding(expr, tests[0], branch) for branch in (1, 2))
    if taken.has(*entries) or otherwise.has(*entries):
        return Expect(expr)
    return min(chance * taken + (1 - chance) * otherwise, otherwise + chance * (taken - otherwise), key=length)


def _deciding(expr: Expr, test: Compare, branch: int) -> Expr:
    if isinstance(expr, Where) and expr.args[0] == test:
        return _deciding(expr.args[branch], test, branch)
    return rebuilt(expr, lambda child: _deciding(child, test, branch))


def clips_scaled(theory: Theory, expr: Expr) -> Expr:
    """`2 * p - 1`, with `p = clip((w + 1) / 2, 0, 1)`, as `clip(w, -1, 1)`."""
    offset, rest = expr.as_coeff_Add()
    slope, inner = rest.as_coeff_Mul()
    if isinstance(inner, Element) and inner.name in theory.forward.defined:
        inner = theory.forward.defined[inner.name].body_at(inner.subscripts)
    if isinstance(inner, Clip) and slope > 0 and (slope, offset) != (S.One, S.Zero):
        value, low, high = (slope * arg + offset for arg in inner.args)
        if isinstance(value, Element):
            return Clip(value, low, high)
    return rebuilt(expr, lambda child: clips_scaled(theory, child))
