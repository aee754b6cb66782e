"""One formula as one Python function: its signature, the checks on its arguments, its body and its results."""

import textwrap
from collections.abc import Iterable, Sequence

from ..formula import Constant, Formula
from ..nodes import names_in
from ..notation import Arrays, show_definition
from .interface import Interface, wrapped
from .loops.source import LoopSource
from .loops.split import Loop, split
from .lower import Lowering
from .naming import WANTED, Names, comment, quoted
from .optimise import optimised
from .program import Op
from .schedule import Schedule
from .selection import is_wanted, needs, selected
from .spellings import LOCALS, Target


class Function:
    """The operations of a function, which all targets share."""

    def __init__(self, formula: Formula, name: str, forward: Arrays, selectable: Sequence[str] = ()) -> None:
        """`forward` holds the arrays of the forward pass. `selectable` has a name by which to ask for each result."""
        self.selectable = selectable
        count = sum(each.name in forward for each in formula.inputs) * (name in ("jvp", "double_backward"))
        tangents = [each.name for each in formula.arguments[:count]]
        # At second order, inlining would gather products of four and more arguments, which leave the range of floats.
        formula = optimised(formula, forward, tangents, inline=name != "double_backward")
        self.formula, self.name, self.is_gradient = formula, name, name.endswith("backward")
        self.names = python_names(formula)
        outside, stages = split(formula)
        self.lowering = lowering = Lowering(outside, self.names, forward, tangents)
        self.arrays: dict[str, Op] = {}
        """The outputs and what loops read, each in an array of its own."""
        self.aliases: dict[str, str | None] = {}
        """Those that are the array which a loop has made."""
        for output in dict.fromkeys([*formula.outputs, *outside.outputs]):
            if output in outside.defined and (made := _renamed(formula, output)) not in {None, *self.aliases.values()}:
                self.aliases[output] = made
            elif output in outside.defined:
                returned = [op for name, op in self.arrays.items() if {name, output} <= {*formula.outputs}]
                self.arrays[output] = lowering.result(outside.defined[output], returned)

        loops = [each for each in stages if isinstance(each, Loop)]
        read = set[str]().union(*(names_in(each.body) for each in outside.definitions), *(each.reads for each in loops))
        self.loops: dict[str, LoopSource] = {}
        """By the comment that marks its place."""
        self.sections: list[tuple[str, str, Op]] = []
        # Results that nothing reads go last, the largest at the very end, when it can overwrite the most.
        for each in sorted(
            stages, key=lambda each: -1 if isinstance(each, Loop) or each.name in read else len(each.indices)
        ):
            if isinstance(each, Loop):
                loop = LoopSource(each, formula, read | {*formula.outputs}, self.names, forward, tangents)
                self.loops[loop.heading] = loop
                self.sections.append((loop.heading, "", lowering.program.number("0").op))
            else:
                end = self.arrays.get(each.name) or lowering.defined[each.name].op
                self.sections.append((comment(show_definition(each, outside.arrays)), self.names[each.name], end))

    def source(self, target: Target, doc: str) -> str:
        """Gradients are always returned as a tuple. Otherwise a single result is returned bare."""
        interface, count = Interface(self.formula, self.names.copy(), target), len(self.formula.outputs)
        body = "\n".join([f'"""{doc}"""', *self.body(interface)])
        kind = "Any" if self.selectable else "Array"
        returns = f"tuple[{', '.join([kind] * count)}]" if count > 1 or self.is_gradient else "Array"
        decorator = '@np.errstate(all="ignore")\n' if target == "numpy" else ""
        head = signature(self.name, self.formula, interface.names, returns, selects=bool(self.selectable))
        return f"{decorator}{head}\n{textwrap.indent(body, '    ')}"

    def body(self, interface: Interface) -> list[str]:
        formula, names, inputs = self.formula, interface.names, self.selectable
        local_names = {name: interface.locals[name] for name in LOCALS}
        needed = needs(dict(zip(inputs, map(self._maker, formula.outputs), strict=False)), self._reads)
        # Lowering may fold away the only read of a step.
        sections = [each for each in self.sections if not inputs or needed[self.loops.get(each[0], each[2])]]
        schedule = Schedule(
            sections,
            list(self.arrays.values()),
            interface.target,
            lambda op: formula.is_large(op.sizes),
            names.fresh,
            local_names,
            is_there=lambda buffer, op: needed[op] <= needed[buffer],
        )

        def text(name: str) -> str:
            return schedule.text(self.arrays[name]) if name in self.arrays else names[self.aliases.get(name) or name]

        lines: list[tuple[str, set[str] | None]] = []
        for line, op in schedule.lines():
            if (loop := self.loops.get(line)) is None:
                lines.append((line, None if op is None else needed[op]))
            else:
                given = (
                    f"{names[name]} = {text(name)}" for name in sorted(loop.loop.reads) if text(name) != names[name]
                )
                lines += ((each, needed[loop]) for each in (*given, *loop.lines(interface.target, names, local_names)))
        steps, wanted = list(selected(lines, inputs, names[WANTED])), names[WANTED]
        returned = [interface.returned(formula.defined[name], text(name), self.is_gradient) for name in formula.outputs]
        for n, name in enumerate(inputs):
            returned[n] += f" if {is_wanted([name], wanted)} else None"
        ending = wrapped("(", returned, ")")
        if len(returned) == 1:
            ending = f"({returned[0]},)" if self.is_gradient else returned[0]
        requirements = [
            *self.lowering.requirements,
            *(test for each in self.loops.values() for test in each.requirements),
        ]
        opening = interface.opening("\n".join([*steps, ending]), dict.fromkeys(requirements))
        opening += [wrapped(f"{wanted} = _wanted(", [wanted, *map(quoted, inputs)], ")")] * bool(inputs)
        return [*opening, "", *steps, f"return {ending}"]

    def _maker(self, name: str) -> Op | LoopSource:
        """What computes an array that is returned, or that a loop reads."""
        name = self.aliases.get(name) or name
        looping = (loop for loop in self.loops.values() if name in loop.stored)
        return self.arrays.get(name) or next(looping, None) or self.lowering.program.number(name).op

    def _reads(self, step: Op | LoopSource) -> Iterable[Op | LoopSource]:
        if isinstance(step, LoopSource):
            return map(self._maker, step.loop.reads)
        text = dict(step.details).get("text")
        return step.operands or (
            loop for loop in self.loops.values() if text in [self.names[name] for name in loop.stored]
        )


