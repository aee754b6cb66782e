"""Array operations on positional axes, each made once, and values that give those axes index names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sympy import Expr, S

from ..nodes import Index
from .spellings import SPELLINGS

Type = Literal["number", "integer", "boolean", "real"]
"""A number is Python's own: it takes the dtype of the array that it meets, but most functions cannot take it."""


@dataclass(frozen=True, eq=False)
class Op:
    kind: str
    """A key of `SPELLINGS`."""
    operands: tuple["Op", ...]
    details: tuple[tuple[str, object], ...]
    type: Type
    sizes: tuple[Expr, ...]
    serial: int


class Value(NamedTuple):
    """An operation whose axes run over these indices. It is constant along any other index."""

    op: Op
    axes: tuple[Index, ...] = ()


class Signed(NamedTuple):
    """A term to add or subtract, or a factor to multiply or divide by."""

    value: Value
    inverted: bool = False


class Program:
    """Makes operations. Asking twice for the same gives the same `Op`, whatever its indices are called."""

    def __init__(self, layouts: Iterable[tuple[Expr, ...]]) -> None:
        self.layouts = list(dict.fromkeys(layouts))
        self.ops: dict[object, Op] = {}

    def op(self, kind: str, operands: Sequence[Op], type: Type, sizes: Sequence[Expr] = (), **details: object) -> Op:
        key = (kind, tuple(operands), tuple(details.items()))
        return self.ops.setdefault(key, Op(*key, type, tuple(sizes), len(self.ops)))

    def value(
        self, kind: str, operands: Sequence[Op], type: Type, axes: Sequence[Index], /, **details: object
    ) -> Value:
        return Value(self.op(kind, operands, type, [index.size for index in axes], **details), tuple(axes))

    def number(self, text: str) -> Value:
        return self.value("negative name" if text.startswith("-") else "name", (), "number", (), text=text)

    def cast(self, value: Value, type: Literal["real", "integer"] = "real") -> Value:
        return value if value.op.type == type else self.value(type, [value.op], type, value.axes)

    def laid_out(self, axes: Iterable[Index]) -> tuple[Index, ...]:
        """The indices in the order that an array of the formula has their sizes, so that memory is read in order."""
        remaining = list(dict.fromkeys(axes))
        wanted = Counter(index.size for index in remaining)
        for layout in self.layouts:
            if wanted <= Counter(layout):
                ordered = []
                for size in layout:
                    ordered += [index for index in remaining if index.size == size and index not in ordered][:1]
                return tuple(ordered)
        return tuple(remaining)

    def joint_axes(self, values: Sequence[Value]) -> tuple[Index, ...]:
        widest = max(values, key=lambda value: len(value.axes)).axes
        axes = tuple(dict.fromkeys([*widest, *(index for value in values for index in value.axes)]))
        return axes if axes == widest else self.laid_out(axes)

    def aligned(self, value: Value, axes: Sequence[Index]) -> Op:
        """A view of the value that broadcasts against `axes`."""
        op, present = value.op, [index for index in axes if index in value.axes]
        order = tuple(value.axes.index(index) for index in present)
        straight, sizes = tuple(range(len(order))), [index.size for index in present]
        if order[:-2] == straight[:-2] and order != straight:
            op = op.operands[0] if op.kind == "matrix transpose" else self.op("matrix transpose", [op], op.type, sizes)
        elif order != straight:
            op = self.op("transpose", [op], op.type, sizes, axes=order)
        spanned = axes[axes.index(present[0]) :] if present else ()
        if len(spanned) == len(present):
            return op
        slots = ", ".join(":" if index in present else "None" for index in spanned)
        return self.op("expand", [op], op.type, [i.size if i in present else S.One for i in spanned], slots=slots)

    def elementwise(self, kind: str, type: Type, *values: Value) -> Value:
        operands = sorted(values, key=by_age) if SPELLINGS[kind].commutes else values
        axes = self.joint_axes(operands)
        return self.value(kind, [self.aligned(value, axes) for value in operands], type, axes)

    def arithmetic(self, kind: str, left: Value, right: Value) -> Value:
        types = {left.op.type, right.op.type}
        if types == {"number"} and (kind == "**" or (kind == "/" and not _is_literal(right.op))):
            # Python would raise at 1 / 0, and turn a root of a negative number complex.
            return self.elementwise(kind, "real", self.cast(left), right)
        type: Type = "real" if "real" in types else "integer" if "integer" in types else "number"
        return self.elementwise(kind, type, left, right)

    def folded(self, operator: Literal["+", "*"], items: Sequence[Signed]) -> Value:
        """Add or multiply the items, doing what can be done on small arrays first."""
        everything = {index for item in items for index in item.value.axes}
        pending = sorted(items, key=lambda item: by_age(item.value))
        large: list[Signed] = []
        while pending:
            item = pending.pop()
            hosts = [n for n, other in enumerate(pending) if set(item.value.axes) <= set(other.value.axes) < everything]
            if hosts:
                pending[hosts[-1]] = self._joined(operator, pending[hosts[-1]], item)
            else:
                large.insert(0, item)
        return self.chained(large, operator)

    def chained(self, items: Sequence[Signed], operator: Literal["+", "*"] = "+") -> Value:
        """Add or multiply the items from left to right."""
        result = items[0]
        for item in items[1:]:
            result = self._joined(operator, result, item)
        if not result.inverted:
            return result.value
        if operator == "+":
            return self.elementwise("negate", result.value.op.type, result.value)
        return self.arithmetic("/", self.number("1"), result.value)

    def _joined(self, operator: str, first: Signed, second: Signed) -> Signed:
        if first.inverted == second.inverted:
            return Signed(self.arithmetic(operator, first.value, second.value), first.inverted)
        plain, inverted = (second, first) if first.inverted else (first, second)
        return Signed(self.arithmetic({"+": "-", "*": "/"}[operator], plain.value, inverted.value))

    def reduced(self, kind: str, value: Value, indices: Iterable[Index]) -> Value:
        gone = set(indices)
        positions = tuple(n for n, index in enumerate(value.axes) if index in gone)
        if not positions:
            return value
        kept = [index for index in value.axes if index not in gone]
        if kind == "sum" and positions == (0,) and len(kept) == 1:
            return self.value("sum rows", [value.op], value.op.type, kept)
        return self.value(kind, [value.op], value.op.type, kept, axes=positions if positions[1:] else positions[0])

    def kept(self, mask: Value, value: Value) -> Value:
        """The value where the mask is true, and exactly zero elsewhere."""
        could_be_done = value.op.kind == "keep" and set(mask.axes) <= set(value.axes)
        if could_be_done and value.op.operands[0] is self.aligned(mask, value.axes):
            return value
        if _is_literal(value.op) and dict(value.op.details)["text"] == "1":
            return self.cast(mask)
        return self.elementwise("keep", "real", mask, self.cast(value))


def by_age(value: Value) -> tuple[int, int]:
    """Large before small, and new before old: a new array may be overwritten, an argument may not."""
    return -len(value.axes), -value.op.serial


def _is_literal(op: Op) -> bool:
    return op.kind in ("name", "negative name") and str(dict(op.details)["text"]).lstrip("-")[0].isdigit()
