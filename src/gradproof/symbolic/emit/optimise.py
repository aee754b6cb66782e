"""Rearrange derived definitions so that they touch large arrays as seldom as possible.

Small gradients and rescaled copies are inlined. Their factors then leave the sums, and common factors leave the
terms. Tests and the arguments of functions stay as they are: a rounding there could flip a branch.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..indices import canonical, free_indices, unshadowed
from ..nodes import Delta, Element, Reduction, Sum, Where, rebuilt
from ..sums import Guard, guarded, product, total, unguarded

MAX_INLINED_NODES = 150
"""Inlining doubles an expression at worst, so it must stop somewhere."""


def optimised(formula: Formula, forward: Collection[str]) -> Formula:
    """The definitions named in `forward` are kept as written, so that every function computes them alike."""
    formula = formula.pruned()
    inlined: dict[str, Definition] = {}

    def tidy(expr: Expr) -> Expr:
        if isinstance(expr, Element):
            return inlined[expr.name].body_at(expr.subscripts) if expr.name in inlined else expr
        if isinstance(expr, Sum):
            return S.Zero if _vanishes(expr, formula) else total(expr.indices, tidy(expr.body))
        if isinstance(expr, Where):
            return total((), Where(expr.args[0], *map(tidy, expr.args[1:])))
        if expr.is_Mul:
            return total((), product(*map(tidy, expr.args)))
        return _collected(sympy.Add.make_args(sympy.Add(*map(tidy, expr.args)))) if expr.is_Add else expr

    readings = Counter(entry.name for each in formula.definitions for entry in _entries(each.body))
    definitions = []
    for definition in formula.definitions:
        derived = definition.name not in forward
        if derived:
            definition = definition.with_body(unshadowed(tidy(definition.body), [i.name for i in definition.indices]))
        worth_it = derived
        if formula.is_large(definition.sizes):
            is_step = derived and readings[definition.name] == 1 and not definition.body.has(Reduction, Where)
            worth_it = _is_rescaling(definition) or (is_step and definition.body.is_Mul)
        if worth_it and sum(1 for _ in sympy.preorder_traversal(definition.body)) <= MAX_INLINED_NODES:
            inlined[definition.name] = definition
        definitions.append(definition)
    return replace(formula, definitions=tuple(definitions)).pruned()


def _entries(expr: Expr) -> list[Element]:
    return [node for node in sympy.preorder_traversal(expr) if isinstance(node, Element)]


def _is_rescaling(definition: Definition) -> bool:
    """Whether the body is small factors times at most one large one, which is cheap or shared."""
    factors = sympy.Mul.make_args(definition.body)
    large, small = sympy.sift(factors, lambda f: len(free_indices(f)) == len(definition.indices), binary=True)
    if len(large) != 1:
        return not large and not definition.body.has(Where)
    is_shared = large[0].is_Add and not large[0].has(Reduction, Where) and any(each.has(Element) for each in small)
    return isinstance(large[0], Element) or bool(is_shared)


def _vanishes(summed: Sum, formula: Formula) -> bool:
    """Whether the terms cancel once the definitions in them are written out, as deviations from a mean do."""
    if not summed.body.is_Add:
        return False

    def unfolded(expr: Expr) -> Expr:
        if isinstance(expr, Element) and expr.name in formula.defined and free_indices(expr).isdisjoint(summed.indices):
            return formula.defined[expr.name].body_at(expr.subscripts)
        return rebuilt(expr, unfolded) if expr.is_Mul else expr

    return sympy.Add(*(canonical(total(summed.indices, unfolded(term))) for term in summed.body.args)) is S.Zero


def _collected(terms: Sequence[Expr]) -> Expr:
    """The sum of the terms, with each guard and each common factor written once."""
    scattered = [term for term in terms if any(isinstance(f, Delta) for f in sympy.Mul.make_args(term))]
    by_guards: dict[tuple[Guard, ...], list[Expr]] = {}
    for term in terms:
        if term not in scattered:
            guards, value = unguarded(term)
            by_guards.setdefault(tuple(guards), []).extend(sympy.Add.make_args(value))
    return sympy.Add(*scattered, *(guarded(guards, _factored(values)) for guards, values in by_guards.items()))


def _factored(terms: list[Expr]) -> Expr:
    if len(terms) < 2:
        return sympy.Add(*terms)
    powers = [_powers(term) for term in terms]
    everything = free_indices(sympy.Tuple(*terms))
    common = {
        base: min((each[base] for each in powers), key=abs)
        for base, exponent in powers[0].items()
        if all(each.get(base, 0) * exponent > 0 for each in powers)
    }
    large = {base: exponent for base, exponent in common.items() if free_indices(base) == everything}
    for candidate in common, large:
        factor = sympy.Mul(*(base**exponent for base, exponent in candidate.items()))
        rest = [_without(term, candidate) for term in terms]
        if candidate and (candidate == large or _saves_a_pass(candidate.keys() - large.keys(), rest)):
            return product(factor, _factored(rest))
    shared = Counter(
        base for each in powers for base, exponent in each.items() if exponent > 0 and free_indices(base) == everything
    )
    for base, count in shared.most_common(1):
        if 1 < count < len(terms):
            having = [term for term, each in zip(terms, powers, strict=True) if each.get(base, 0) > 0]
            return _factored(having) + _factored([term for term in terms if term not in having])
    return sympy.Add(*terms)


def _powers(term: Expr) -> dict[Expr, Expr]:
    factors = [factor for factor in sympy.Mul.make_args(term) if not factor.is_number]
    return dict(f.args if f.is_Pow and f.exp.is_Rational else (f, S.One) for f in factors)


def _without(term: Expr, powers: dict[Expr, Expr]) -> Expr:
    """The term divided by the powers. SymPy's division would not cancel an exponential against its reciprocal."""
    numbers = [factor for factor in sympy.Mul.make_args(term) if factor.is_number]
    return product(*numbers, *(base ** (exponent - powers.get(base, 0)) for base, exponent in _powers(term).items()))


def _saves_a_pass(small: Collection[Expr], rest: list[Expr]) -> bool:
    """Taking small factors out costs one multiplication, so it must spare a largest term one."""
    axes = free_indices(sympy.Tuple(*small))
    rank = max(len(free_indices(term)) for term in rest)
    return (
        any(
            len(free_indices(term)) == rank
            and all(abs(f) == 1 if f.is_number else not free_indices(f) <= axes for f in sympy.Mul.make_args(term))
            for term in rest
        )
        or len(axes) == rank
    )