def _renamed(formula: Formula, name: str) -> str | None:
    """The recurrence's definition of which this one is a plain copy, unless that is itself returned."""
    definition = formula.defined.get(name)
    for each in (each for recurrence in formula.recurrences for each in recurrence.definitions):
        is_copy = definition and definition.sizes == each.sizes and definition.body == each.at(*definition.indices)
        if is_copy and each.name not in formula.outputs:
            return each.name
    return None


def python_names(formula: Formula) -> Names:
    """Constants are named first, so that each is the same keyword in every function."""
    names = Names()
    for name in (*(constant.name for constant in formula.constants), WANTED, *formula.arrays, *sorted(formula.names)):
        names[name]
    return names


def signature(name: str, formula: Formula, names: Names, returns: str, *, selects: bool = False) -> str:
    parameters = [f"{names[each.name]}: {'Array' if each.sizes else 'Any'}" for each in formula.arguments]
    keywords = [f"{names[each.name]}: {_annotation(each)} = {default_of(each)!r}" for each in formula.constants]
    keywords += [f"{names[WANTED]}: Any = None"] * selects
    return wrapped(f"def {name}(", [*parameters, *["*"] * bool(keywords), *keywords], f") -> {returns}:")


def default_of(constant: Constant) -> float:
    return int(constant.default) if constant.symbol.is_integer else float(constant.default)


def _annotation(constant: Constant) -> str:
    return type(default_of(constant)).__name__
