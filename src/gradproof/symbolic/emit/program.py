"""Array operations on positional axes, each made once, and values that give those axes index names."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

from sympy import Expr, S

from ..nodes import Index
from .magnitudes import Magnitude, excess, magnitude_of, of_product, reach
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
    magnitude: Magnitude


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

    def __init__(self, layouts: Iterable[tuple[Expr, ...]], fixed: Iterable[tuple[Expr, ...]]) -> None:
        """`layouts` are the sizes of the formula's arrays. The caller sees those that are `fixed`."""
        self.layouts, self.fixed = list(dict.fromkeys(layouts)), set(fixed)
        self.head: tuple[Index, ...] = ()
        """The indices of the definition at hand, whose order settles that of axes of one size."""
        self.ops: dict[object, Op] = {}

    def op(self, kind: str, operands: Sequence[Op], type: Type, sizes: Sequence[Expr] = (), **details: object) -> Op:
        key = (kind, tuple(operands), tuple(details.items()))
        if key not in self.ops:
            serial, scaling = len(self.ops), SPELLINGS[kind].scaling if operands else "own"
            magnitude = magnitude_of(scaling, [each.magnitude for each in operands], serial) if type == "real" else {}
            self.ops[key] = Op(*key, type, tuple(sizes), serial, magnitude)
        return self.ops[key]

    def value(
        self, kind: str, operands: Sequence[Op], type: Type, axes: Sequence[Index], /, **details: object
    ) -> Value:
        return Value(self.op(kind, operands, type, [index.size for index in axes], **details), tuple(axes))

    def argument(self, name: str, type: Type, sizes: Sequence[Expr], sources: Iterable[int]) -> Op:
        """`sources` are those that its magnitude shares with other arguments."""
        op = self.op("name", (), type, sizes, text=name)
        if type == "real":
            op.magnitude.update(dict.fromkeys(sources, 1))
        return op

    def number(self, text: str) -> Value:
        kind = "size" if " " in text else "signed number" if text.startswith("-") else "name"
        return self.value(kind, (), "number", (), text=text)

    def beside(self, values: Sequence[Value], type: Literal["real", "integer"]) -> list[Value]:
        """The values as arguments of a function, which needs one of them to be an array."""
        has_array = any(value.op.type != "number" for value in values)
        return [
            self.value(f"{type} operand", [value.op], type, ())
            if has_array and value.op.type == "number"
            else self.cast(value, type)
            for value in values
        ]

    def filled(self, value: Op, shape: Sequence[Value], sizes: Sequence[Expr], **details: object) -> Op:
        """A new array, of the value broadcast to the shape."""
        lengths = self.op("list", [length.op for length in shape], "number")
        return self.op("copy", [value, lengths], "real", sizes, **details)

    def cast(self, value: Value, type: Literal["real", "integer"] = "real") -> Value:
        return value if value.op.type == type else self.value(type, [value.op], type, value.axes)

    def laid_out(self, axes: Iterable[Index]) -> tuple[Index, ...]:
        """The indices in the order that an array of the formula has their sizes, so that memory is read in order."""
        given = list(dict.fromkeys(axes))
        remaining = [*(index for index in self.head if index in given), *(i for i in given if i not in self.head)]
        wanted = Counter(index.size for index in remaining)
        ordered = given
        for layout in self.layouts:
            if wanted <= Counter(layout):
                ordered = []
                for size in layout:
                    ordered += [index for index in remaining if index.size == size and index not in ordered][:1]
                break
        # NumPy's inner loop is over the last axis, and must not be short, unless an argument or a result has it so.
        if ordered and _is_short(ordered[-1]) and tuple(index.size for index in ordered) not in self.fixed:
            ordered.sort(key=lambda index: not _is_short(index))
        return tuple(ordered)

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
        if types == {"number"} and (kind == "**" or (kind == "/" and not _literal(right.op))):
            # Python would raise at 1 / 0, and turn a root of a negative number complex.
            return self.elementwise(kind, "real", self.cast(left), right)
        type: Type = "real" if "real" in types else "integer" if "integer" in types else "number"
        return self.elementwise(kind, type, left, right)

    def added(self, onto: Value | None, value: Value) -> Value:
        return value if onto is None else self.arithmetic("+", onto, value)

    def folded(self, operator: Literal["+", "*"], items: Sequence[Signed]) -> Value:
        """Add or multiply the items, doing what can be done on small arrays first.

        Where there is a choice, no partial product is more extreme than a factor or the result: `x / s / s` does not
        become `x / (s * s)`.
        """
        pending = list(items)
        allowed = reach(magnitudes(items)) if operator == "*" else None
        while len(pending) > 1:
            pending.sort(key=lambda item: by_age(item.value))
            best, least = (0, 1), None
            for pair in _cheapest_pairs(pending):
                over = 0 if allowed is None else excess(magnitudes(pending[n] for n in pair), allowed)
                if least is None or over < least:
                    best, least = pair, over
                if not over:
                    break
            second, first = pending.pop(best[1]), pending.pop(best[0])
            pending.append(self._joined(operator, first, second))
        return self.chained(pending, operator)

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
        could_be_done = value.op.kind.startswith("keep") and set(mask.axes) <= set(value.axes)
        if could_be_done and value.op.operands[0] is self.aligned(mask, value.axes):
            return value
        if _literal(value.op) == 1:
            return self.cast(mask)
        is_scattered = mask.axes and set(value.axes) <= set(mask.axes) and _tests_values(mask.op)
        return self.elementwise("keep scattered" if is_scattered else "keep", "real", mask, self.cast(value))


def _is_short(index: Index) -> bool:
    return bool(index.size.is_Integer and index.size <= 4)


def _cheapest_pairs(items: Sequence[Signed]) -> Iterator[tuple[int, int]]:
    """Positions among items sorted `by_age`: a small one with one that spans it, then the largest with the next."""
    axes = [set(item.value.axes) for item in items]
    everything = set[Index]().union(*axes)
    small = [n for n in reversed(range(len(items))) if axes[n] < everything]
    yield from ((host, n) for n in small for host in small if host < n and axes[n] <= axes[host])
    yield from combinations(range(len(items)), 2)


def _tests_values(mask: Op) -> bool:
    """A test of indices changes its outcome seldom, and so costs `np.where` little."""
    return any(each.type == "real" or (each.type == "boolean" and _tests_values(each)) for each in mask.operands)


def magnitudes(items: Iterable[Signed]) -> list[Magnitude]:
    return [of_product([item.value.op.magnitude], -1 if item.inverted else 1) for item in items]


def by_age(value: Value) -> tuple[int, int]:
    """Large before small, and new before old: a new array may be overwritten, an argument may not."""
    return -len(value.axes), -value.op.serial


def _literal(op: Op) -> float | None:
    text = str(dict(op.details).get("text"))
    return float(text) if op.kind in ("name", "signed number") and text.lstrip("-")[0].isdigit() else None
