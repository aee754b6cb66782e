"""The terms of a gradient: its top-level summands, once the gradients of intermediates are written out."""

import itertools
import math
from dataclasses import replace

import sympy
from sympy import Expr

from .formula import Definition, Formula
from .indices import fresh_name, unshadowed
from .nodes import Element, Sum, Where
from .reverse import Gradient
from .sums import product, total

MAX_TERMS = 24
"""Routes multiply with depth. Past this many, a gradient keeps its name instead of being written out."""


def terms_of(gradient: Gradient, forward: Formula, name: str) -> list[Expr]:
    """One term for each route from an output to the input `name`, over the indices of its gradient."""
    written_out: dict[str, list[Expr]] = {}

    def summands(expr: Expr) -> list[Expr]:
        """`expr` is linear in the gradients, so each product has one factor to split."""
        if isinstance(expr, Element) and expr.name in written_out:
            definition = gradient.formula.defined[expr.name]
            return [definition.with_body(term).body_at(expr.subscripts) for term in written_out[expr.name]]
        if not any(entry.name in written_out for entry in expr.atoms(Element)):
            return [expr]
        if expr.is_Add:
            return [term for part in expr.args for term in summands(part)]
        if isinstance(expr, Sum):
            return [total(expr.indices, term) for term in summands(expr.body)]
        if isinstance(expr, Where):
            test, taken, otherwise = expr.args
            return [*(Where(test, t, 0) for t in summands(taken)), *(Where(test, 0, t) for t in summands(otherwise))]
        if expr.is_Mul:
            parts = sorted(map(summands, expr.args), key=len)
            return [total((), product(*(sympy.Add(*part) for part in parts[:-1]), term)) for term in parts[-1]]
        return [expr]

    wanted = gradient.names[name]
    for definition in gradient.formula.definitions[len(forward.definitions) :]:
        found = [term for part in sympy.Add.make_args(definition.body) for term in summands(part) if term != 0]
        if definition.name == wanted:
            return [unshadowed(term, [index.name for index in definition.indices]) for term in found]
        if len(found) <= MAX_TERMS and not gradient.formula.recurrence_of(definition.name):
            written_out[definition.name] = found
    raise KeyError(name)


def parts_of_slopes(term: Expr) -> list[Expr]:
    """A term split further, by the product rule within its slope. A factor such as `1 - s` stays whole."""
    if isinstance(term, Sum):
        return [total(term.indices, part) for part in parts_of_slopes(term.body)]
    if term.is_Mul:
        factors = list(map(parts_of_slopes, term.args))
        return (
            [product(*each) for each in itertools.product(*factors)]
            if math.prod(map(len, factors)) <= MAX_TERMS
            else [term]
        )
    is_split = term.is_Add and not any(each.is_number for each in term.args)
    return [part for each in term.args for part in parts_of_slopes(each)] if is_split else [term]


def returning(gradient: Gradient, name: str, term: Expr) -> Formula:
    """The backward formula, changed to return one term of the gradient for `name`."""
    formula = gradient.formula
    whole = formula.defined[gradient.names[name]]
    part = Definition(fresh_name("term", formula.names), whole.indices, term, whole.axes)
    return replace(formula, definitions=(*formula.definitions, part), outputs=(part.name,))
