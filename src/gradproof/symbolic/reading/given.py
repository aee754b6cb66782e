"""A formula that the user gave, put into a draft over the arrays of a call."""

from collections.abc import Mapping, Sequence
from functools import partial

import sympy
from sympy import Expr

from ..formula import Array as Declared
from ..formula import Definition, Formula, axis_sizes, size_sources
from ..indices import ordered_indices
from ..nodes import BATCH, Element, Index, Reduction, compare, rebuilt
from .draft import Draft
from .entries import Array, Shape, flat, unflat
from .program import Unreadable


class Given:
    def __init__(self, formula: Formula, draft: Draft, arguments: Mapping[str, Array | float]) -> None:
        self.formula, self.draft = formula, draft
        self._values: dict[Expr, Expr] = {each.symbol: each.default for each in formula.constants}
        self._batch: Shape = ()
        self._arrays: dict[str, Array] = {}
        lengths: dict[tuple[Expr, ...], Expr] = {}
        for argument in formula.arguments:
            if (array := arguments.get(argument.name)) is None:
                raise Unreadable(f"the layer draws the noise {argument.name} itself")
            array = array if isinstance(array, Array) else Array((), partial(draft.constants.exact, array))
            shapes = self._grouped(argument, array.shape)
            self._batch = shapes[axis_sizes(argument).index((BATCH,))] if BATCH in argument.sizes else self._batch
            for parts, shape in zip(axis_sizes(argument), shapes, strict=True):
                if lengths.setdefault(parts, sympy.Mul(*shape)) != sympy.Mul(*shape):
                    raise Unreadable(f"{argument.name} does not fit the formula at all of these sizes")
            self._arrays[argument.name] = Array((), partial(self._inside, argument, array, shapes))
        for size, parts in size_sources(formula.arguments, formula.constants).items():
            self._values[size] = lengths[parts] / self._size(sympy.Mul(*parts) / size)
        if any(self._size(sympy.Mul(*parts)) != length for parts, length in lengths.items()):
            raise Unreadable("the arguments do not fit the formula at all of these sizes")
        draft.split(sympy.Mul(*self._batch), self._batch)
        for parts, length in lengths.items():
            draft.split(length, tuple(map(self._size, parts)))
        for definition in formula.definitions:
            array = Array(tuple(map(self._size, definition.sizes)), partial(self._body, definition))
            self._arrays[definition.name] = draft.named(array, definition.name)
        for test in formula.assumptions:
            own = ordered_indices(test)
            indices, at = draft.subscripts(tuple(self._size(each.size) for each in own))
            sides = (self._read(side, dict(zip(own, at, strict=True))) for side in (test.left, test.right))
            draft.builder.assume(draft.lettered(indices, compare(next(sides), test.operator, next(sides)))[1])

    def output(self, name: str, shape: Shape) -> Array:
        """As the caller sees it."""
        definition = self.formula.defined[name]
        groups = list(zip(axis_sizes(definition), self._grouped(definition, shape), strict=True))
        if any(sympy.expand(self._size(sympy.Mul(*parts)) - sympy.Mul(*own)) for parts, own in groups):
            raise Unreadable(f"{name} has another shape in the formula")

        def entry(*at: Expr) -> Expr:
            rest = iter(at)
            places = ((flat([next(rest) for _ in own], own), [*map(self._size, parts)]) for parts, own in groups)
            return self._arrays[name].at(*(each for place in places for each in unflat(*place)))

        return Array(shape, entry)

    def _grouped(self, declared: Declared, shape: Shape) -> list[Shape]:
        """The lengths of the caller's axes that each declared axis stands for."""
        lengths, spare = iter(shape), len(shape) - len(declared.axes)
        return [tuple(next(lengths) for _ in range(1 + spare * (parts == (BATCH,)))) for parts in axis_sizes(declared)]

    def _size(self, size: Expr) -> Expr:
        return sympy.expand(size.xreplace(self._values))

    def _inside(self, argument: Declared, array: Array, shapes: Sequence[Shape], *at: Expr) -> Expr:
        rest, groups = iter(at), zip(axis_sizes(argument), shapes, strict=True)
        places = [(flat([next(rest) for _ in parts], [*map(self._size, parts)]), own) for parts, own in groups]
        value = array.at(*(each for place in places for each in unflat(*place)))
        choices = getattr(argument, "choices", None)
        if choices and choices.sentinel:
            self.draft.compared(value, sympy.Integer(choices.sentinel))
        return self.draft.as_position(value, self._size(choices.size), is_forward=True) if choices else value

    def _body(self, definition: Definition, *at: Expr) -> Expr:
        return self._read(definition.body, dict(zip(definition.indices, at, strict=True)))

    def _read(self, expr: Expr, at: Mapping[Index, Expr]) -> Expr:
        if isinstance(expr, Element):
            return self._arrays[expr.name].at(*(self._read(each, at) for each in expr.subscripts))
        if isinstance(expr, Reduction):
            indices, subscripts = self.draft.subscripts(tuple(self._size(each.size) for each in expr.indices))
            return expr.func(
                self._read(expr.body, {**at, **dict(zip(expr.indices, subscripts, strict=True))}), *indices
            )
        if expr.is_Symbol:
            return at[expr] if isinstance(expr, Index) else self._values.get(expr, expr)
        return rebuilt(expr, lambda child: self._read(child, at))
