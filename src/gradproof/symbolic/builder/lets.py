"""Writing out the lets of a claim. Nothing is evaluated, since what a claim needs to be defined is read from it."""

from collections.abc import Mapping

from sympy import Expr

from ..formula import Let, as_written
from ..indices import free_indices, renaming, symbol_names
from ..nodes import Element, Index, Picked, Reduction, names_in
from .expressions import Invalid, is_too_large, value_of


def written_out(expr: Expr, lets: Mapping[str, Let]) -> Expr:
    """`expr` with the body of each let in place of its name. The bodies name no let themselves."""
    if names_in(expr).isdisjoint(lets):
        return expr
    if isinstance(expr, Element) and expr.name in lets:
        let, subscripts = lets[expr.name], (value_of(written_out(each, lets)) for each in expr.subscripts)
        whole = _substituted(as_written(let), dict(zip(let.indices, subscripts, strict=True)))
    else:
        whole = _rebuilt(expr, [written_out(arg, lets) for arg in expr.args])
    if is_too_large(whole):
        raise Invalid("with its lets written out, this is too large", "Make a part of it a definition instead.")
    return whole


def _substituted(expr: Expr, values: Mapping[Index, Expr]) -> Expr:
    values = {index: values[index] for index in free_indices(expr) if values.get(index, index) != index}
    if not values or isinstance(expr, Index):
        return values.get(expr, expr)
    if isinstance(expr, Reduction):
        entering = {index.name for value in values.values() for index in free_indices(value)}
        values |= renaming(expr.indices, entering, symbol_names(expr))
    return _rebuilt(expr, [_substituted(arg, values) for arg in expr.args])


def _rebuilt(expr: Expr, args: list[Expr]) -> Expr:
    if isinstance(expr, Element | Picked):  # Subscripts are always in normal form.
        args[1:] = map(value_of, args[1:])
    return expr.func(*args, evaluate=False)
