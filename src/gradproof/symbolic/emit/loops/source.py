"""The lines of one loop."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from sympy import Expr

from ...formula import Formula
from ...functions import Max
from ...indices import is_never_negative, nonzero_divisors
from ...nodes import Compare
from ...notation import show_definition
from ..lower import Lowering
from ..naming import Names, comment
from ..program import Op
from ..schedule import Schedule
from ..spellings import SPELLINGS, Target
from .split import Loop, Row


class LoopSource:
    def __init__(
        self,
        loop: Loop,
        formula: Formula,
        kept: Collection[str],
        names: Names,
        forward: Collection[str],
        tangents: Collection[str],
    ) -> None:
        """`kept` names the arrays that are read after the loop. The last three are as for `Lowering`."""
        self.loop, self.formula, step = loop, formula, loop.step
        self.heading = comment(f"Step by step: {', '.join(loop.recurrence.axes)}").splitlines()[0]
        self.handed_on = [row for row in loop.rows if row.array in loop.computed and abs(row.offset) == 1]
        """The rows that one step leaves in a variable for the next."""
        looked_up = {
            row.array: row.axis for row in loop.rows if row.array in loop.computed and row not in self.handed_on
        }
        self.stored = {name: axis for name, axis in loop.recurrence.axes.items() if name in kept} | looked_up
        """The arrays of which every row is kept, each with its stepped axis."""
        of_rows = {each.name: row.array for row, each in loop.rows.items()} | {
            row: name for name, row in loop.computed.items()
        }
        forward, tangents = (
            {*each, *(row for row, name in of_rows.items() if name in each)} for each in (forward, tangents)
        )
        self.lowering = Lowering(step, names, forward, tangents)
        self.results: dict[str, Op] = {}
        for name in [*self.stored, *(handed := [row.array for row in self.handed_on])]:
            definition = step.defined[loop.computed[name]]
            value = self.lowering.defined[definition.name]
            is_row = value.op.kind == "name" and value.axes == definition.indices and value.op.type == "real"
            self.results[name] = value.op if is_row and name not in handed else self.lowering.result(definition, [])
        shown = {each.name: comment(show_definition(each, formula.arrays)) for each in loop.recurrence.definitions}
        self.sections = [
            (shown.get(name, ""), names[row], self.results.get(name) or self.lowering.defined[row].op)
            for name, row in loop.computed.items()
        ]
        self._rows_alone = replace(step, arguments=tuple(loop.rows.values()))
        for name in (loop.counter.name, *(each.name for each in loop.rows.values()), *loop.computed):
            names[name]

    @property
    def requirements(self) -> list[Compare]:
        """Tests on sizes, as `Lowering` has them."""
        loop = self.loop
        sizes = [loop.count, *(size for each in loop.step.definitions for size in each.sizes)]
        return [
            *nonzero_divisors(*sizes),
            *(test.xreplace({loop.counter: abs(loop.count)}) for test in self.lowering.requirements),
        ]

    def lines(self, target: Target, names: Names, local_names: Mapping[str, str]) -> Iterator[str]:
        loop, real = self.loop, local_names["real"]
        t, count = names[loop.counter.name], _length(loop.count, names)
        steps = f"{'_' * ('range' in names.taken)}range({count})"
        # Under vmap, torch cannot write a row into an array.
        stores = {
            name: names.fresh(f"{name}_rows") if axis or target != "numpy" else names[name]
            for name, axis in self.stored.items()
        }
        sources = {(row.array, row.axis) for row in loop.rows if row.array not in loop.computed}
        rows = {each: names.fresh(f"{each[0]}_rows") if each[1] else names[each[0]] for each in sorted(sources)}
        rows |= {(name, axis): stores[name] for name, axis in self.stored.items()}
        written = {
            self.results[name]: name for name in self.stored if target == "numpy" and _has_out(self.results[name])
        }
        schedule = Schedule(
            self.sections,
            list(self.results.values()),
            target,
            lambda op: self._rows_alone.is_large(op.sizes),
            names.fresh,
            local_names,
            homes={op: f"{stores[name]}[{t}]" for op, name in written.items()},
        )

        def fetched(row: Row) -> str:
            if not row.offset:
                return f"{rows[row.array, row.axis]}[{t}]"
            place = f"{t} {'+' if row.offset > 0 else '-'} {abs(row.offset)}"
            if target == "jax":
                return f"_row({rows[row.array, row.axis]}, {place}, {names[row.otherwise]})"
            exists = f"{place} < {count}" if row.offset > 0 else f"{place} >= 0"
            return f"{rows[row.array, row.axis]}[{place}] if {exists} else {names[row.otherwise]}"

        yield self.heading
        yield from (f"{rows[name, axis]} = _rows({names[name]}, {axis})" for name, axis in sorted(sources) if axis)
        body = [f"{names[each.name]} = {fetched(row)}" for row, each in loop.rows.items() if row not in self.handed_on]
        body += (line for line, _ in schedule.lines())
        if target == "jax":
            yield from self._in_jax(body, stores, schedule, names, real)
            return
        for name, store in stores.items():
            yield (
                f"{store} = np.empty({self._shape(name, 0, names)}, {real})"
                if target == "numpy"
                else f"{store}: dict[int, Any] = {{}}"
            )
        yield from (f"{names[loop.rows[row].name]} = {names[row.otherwise]}" for row in self.handed_on)
        yield f"for {t} in {steps}{'[::-1]' * (loop.recurrence.direction < 0)}:"
        copied = [name for name in stores if name not in written.values()]
        body += (f"{stores[name]}[{t}] = {schedule.text(self.results[name])}" for name in copied)
        body += (f"{names[loop.rows[row].name]} = {schedule.text(self.results[row.array])}" for row in self.handed_on)
        yield from (f"    {line}" for line in body)
        for name, store in stores.items():
            axis = self.stored[name]
            if target == "numpy":
                yield from [f"{names[name]} = np.moveaxis({store}, 0, {axis})"] * bool(axis)
            else:
                stacked = f"torch.stack([{store}[{t}] for {t} in {steps}], {axis})"
                empty = f"{real}(0).new_zeros({self._shape(name, axis, names)})"
                yield f"{names[name]} = {stacked} if {store} else {empty}"

    def _in_jax(
        self, body: list[str], stores: Mapping[str, str], schedule: Schedule, names: Names, real: str
    ) -> Iterator[str]:
        """The step is a function from one state to the next, so that it is compiled once."""
        loop, step = self.loop, names.fresh("step")
        t, count = names[loop.counter.name], _length(loop.count, names)
        firsts = {store: f"jnp.zeros({self._shape(name, 0, names)}, {real})" for name, store in stores.items()}
        nexts = [f"{store}.at[{t}].set({schedule.text(self.results[name])})" for name, store in stores.items()]
        for row in self.handed_on:
            shape = self._shape(row.array, None, names)
            firsts[names[loop.rows[row].name]] = f"jnp.full({shape}, {names[row.otherwise]}, {real})"
            nexts.append(schedule.text(self.results[row.array]))
        state, comma = ", ".join(firsts), "," * (len(firsts) == 1)
        yield f"def {step}({', '.join(f'{name}: Any' for name in (t, *firsts))}) -> Any:"
        yield from (f"    {line}" for line in (*body, f"return ({', '.join(nexts)}{comma})"))
        yield from (f"{name} = {first}" for name, first in firsts.items())
        yield f"({state}{comma}) = _loop({step}, {count}, {loop.recurrence.direction < 0}, {state})"
        yield from (f"{names[name]} = jnp.moveaxis({stores[name]}, 0, {axis})" for name, axis in self.stored.items())

    def _shape(self, name: str, axis: int | None, names: Names) -> str:
        """With the stepped axis at `axis`; without one, that of a row."""
        lengths = [_length(size, names) for size in self.loop.step.defined[self.loop.computed[name]].sizes]
        if axis is not None:
            lengths.insert(axis, _length(self.loop.count, names))
        return f"[{', '.join(lengths)}]"


def _has_out(op: Op) -> bool:
    """Whether NumPy can write it straight into a row."""
    return bool(op.sizes) and SPELLINGS[op.kind].fills_out


def _length(size: Expr, names: Names) -> str:
    return names.of_sizes(size if is_never_negative(size) else Max(size, 0))
