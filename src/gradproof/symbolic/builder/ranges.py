"""Subscripts that can leave their axis: allowed in a branch not taken, and nowhere else."""

from collections.abc import Iterator, Mapping

from sympy import Expr

from ..formula import Array, Formula
from ..indices import extent, is_never_negative, limits
from ..nodes import Compare, Element, Inverse, Where, compare
from ..notation import show
from .expressions import Invalid


def requirements(formula: Formula) -> tuple[Compare, ...]:
    """The tests on sizes that keep every subscript outside a `where` in range."""
    needed: dict[Compare, None] = {}
    exposed = set(formula.outputs)
    for definition in reversed(formula.definitions):
        for entry in _always_read(definition.body) if definition.name in exposed else ():
            name = entry.name if isinstance(entry, Element) else "inv(...)"
            exposed.add(name)
            for subscript, size in zip(entry.subscripts, sizes_read(entry, formula.arrays), strict=True):
                if not limits(subscript, size):
                    continue
                choices = subscript.choices if isinstance(subscript, Element) else None
                if choices is not None and choices.sentinel is not None and choices.sentinel != 0:
                    hint = f"Read it only in a branch: where({show(subscript)} != {choices.sentinel}, ..., 0)."
                    raise Invalid(
                        f"{show(entry)} is read where its subscript is {choices.sentinel}", hint, definition.name
                    )
                if (bounds := extent(subscript)) is None:
                    continue
                for slack, test in (
                    (bounds[0], compare(bounds[0], ">=", 0)),
                    (size - 1 - bounds[1], compare(size, ">", bounds[1])),
                ):
                    if slack.is_negative:
                        hint = "Read it only in a branch of where. Subscripts do not wrap round."
                        cause = f"the subscript {show(subscript)} of {name} leaves its axis"
                        raise Invalid(cause, hint, definition.name)
                    if not is_never_negative(slack, subscript):
                        needed[test] = None
    return tuple(needed)


def sizes_read(entry: Element | Inverse, arrays: Mapping[str, Array]) -> tuple[Expr, ...]:
    return arrays[entry.name].sizes if isinstance(entry, Element) else tuple(index.size for index in entry.indices)


def _always_read(expr: Expr) -> Iterator[Element | Inverse]:
    if isinstance(expr, Element | Inverse):
        yield expr
    for child in expr.args[:1] if isinstance(expr, Where) else expr.args:
        yield from _always_read(child)
