"""Reading and writing at subscripts: by a slice or a strided window where they are linear, else by index arrays."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import sympy
from sympy import Expr, S

from ..indices import free_indices, is_integral, limits
from ..nodes import Amax, Index, Reduction, Sum
from ..sums import Guard, guarded, is_match, unguarded
from .affine import Edge, Line, line, margin
from .program import Op, Value

if TYPE_CHECKING:
    from .lower import Lowering


MAX_STACKED = 16
"""The longest axis whose entries are each written out."""


class Subscripts:
    def __init__(self, lowering: "Lowering") -> None:
        self.lowering, self.program = lowering, lowering.program

    def read(self, op: Op, subscripts: Sequence[Expr], filler: Expr = S.NaN) -> Value:
        """The entries of an array, and the filler where they are off it."""

        def is_plain(n: int) -> bool:
            own, others = subscripts[n], sympy.Tuple(*subscripts[:n], *subscripts[n + 1 :])
            return isinstance(own, Index) and own.size == op.sizes[n] and own not in free_indices(others)

        computed = [n for n in range(len(subscripts)) if not is_plain(n)]
        if not computed:
            return Value(op, tuple(subscripts))
        tests = [test for n in computed for test in limits(subscripts[n], op.sizes[n])]
        fill = self.lowering.real(filler if op.type == "real" else S.Zero).op
        if (lines := _separate_lines(subscripts)) is None:
            return self._gathered(op, subscripts, computed, fill, is_inside=not tests)
        axes = [index for each in lines for index in each.steps]
        if not tests and all(map(_is_slice, lines)):
            slots = (self._slice(each) if n in computed else ":" for n, each in enumerate(lines[: computed[-1] + 1]))
            return self.program.value("slice", [op], op.type, axes, slots=", ".join(slots))
        n, (start, steps) = computed[0], lines[computed[0]]
        if len(computed) == 1 and [(index.size, step) for index, step in steps.items()] == [(op.sizes[n], 1)]:
            by = self.program.number(self.lowering.names.of_sizes(-start)).op
            return self.program.value("shifted", [op, by, fill], op.type, axes, axis=n)
        places = self._places([each if n in computed else None for n, each in enumerate(lines)])
        window = self.program.value("window", [op, fill, *places], op.type, axes)
        is_sliding = any(len(each.steps) > 1 for each in lines) and op.type != "boolean"
        return self.program.elementwise("packed", op.type, window) if is_sliding else window

    def inside(self, edge: Edge) -> Value:
        """Where the subscript is on its axis. As a window, this mask takes no more memory than the axis."""
        length = self.lowering.integer(self.lowering.count(edge.size)).op
        return self.read(self.program.op("all true", [length], "boolean", [edge.size]), [edge.subscript], S.Zero)

    def scattered(
        self,
        how: type[Reduction],
        targets: Mapping[Index, Expr],
        summed: Sequence[Index],
        term: Expr,
        onto: Value | None,
    ) -> Value:
        """Reduce `term` into the entry that `targets` names, over every value of the summed indices."""
        program, lowering = self.program, self.lowering
        guards, value = unguarded(term) if how is Sum else ([], term)
        # What lands off the array is dropped anyway.
        needless = {each for target, source in targets.items() for each in Edge(source, target.size).margins} - {None}
        term = guarded([guard for guard in guards if margin(guard) not in needless], value)
        lines = _separate_lines(list(targets.values()))
        if how is Sum and lines and all(index in summed for each in lines for index in each.steps):
            return self._overlaid(dict(zip(targets, lines, strict=True)), summed, term, onto)
        subscripts = {target: lowering.subscript(source) for target, source in targets.items()}
        sources = program.joint_axes(list(subscripts.values()))
        values = lowering.array(how(term, *(index for index in summed if index not in sources)))
        subscripts |= {index: lowering.integer(index) for index in sources if index not in summed}
        rest = [index for index in values.axes if index not in sources]
        axes = [*program.laid_out(subscripts), *rest]
        base, onto = self._base(onto, axes, S.NegativeInfinity if how is Amax else S.Zero)
        places = [program.aligned(subscripts[index], sources) for index in axes if index in subscripts]
        operands = [base, program.aligned(values, [*sources, *rest]), *places]
        return program.added(onto, program.value("scatter max" if how is Amax else "scatter", operands, "real", axes))

    def _overlaid(self, lines: Mapping[Index, Line], summed: Sequence[Index], term: Expr, onto: Value | None) -> Value:
        """The adjoint of a window."""
        program, sources = self.program, [index for each in lines.values() for index in each.steps]
        values = self.lowering.array(Sum(term, *(index for index in summed if index not in sources)))
        is_shift = all(list(each.steps.values()) in ([1], [-1]) for each in lines.values())
        if is_shift and set(sources) <= set(values.axes):
            # Each entry gets one value at most, so this is a shifted read.
            back = {i: step * (target - each.start) for target, each in lines.items() for i, step in each.steps.items()}
            return program.added(onto, self.read(values.op, [back.get(i, i) for i in values.axes], S.Zero))
        axes = program.laid_out([*(index for index in values.axes if index not in sources), *lines])
        axes = onto.axes if onto is not None and set(onto.axes) == set(axes) else axes
        base, onto = self._base(onto, axes, S.Zero)
        spread = program.aligned(values, [i for axis in axes for i in (lines[axis].steps if axis in lines else [axis])])
        places = self._places([lines.get(axis) for axis in axes])
        overlay = program.value("overlay", [base, spread, *places], "real", axes)
        if len(lines) == 1 and not sources:
            overlay = self._as_stack(overlay, axes.index(*lines)) or overlay
        return program.added(onto, overlay)

    def _as_stack(self, overlay: Value, axis: int) -> Value | None:
        """Zeros onto which each entry of a short axis is laid once, as the gates of a cell are, need not be made."""
        op, sizes, parts = overlay.op, overlay.op.sizes, dict[Op, Op]()
        if not sizes[axis].is_Integer or sizes[axis] > MAX_STACKED:
            return None
        numbers, whole = [self.program.number(str(n)).op for n in range(sizes[axis])], self.program.number("None").op
        while op.kind == "overlay" and len(parts) < len(numbers):
            op, part, *places = op.operands
            place = places.pop(axis)
            if place in parts or set(places) - {whole} or part.sizes != sizes[:axis] + sizes[axis + 1 :]:
                return None
            parts[place] = part
        if parts.keys() != set(numbers) or op.kind != "copy" or op.operands[0] is not self.program.number("0").op:
            return None
        return self.program.value("stack", [parts[n] for n in numbers], "real", overlay.axes, axis=axis)

    def _base(self, onto: Value | None, axes: Sequence[Index], empty: Expr) -> tuple[Op, Value | None]:
        """The array to write into, and what is still to be added afterwards."""
        if onto is not None and set(onto.axes) == set(axes):
            return self.program.aligned(onto, axes), None
        return self.lowering.filled(self.lowering.real(empty).op, axes), onto

    def _gathered(
        self, op: Op, subscripts: Sequence[Expr], computed: Sequence[int], fill: Op, is_inside: bool
    ) -> Value:
        program, places, n = self.program, [self.lowering.subscript(subscripts[n]) for n in computed], computed[0]
        is_inside = is_inside and is_integral(subscripts[n]) and not self.lowering.defined_if(subscripts[n])
        if len(computed) == 1 and is_inside and places[0].axes:
            taken = [*subscripts[:n], *places[0].axes, *subscripts[n + 1 :]]
            return program.value("take", [op, places[0].op], op.type, taken, axis=n, skipped=":, " * n)
        slots = [Index(f"#{n}", size) for n, size in enumerate(op.sizes)]
        plain = [n for n in range(len(subscripts)) if n not in computed]
        view = program.aligned(Value(op, tuple(slots)), [slots[n] for n in (*computed, *plain)])
        sources = program.joint_axes(places)
        operands = [view, fill, *(program.aligned(place, sources) for place in places)]
        return program.value("gather", operands, op.type, [*sources, *(subscripts[n] for n in plain)])

    def _slice(self, along: Line) -> str:
        start = self.lowering.names.of_sizes(along.start)
        for index, step in along.steps.items():
            stop = self.lowering.names.of_sizes(along.start + step * self.lowering.count(index.size))
            return f"{start * (start != '0')}:{stop}{f':{step}' * (step != 1)}"
        return start

    def _places(self, lines: Sequence[Line | None]) -> list[Op]:
        """As `_window` and `_overlay` take them."""
        program, lowering = self.program, self.lowering

        def number(expr: Expr) -> Op:
            return program.number(lowering.names.of_sizes(expr)).op

        def place(along: Line) -> Op:
            runs = ([number(step), lowering.length(index).op] for index, step in along.steps.items())
            items = [number(along.start), *(program.op("tuple", run, "number") for run in runs)]
            return program.op("tuple", items, "number") if along.steps else items[0]

        return [program.number("None").op if each is None else place(each) for each in lines]


def _separate_lines(subscripts: Sequence[Expr]) -> list[Line] | None:
    """The subscripts, if each is linear in indices of its own."""
    lines = [each for each in map(line, subscripts) if each]
    indices = [index for each in lines for index in each.steps]
    return lines if len(lines) == len(subscripts) and len(set(indices)) == len(indices) else None


def _is_slice(along: Line) -> bool:
    """torch has no negative steps, and a constant may be zero."""
    return len(along.steps) <= 1 and all(step.is_Integer and 0 < step < 2**31 for step in along.steps.values())


def pinned(summed: Sequence[Index], deltas: list[Guard], guards: list[Guard]) -> tuple[dict[Index, Expr], list[Guard]]:
    """The free indices that the matches pin to one value each, and the guards that are left."""
    targets: dict[Index, Expr] = {}
    left = []
    for guard in [*deltas, *guards]:
        sides = guard.test.left, guard.test.right
        # Outside a sum, a test is cheaper as the mask that it was written as.
        can_pin = guard in deltas or (is_match(guard) and not free_indices(guard.test).isdisjoint(summed))
        used = free_indices(sympy.Tuple(*targets, *targets.values()))
        for target, source in (sides, sides[::-1]) if can_pin else ():
            is_free = isinstance(target, Index) and target not in (*summed, *used, *free_indices(source))
            if is_free and free_indices(source).isdisjoint(targets):
                targets[target] = source
                break
        else:
            left.append(guard)
    return targets, left
