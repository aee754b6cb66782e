"""Definitions that read each other in a circle, and the index along which the circle is a sequence of steps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sympy import Expr
from sympy.utilities.iterables import strongly_connected_components

from .nodes import Element, Index, Reduction, evaluated, names_in

if TYPE_CHECKING:
    from .formula import Definition


class Circle(ValueError):
    """Definitions that no order of steps can compute."""

    def __init__(self, reads: "Sequence[tuple[Definition, Element]]", *, is_same_step: bool) -> None:
        super().__init__(", ".join(reader.name for reader, _ in reads))
        self.reads, self.is_same_step = reads, is_same_step
        """Each reader, with an entry of the circle that it reads."""


@dataclass(frozen=True)
class Recurrence:
    definitions: "tuple[Definition, ...]"
    """In the order in which one step computes them."""
    axes: Mapping[str, int]
    """For each, the position of the index that steps."""
    direction: int
    """1 if step t reads t - 1, and -1 if it reads t + 1."""

    def step_of(self, definition: "Definition") -> Index:
        return definition.indices[self.axes[definition.name]]

    def lag(self, reader: "Definition", entry: Element) -> int:
        """How many steps before the reader's own the entry was computed."""
        return -self.direction * int(evaluated(entry.subscripts[self.axes[entry.name]]) - self.step_of(reader))

    @property
    def carried(self) -> set[str]:
        """The definitions that a later step reads."""
        return {
            entry.name for each in self.definitions for entry, _ in _reads(each, self.axes) if self.lag(each, entry)
        }


def in_order(definitions: "Sequence[Definition]") -> "tuple[Definition, ...]":
    """Each after those that it reads, and those of a recurrence together. Otherwise they stay as they are."""
    if not _reads_ahead(definitions):
        return tuple(definitions)
    groups = (_recurrence(each).definitions if _reads_ahead(each) else each for each in _components(definitions))
    return tuple(definition for group in groups for definition in group)


def recurrences(definitions: "Sequence[Definition]") -> tuple[Recurrence, ...]:
    groups = _components(definitions) if _reads_ahead(definitions) else []
    return tuple(_recurrence(group) for group in groups if _reads_ahead(group))


def _bodies(definition: "Definition") -> list[Expr]:
    """A read that SymPy cancels is still made by generated code."""
    return [definition.body] if definition.written is None else [definition.written, definition.body]


def _names_read(definition: "Definition") -> frozenset[str]:
    return frozenset[str]().union(*map(names_in, _bodies(definition)))


def _reads_ahead(definitions: "Sequence[Definition]") -> bool:
    position = {each.name: n for n, each in enumerate(definitions)}
    return any(position.get(name, -1) >= n for n, each in enumerate(definitions) for name in _names_read(each))


def _components(
    definitions: "Sequence[Definition]", edges: Collection[tuple[str, str]] | None = None
) -> "list[list[Definition]]":
    """The largest groups that read each other, each after those that it reads."""
    position = {each.name: n for n, each in enumerate(definitions)}
    if edges is None:
        edges = [(each.name, name) for each in definitions for name in _names_read(each) if name in position]
    graph = list(range(len(definitions))), sorted((position[reader], position[read]) for reader, read in edges)
    return [[definitions[n] for n in sorted(group)] for group in strongly_connected_components(graph)]


def _reads(definition: "Definition", names: Collection[str]) -> list[tuple[Element, frozenset[Index]]]:
    """The entries of the named arrays that it reads, each with the indices that are bound around it."""

    def visit(expr: Expr, bound: frozenset[Index]) -> Iterator[tuple[Element, frozenset[Index]]]:
        if isinstance(expr, Element) and expr.name in names:
            yield expr, bound
        for arg in expr.args if not names_in(expr).isdisjoint(names) else ():
            yield from visit(arg, bound | set(expr.indices) if isinstance(expr, Reduction) else bound)

    return list(dict.fromkeys(read for body in _bodies(definition) for read in visit(body, frozenset())))


def _recurrence(group: "Sequence[Definition]") -> Recurrence:
    named = {each.name: each for each in group}
    reads = [(each, *read) for each in group for read in _reads(each, named)]

    def fits(axes: Mapping[str, int], direction: int) -> bool:
        for reader, entry, bound in reads:
            if reader.name in axes and entry.name in axes:
                step, axis = reader.indices[axes[reader.name]], axes[entry.name]
                offset = evaluated(entry.subscripts[axis]) - step
                is_earlier = offset.is_Integer and offset * direction <= 0 and step not in bound
                if not is_earlier or named[entry.name].sizes[axis] != step.size:
                    return False
        return True

    def choices(axes: dict[str, int], direction: int) -> Iterator[dict[str, int]]:
        # Next comes one that a settled definition reads, which leaves it little choice.
        waiting = [entry.name for reader, entry, _ in reads if entry.name not in axes and reader.name in axes]
        if axes and not waiting:
            yield axes
            return
        name = waiting[0] if axes else group[0].name
        for axis in range(len(named[name].indices)):
            if fits(more := axes | {name: axis}, direction):
                yield from choices(more, direction)

    for direction in 1, -1:
        for axes in choices({}, direction):
            found = Recurrence(tuple(group), axes, direction)
            unmoved = [(reader, entry) for reader, entry, _ in reads if not found.lag(reader, entry)]
            if not _circle(group, unmoved):
                ordered = _components(group, [(reader.name, entry.name) for reader, entry in unmoved])
                return Recurrence(tuple(each for (each,) in ordered), axes, direction)
    plain = [(reader, entry) for reader, entry, _ in reads if all(isinstance(each, Index) for each in entry.subscripts)]
    circle = _circle(group, [(reader, entry) for reader, entry in plain if {*entry.subscripts} <= {*reader.indices}])
    raise Circle(circle or [(reader, entry) for reader, entry, _ in reads], is_same_step=bool(circle))


def _circle(
    group: "Sequence[Definition]", reads: "Sequence[tuple[Definition, Element]]"
) -> "list[tuple[Definition, Element]]":
    """Some of the reads that lead back to where they began, in order; none if there is no such way."""
    for component in _components(group, [(reader.name, entry.name) for reader, entry in reads]):
        names = {each.name for each in component}
        onward = {
            reader.name: (reader, entry) for reader, entry in reversed(reads) if {reader.name, entry.name} <= names
        }
        way = [component[0].name]
        while onward and (name := onward[way[-1]][1].name) not in way:
            way.append(name)
        if onward:
            return [onward[each] for each in way[way.index(name) :]]
    return []
