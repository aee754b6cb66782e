"""Rewrites that fold an expression back into a formula's names. Each is a definition, solved for one of its parts."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..formula import Formula
from ..indices import canonical, free_indices, rebound, substitute
from ..nodes import Amax, Amin, Compare, Delta, Element, Index, Stop, Sum, Surrogate, Where, rebuilt
from ..sums import Guard, product, total, unguarded
from .terms import base_and_exponent

MAX_REPEATED = 4
"""A definition with more indices than this is not looked for on its diagonals."""


class Rule(NamedTuple):
    """`xhat = (x - mu) / s` gives the rule from `x - mu` to `xhat * s`."""

    pattern: Expr
    value: Expr
    guards: tuple[Guard, ...] = ()
    """It holds only in these branches."""
    others: tuple[tuple[Expr, Expr], ...] = ()
    """The factors that were moved across, each with the exponent it had."""


@lru_cache(maxsize=16384)
def outline(expr: Expr) -> str:
    """The same for expressions that differ only in their indices."""
    if isinstance(expr, Element) and expr.choices:
        return "#"
    if not expr.args:
        return "#" if isinstance(expr, Index) else str(getattr(expr, "name", None) or sympy.srepr(expr))
    parts = [outline(arg) for arg in expr.args]
    return f"{type(expr).__name__}({','.join(sorted(parts) if expr.is_Add or expr.is_Mul else parts)})"


@lru_cache(maxsize=16384)
def outlines(expr: Expr) -> frozenset[str]:
    return frozenset([outline(expr)]).union(*map(outlines, expr.args))


def rules_of(formula: Formula) -> list[Rule]:
    return [rule for definition in formula.definitions for rule in _solutions(Rule(definition.body, definition.head))]


def _solutions(rule: Rule) -> Iterator[Rule]:
    part, value = rule.pattern, rule.value
    if isinstance(part, Index) or not part.has(Element, Index) or not free_indices(value) <= free_indices(part):
        return
    if not isinstance(part, Element) or rule.value.has(sympy.Add, sympy.Mul):
        yield rule
    if isinstance(part, Stop | Surrogate):
        yield from _solutions(rule._replace(pattern=part.args[0]))
    elif isinstance(part, Where) and S.Zero in part.args[1:] and not rule.others:
        guards, inner = unguarded(part)
        yield from _solutions(rule._replace(pattern=inner, guards=(*rule.guards, *guards)))
    elif isinstance(part, sympy.log):
        yield from _solutions(rule._replace(pattern=part.args[0], value=sympy.exp(value)))
    elif part.is_Pow and part.exp in (S.Half, -S.Half, S.NegativeOne):
        yield from _solutions(rule._replace(pattern=part.base, value=_raised(value, 1 / part.exp)))
    elif part.is_Add and not rule.others:
        for term in part.args:
            yield from _solutions(rule._replace(pattern=term, value=value - (part - term)))
    elif part.is_Mul:
        for factor in part.args:
            rest = [other for other in part.args if other is not factor]
            others = (*rule.others, *(base_and_exponent(other) for other in rest if other.has(Element)))
            yield from _solutions(Rule(factor, product(value, *(1 / other for other in rest)), rule.guards, others))


def _raised(value: Expr, exponent: Expr) -> Expr:
    """As if every factor were positive. What is built from this is used only once it is proved."""
    return product(*(base ** (e * exponent) for base, e in map(base_and_exponent, sympy.Mul.make_args(value))))


def applied(rule: Rule, expr: Expr, guards: tuple[Guard, ...] = ()) -> Expr:
    """`expr` with the rule used, but not in subscripts or the factors that it moved across. Tests name extremes."""
    wanted = outline(rule.pattern)
    is_extreme = isinstance(rule.pattern, Amax | Amin) and isinstance(rule.value, Element)
    if wanted not in outlines(expr) or (isinstance(expr, Compare) and not is_extreme):
        return expr
    if (value := _matched(rule, expr, guards)) is not None:
        return value
    if isinstance(expr, Element | Delta) or any(outline(expr) == outline(base) for base, _ in rule.others):
        return expr
    if expr.is_Pow and expr.exp.is_Rational and (value := _matched(rule, expr.base, guards)) is not None:
        return _raised(value, expr.exp)
    if isinstance(expr, Where):
        test, *branches = expr.args
        cases = zip(branches, (True, False), strict=True)
        changed = (applied(rule, branch, (*guards, Guard(test, holds))) for branch, holds in cases)
        return Where(applied(rule, test, guards), *changed)
    return rebuilt(expr, lambda child: applied(rule, child, guards))


def _matched(rule: Rule, expr: Expr, guards: tuple[Guard, ...]) -> Expr | None:
    if outline(expr) != outline(rule.pattern):
        return None
    own, found = (sorted(free_indices(each), key=Index.sort_key) for each in (rule.pattern, expr))
    orders = list(itertools.permutations(found)) if len(own) == len(found) else []
    gathered = sorted((entry for entry in expr.atoms(Element) if entry.choices), key=Element.sort_key)
    if (gathered or len(found) < len(own)) and len(own) <= MAX_REPEATED:  # p[n, n], p[n, target[n]]
        orders += itertools.product([*found, *gathered], repeat=len(own))
    for order in orders:
        values = dict(zip(own, order, strict=True))
        sizes = [each.choices.size if each in gathered else each.size for each in order]
        if sizes == [index.size for index in own] and canonical(substitute(rule.pattern, values)) == canonical(expr):
            needed = (Guard(substitute(test, values), holds) for test, holds in rule.guards)
            return substitute(rule.value, values) if all(guard in guards for guard in needed) else None
    return None


def divisions(rule: Rule, expr: Expr) -> int:
    """How often `expr` divides by what the rule divided by, which may be zero."""
    risky = {outline(base) for base, exponent in rule.others if exponent > 0}
    powers = (part for part in sympy.preorder_traversal(expr) if part.is_Pow) if risky else ()
    return sum(outline(power.base) in risky and bool(power.exp.is_negative) for power in powers)


def exchanged(expr: Expr, rules: Sequence[Rule]) -> Expr:
    """With nested sums taken in the other order, wherever the new inner sum has a name."""
    if not expr.has(Sum):
        return expr
    expr = rebuilt(expr, lambda child: exchanged(child, rules))
    for inner in sympy.Mul.make_args(expr.body) if isinstance(expr, Sum) else ():
        if isinstance(inner, Sum):
            first = rebound(inner, {index.name for index in free_indices(expr.body) | set(expr.indices)})
            other = total(expr.indices, expr.body / inner * first.body)
            for rule in rules:
                if isinstance(rule.pattern, Sum) and not (named := applied(rule, other)).has(Sum):
                    return Sum(named, *first.indices)
    return expr
