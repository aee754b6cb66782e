"""Rearrange derived definitions so that they touch large arrays as seldom as possible.

Small gradients and rescaled copies are inlined. Their factors then leave the sums, and common factors leave the
terms. Tests and the arguments of functions stay as they are: a rounding there could flip a branch.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import sympy
from sympy import Expr, S

from ..formula import Definition, Formula
from ..indices import (
    Vacant,
    canonical,
    entry_limits,
    free_indices,
    is_covered,
    ordered_indices,
    substitute,
    unshadowed,
    within,
)
from ..nodes import Delta, Element, Reduction, Sum, Surrogate, Where, compare, names_in, parts_of, rebuilt
from ..notation import Arrays
from ..numerics.hoisting import Rewriter, shape_of
from ..recurrence import in_order
from ..sums import Guard, guarded, is_scatter, product, total, unguarded
from .degrees import Degrees
from .vacancy import settled, vacant_sizes

MAX_INLINED_NODES = 150
"""Inlining doubles an expression at worst, so it must stop somewhere."""


def optimised(formula: Formula, forward: Arrays, tangents: Collection[str], *, inline: bool) -> Formula:
    """The definitions named in `forward` are kept as written, so that every function computes them alike."""
    formula = _without_idle_counts(_without_idle_loops(formula)).pruned()
    vacancies, degrees = vacant_sizes(formula), Degrees(formula, forward, tangents)
    inlined: dict[str, Definition] = {}

    def tidy(expr: Expr, vacant: Vacant) -> Expr:
        if isinstance(expr, Element):
            return settled(inlined[expr.name].body_at(expr.subscripts), vacant) if expr.name in inlined else expr
        if isinstance(expr, Sum):
            if _vanishes(expr, formula):
                return S.Zero
            terms = _spread(tidy(expr.body, within(vacant, expr.indices)))
            return sympy.Add(*(total(expr.indices, term, vacant) for term in terms))
        if isinstance(expr, Where):
            return total((), Where(expr.args[0], *(tidy(branch, vacant) for branch in expr.args[1:])))
        if not (expr.is_Mul or expr.is_Add):
            return expr
        args = [tidy(arg, vacant) for arg in expr.args]
        return total((), product(*args)) if expr.is_Mul else _collected(sympy.Add.make_args(sympy.Add(*args)))

    readings = Counter(entry.name for each in formula.definitions for entry in _entries(each.body))
    definitions = []
    for definition in formula.definitions:
        derived = definition.name not in forward
        if derived:
            vacant = vacancies[definition.name]
            body = degrees.balanced(tidy(settled(definition.body, vacant), vacant))
            definition = definition.with_body(unshadowed(body, [index.name for index in definition.indices]))
        worth_it = derived
        if formula.is_large(definition.sizes):
            is_step = derived and readings[definition.name] == 1 and not definition.body.has(Reduction, Where)
            worth_it = _is_rescaling(definition) or (is_step and definition.body.is_Mul)
        worth_it &= formula.recurrence_of(definition.name) is None
        if inline and worth_it and sum(1 for _ in sympy.preorder_traversal(definition.body)) <= MAX_INLINED_NODES:
            inlined[definition.name] = definition
        definitions.append(definition)
    return _SumNamer(replace(formula, definitions=in_order(definitions)).pruned(), forward).run().pruned()


def _without_idle_loops(formula: Formula) -> Formula:
    """A stand-in has done its work once the formula is differentiated, and no loop is to be run for it."""
    stepped = {name for each in formula.recurrences for name in each.axes}

    def valued(expr: Expr) -> Expr:
        if isinstance(expr, Surrogate) and not stepped.isdisjoint(names_in(expr.args[1])):
            return valued(expr.args[0])
        return rebuilt(expr, valued) if parts_of(expr, Surrogate) else expr

    return replace(formula, definitions=tuple(each.with_body(valued(each.body)) for each in formula.definitions))


def _without_idle_counts(formula: Formula) -> Formula:
    """Drop the tests of whether an entry is read, where a few fixed subscripts such as 0 and 1 read them all."""
    certain: set[str] = set()

    def settle(expr: Expr) -> Expr:
        if certain.isdisjoint(names_in(expr)):
            return expr
        if isinstance(expr, Where) and isinstance(count := expr.args[0].left, Element) and count.name in certain:
            is_on_axes = not entry_limits(count, formula.defined[count.name].sizes)
            if is_on_axes and expr.args[0] == compare(count, ">", 0):
                return settle(expr.args[1])
        return rebuilt(expr, settle)

    definitions = []
    for each in formula.definitions:
        definitions.append(each := each.with_body(settle(each.body)))
        if not names_in(each.body) and all(size.is_Integer for size in each.sizes) and math.prod(each.sizes) <= 64:
            entries = (each.body_at(sympy.Tuple(*at).args) for at in itertools.product(*map(range, each.sizes)))
            certain |= {each.name} if all(entry.is_Integer and entry > 0 for entry in entries) else set()
    return replace(formula, definitions=tuple(definitions))


class _SumNamer(Rewriter):
    """Gives a name to each sum inside a derived definition, so that it reads as short steps."""

    def __init__(self, formula: Formula, forward: Collection[str]) -> None:
        super().__init__(formula)
        self.derived = {each.name: each for each in formula.definitions if each.name not in forward}
        self.uses = Counter(shape_of(part) for each in self.derived.values() for part in _sums(each.body))
        self.named = {
            shape_of(each.body): each
            for each in reversed(self.derived.values())
            if isinstance(each.body, Sum) and not formula.recurrence_of(each.name)
        }

    def rewritten(self, definition: Definition) -> Definition:
        if definition.name not in self.derived or self.formula.recurrence_of(definition.name):
            return definition
        body = definition.body
        return definition.with_body(rebuilt(body, self._named) if isinstance(body, Sum) else self._named(body, True))

    def _named(self, expr: Expr, is_whole: bool = False) -> Expr:
        if not isinstance(expr, Sum):
            return rebuilt(expr, lambda child: self._named(child, is_whole and not expr.is_Add))
        body, twin = rebuilt(expr, self._named), self.named.get(shape_of(expr))
        if is_scatter(expr) or (is_whole and self.uses[shape_of(expr)] == 1):
            return body
        if twin and set(twin.indices) == free_indices(twin.body):
            self.place(self.rewritten(twin))
            return substitute(twin.head, dict(zip(ordered_indices(twin.body), ordered_indices(expr), strict=True)))
        entries = sorted(body.atoms(Element), key=lambda entry: (-len(entry.subscripts), entry.name))
        names = dict.fromkeys(entry.name for entry in entries if len(entry.subscripts) == len(entries[0].subscripts))
        return self.hoist_as("_".join(["sum", *itertools.islice(names, 3)]), body)


def _sums(expr: Expr) -> list[Sum]:
    return [node for node in sympy.preorder_traversal(expr) if isinstance(node, Sum)]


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


def _spread(term: Expr) -> list[Expr]:
    """The term with a bracket of scatters or outer products multiplied out: summed whole, it would build each."""
    guards, value = unguarded(term)
    for factor in (factors := sympy.Mul.make_args(value)):
        if factor.is_Add and all(is_scatter(part) or (part.is_Mul and not is_covered(part)) for part in factor.args):
            others = [other for other in factors if other is not factor]
            return [guarded(guards, product(*others, part)) for part in factor.args]
    return [term]


def _collected(terms: Sequence[Expr]) -> Expr:
    """The sum of the terms, with each guard and each common factor written once."""
    scattered, plain = [], []
    by_guard: dict[Guard, list[Expr]] = {}
    for term in terms:
        guards, value = unguarded(term)
        if any(isinstance(factor, Delta) for factor in sympy.Mul.make_args(term)):
            scattered.append(term)
        elif guards:
            by_guard.setdefault(guards[0], []).extend(sympy.Add.make_args(guarded(guards[1:], value)))
        else:
            plain.append(term)
    # A factor may leave a guard if an unguarded term has it too: should it be NaN, the sum is so anyway.
    parts = [unguarded(term) for term in terms if term not in scattered]
    common = _common_powers([value for _, value in parts]) if plain and by_guard else {}
    if common := {base: exponent for base, exponent in common.items() if exponent.is_Integer}:  # s^3 has no sqrt(s)
        rest = _collected([guarded(guards, _without(value, common)) for guards, value in parts])
        return sympy.Add(*scattered, product(*(base**exponent for base, exponent in common.items()), rest))
    groups = (guarded([guard], _collected(inside)) for guard, inside in by_guard.items())
    return sympy.Add(*scattered, _factored(plain), *groups)


def _factored(terms: list[Expr]) -> Expr:
    if len(terms) < 2:
        return sympy.Add(*terms)
    powers = [_powers(term) for term in terms]
    everything = free_indices(sympy.Tuple(*terms))
    common = _common_powers(terms)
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


def _common_powers(terms: Sequence[Expr]) -> dict[Expr, Expr]:
    powers = [_powers(term) for term in terms]
    return {
        base: min((each[base] for each in powers), key=abs)
        for base, exponent in powers[0].items()
        if all(each.get(base, 0) * exponent > 0 for each in powers)
    }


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
