"""Splits a formula into what is computed once, and what one step of each recurrence computes.

A step is a formula without the stepped index. It takes rows of arrays, and the number of the step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, S

from ...formula import Argument, Array, Definition, Formula
from ...indices import free_indices, fresh_name, is_subscript, ordered_indices, substitute, symbol_names, unshadowed
from ...nodes import (
    Chain,
    Choices,
    Compare,
    Delta,
    Element,
    Index,
    Picked,
    Stop,
    Sum,
    Surrogate,
    Where,
    names_in,
    parts_of,
    rebuilt,
)
from ...numerics.hoisting import Rewriter
from ...recurrence import Recurrence
from ...steps import slack
from ...sums import Guard, product


@dataclass(frozen=True)
class Row:
    """An array at the step `offset` from the present one, or `otherwise` if there is no such step."""

    array: str
    axis: int
    offset: int = 0
    otherwise: str = ""


@dataclass(frozen=True)
class Loop:
    recurrence: Recurrence
    counter: sympy.Symbol
    count: Expr
    step: Formula
    rows: dict[Row, Argument]
    computed: dict[str, str]
    """For each array that the loop makes, the name of its row in `step`."""

    @property
    def reads(self) -> set[str]:
        """The arrays that must be there before it."""
        own = {*self.step.defined, *(each.name for each in self.rows.values()), *self.computed, ""}
        whole = (name for each in self.step.definitions for name in names_in(each.body))
        return {*whole, *(name for row in self.rows for name in (row.array, row.otherwise))} - own


def split(formula: Formula) -> tuple[Formula, list[Definition | Loop]]:
    """The formula outside its loops, whose results it takes as arguments; and all that is computed, in order."""
    if not formula.recurrences:
        return formula, list(formula.definitions)
    splitter = _Splitter(formula)
    loops, whole = splitter.loops, splitter.run()
    stages = [
        loops.get(each.name, each)
        for each in whole.definitions
        if each.name in loops or each.name not in splitter.stepped
    ]
    made = tuple(
        Argument(name, "data", formula.defined[name].sizes, (1,) * len(formula.defined[name].sizes))
        for name in splitter.stepped
    )
    definitions = tuple(each for each in stages if isinstance(each, Definition))
    wanted = {*formula.outputs, *(name for loop in loops.values() for name in loop.reads)}
    outputs = tuple(each.name for each in definitions if each.name in wanted)
    return replace(formula, arguments=formula.arguments + made, definitions=definitions, outputs=outputs), stages


class _Splitter(Rewriter):
    """Takes out of each recurrence what does not depend on its earlier steps."""

    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        self.stepped = [name for each in formula.recurrences for name in each.axes]
        self.loops: dict[str, Loop] = {}
        """By the name of the first definition."""
        self._taken |= {_counter(formula, each).name for each in formula.recurrences}

    def rewritten(self, definition: Definition) -> Definition:
        recurrence = self.formula.recurrence_of(definition.name)
        if recurrence is not None and definition is recurrence.definitions[0]:
            self.loops[definition.name] = _Step(self, recurrence).loop()
        return definition


class _Step:
    def __init__(self, outside: Rewriter, recurrence: Recurrence) -> None:
        self.outside, self.recurrence = outside, recurrence
        first = recurrence.step_of(recurrence.definitions[0])
        self.counter = _counter(outside.formula, recurrence)
        self.count, self.t, self.indices = first.size, first, tuple[Index, ...]()
        self.axes = dict(recurrence.axes)
        self.members = {each.name: each for each in recurrence.definitions}
        self.computed = {name: self._named(name, 0) for name in self.members}
        self.rows: dict[Row, Argument] = {}
        self.fillers: dict[tuple[tuple[Index, ...], Expr], str] = {}

    def loop(self) -> Loop:
        definitions = []
        for definition in self._members():
            self.t, self.indices = definition.indices[self.axes[definition.name]], definition.indices
            body = self._inside(unshadowed(definition.body, [self.t.name]))
            indices = tuple(index for index in definition.indices if index != self.t)
            definitions.append(Definition(self.computed[definition.name], indices, body))
        read, formula = set[str]().union(*(names_in(each.body) for each in definitions)), self.outside.formula
        whole = [
            self.outside.array(name)
            for name in sorted(read - {*self.computed.values(), *(each.name for each in self.rows.values())})
        ]
        given = [_given(each.name, each) for each in whole if isinstance(each, Definition)]
        # The formula's own arguments say which sizes may be zero.
        arguments = (*formula.arguments, *given, *self.rows.values())
        step = replace(
            formula, arguments=arguments, definitions=tuple(definitions), outputs=tuple(self.computed.values())
        )
        return Loop(self.recurrence, self.counter, self.count, step, self.rows, self.computed)

    def _members(self) -> Iterator[Definition]:
        """Also those that are added meanwhile."""
        done = 0
        while done < len(self.members):
            yield list(self.members.values())[done]
            done += 1

    def _named(self, array: str, offset: int) -> str:
        is_earlier = offset * self.recurrence.direction < 0
        return self.outside.fresh(f"{array}_{'before' if is_earlier else 'after' if offset else self.counter.name}")

    def _array(self, name: str) -> Array:
        return self.members.get(name) or self.outside.array(name)

    def _inside(self, expr: Expr, is_summed: bool = False) -> Expr:
        """The expression as a step sees it."""
        if expr == self.t:
            return self.counter
        if isinstance(expr, Element):
            return self._entry(expr)
        if isinstance(expr, Stop | Surrogate):
            return self._inside(expr.args[0], is_summed)
        if self._is_given(expr) and not (is_summed and isinstance(expr, Where)):  # A mask may spare a sum its terms.
            return self._entry(self._hoisted(expr))
        if isinstance(expr, Where) and (shifted := self._shifted(expr)) is not None:
            return shifted
        is_summed = isinstance(expr, Sum) or (is_summed and (expr.is_Mul or isinstance(expr, Where)))
        if not (expr.is_Add or expr.is_Mul):
            return rebuilt(expr, lambda child: self._inside(child, is_summed))
        join = sympy.Add if expr.is_Add else product
        given = [each for each in expr.args if self._is_fixed(each) and not isinstance(each, Where | Delta)]
        stepping = [free_indices(each) for each in given if self.t in free_indices(each)]
        together = [each for each in given if free_indices(each) <= max(stepping, key=len, default=frozenset())]
        if len(together) > 1 and self._is_given(part := join(*together)):
            rest = [self._inside(each, is_summed) for each in expr.args if each not in together]
            return join(self._entry(self._hoisted(part)), *rest)
        return join(*(self._inside(each, is_summed) for each in expr.args))

    def _is_fixed(self, expr: Expr) -> bool:
        return names_in(expr).isdisjoint(self.members)

    def _is_given(self, expr: Expr) -> bool:
        """Whether it is a real value that can be computed for all steps at once, and is worth it."""
        is_value = not isinstance(expr, Element | Compare | Delta | Picked) and not is_subscript(expr)
        if not (is_value and self._is_fixed(expr) and any(not entry.choices for entry in parts_of(expr, Element))):
            return False
        # Arithmetic on whole rows is cheaper in the cache than in one more array of all the steps.
        is_arithmetic = isinstance(expr, (sympy.Add, sympy.Mul, sympy.Pow, Chain, Where))
        rank = min(len(each.indices) for each in self.recurrence.definitions)
        return not (is_arithmetic and self.t in free_indices(expr) and len(free_indices(expr)) >= rank > 1)

    def _hoisted(self, expr: Expr) -> Expr:
        return self.outside.hoist_as(f"{self.recurrence.definitions[0].name}_given", expr, self.indices)

    def _place(self, entry: Element) -> tuple[int, int] | None:
        """The axis along which the entry follows the steps, and its offset from the present one."""
        sizes = self._array(entry.name).sizes
        for axis in [self.axes[entry.name]] if entry.name in self.axes else range(len(sizes)):
            offset = entry.subscripts[axis] - self.t
            if offset.is_Integer and sizes[axis] == self.count and not (offset and entry.choices):
                return axis, int(offset)
        return None

    def _entry(self, entry: Expr, otherwise: Expr = S.NaN) -> Expr:
        """`otherwise` is the value where the step that is read does not exist."""
        assert isinstance(entry, Element)
        if (place := self._place(entry)) is None:
            return entry.func(entry.args[0], *map(self._inside, entry.subscripts))
        (axis, offset), array = place, self._array(entry.name)
        subscripts = [each for n, each in enumerate(entry.subscripts) if n != axis]
        if entry.name in self.members and not offset:
            return Element(sympy.Symbol(self.computed[entry.name]), *map(self._inside, subscripts))
        sizes = tuple(size for n, size in enumerate(array.sizes) if n != axis)
        indices = subscripts if otherwise is not S.NaN else [Index(f"i{n}", size) for n, size in enumerate(sizes)]
        row = Row(entry.name, axis, offset, self._filler(entry.name, tuple(indices), otherwise) if offset else "")
        if row not in self.rows:
            self.rows[row] = _given(self._named(entry.name, offset), array, sizes)
        return self.rows[row].at(*map(self._inside, subscripts))

    def _filler(self, array: str, indices: tuple[Index, ...], value: Expr) -> str:
        is_array = isinstance(value, Element) and not value.choices and _is_whole(value, self._array(value.name))
        if is_array and value.subscripts == indices:
            return str(value.name)
        if (indices, value) not in self.fillers:
            self.fillers[indices, value] = self.outside.fresh(f"{array}_{'void' if value is S.NaN else 'start'}")
            self.outside.place(Definition(self.fillers[indices, value], indices, value))
        return self.fillers[indices, value]

    def _shifted(self, where: Where) -> Expr | None:
        """`where(t > 0, f(h[t - 1]), start)` as one row, which is `start` at first and then what each step leaves."""
        test, *branches = where.args
        for holds, (taken, otherwise) in (True, branches), (False, branches[::-1]):
            margin = slack(Guard(test, holds))
            for side, edge in (-1, S.Zero), (1, self.count - 1):
                # The branch is taken from this many steps away from the edge.
                distance = S.NaN if margin is None else sympy.expand(side * (edge - self.t) - margin)
                if distance.is_Integer and distance > 0:
                    start = (
                        substitute(otherwise, {self.t: edge})
                        if distance == 1 and self._is_fixed(otherwise)
                        else otherwise
                    )
                    if (entry := self._left_by_a_step(taken, side * int(distance), start)) is not None:
                        return self._entry(entry, start)
        return None

    def _left_by_a_step(self, expr: Expr, offset: int, otherwise: Expr) -> Expr | None:
        """`expr` as an entry of a whole row at that offset, if it reads no other step and `otherwise` fits the row."""
        t, there = self.t, substitute(expr, {self.t: self.t - offset})
        entries = [each for each in parts_of(there, Element) if t in free_indices(each)]
        is_one_step = bool(entries) and all((self._place(each) or (0, 1))[1] == 0 for each in entries)
        if not is_one_step or not self._is_fixed(otherwise) or not free_indices(otherwise) <= free_indices(there) - {t}:
            return None
        is_whole = isinstance(there, Element) and not there.choices and _is_whole(there, self._array(there.name))
        if is_whole:
            return expr
        if self._is_fixed(there):
            return substitute(self._hoisted(there), {t: t + offset})
        indices = (t, *(index for index in ordered_indices(there) if index != t))
        left = Definition(self.outside.fresh("carry"), indices, there)
        self.members[left.name], self.axes[left.name] = left, 0
        self.computed[left.name] = self._named(left.name, 0)
        return left.at(t + offset, *indices[1:])


def _counter(formula: Formula, recurrence: Recurrence) -> sympy.Symbol:
    """The number of the step, named after the index if that name is free."""
    name = recurrence.step_of(recurrence.definitions[0]).name
    taken = formula.names | symbol_names(*(each.body for each in recurrence.definitions)) - {name}
    return sympy.Symbol(fresh_name(name if name.isidentifier() else "t", taken), integer=True, nonnegative=True)


def _is_whole(entry: Element, array: Array) -> bool:
    return tuple(each.size for each in dict.fromkeys(entry.subscripts) if isinstance(each, Index)) == array.sizes


def _given(name: str, array: Array, sizes: tuple[Expr, ...] | None = None) -> Argument:
    """An argument like the array, or like a row of it."""
    sizes = array.sizes if sizes is None else sizes
    if isinstance(array, Argument) and (choices := array.choices) is not None:
        return Argument(name, "index", sizes, (1,) * len(sizes), Choices(name, choices.size, choices.sentinel, sizes))
    return Argument(name, "data", sizes, (1,) * len(sizes))
