"""One formula as one Python function: its signature, the checks on its arguments, its body and its results."""

import textwrap

from ..formula import Constant, Formula
from ..nodes import names_in
from ..notation import Arrays, show_definition
from .interface import Interface, wrapped
from .lower import Lowering
from .naming import Names, comment
from .optimise import optimised
from .program import Op
from .schedule import Schedule
from .spellings import LOCALS, Target


class Function:
    """The operations of a function, which both targets share."""

    def __init__(self, formula: Formula, name: str, forward: Arrays) -> None:
        """`forward` holds the arguments and definitions of the forward pass."""
        count = sum(each.name in forward for each in formula.inputs) * (name in ("jvp", "double_backward"))
        tangents = [each.name for each in formula.arguments[:count]]
        # At second order, inlining would gather products of four and more arguments, which leave the range of floats.
        formula = optimised(formula, forward, tangents, inline=name != "double_backward")
        self.formula, self.name, self.is_gradient = formula, name, name.endswith("backward")
        self.names = python_names(formula)
        self.lowering = lowering = Lowering(formula, self.names, forward, tangents)
        self.results: list[Op] = []
        for output in formula.outputs:
            self.results.append(lowering.result(formula.defined[output], self.results))

        # Results that nothing reads go last, the largest at the very end, when it can overwrite the most.
        read = {name for each in formula.definitions for name in names_in(each.body)}
        ordered = sorted(formula.definitions, key=lambda each: -1 if each.name in read else len(each.indices))
        ends = {each.name: lowering.defined[each.name].op for each in ordered}
        ends |= zip(formula.outputs, self.results, strict=True)
        self.sections = [
            (comment(show_definition(each, formula.arrays)), self.names[each.name], ends[each.name]) for each in ordered
        ]

    def source(self, target: Target, doc: str) -> str:
        """Gradients are always returned as a tuple. Otherwise a single result is returned bare."""
        interface, count = Interface(self.formula, self.names.copy(), target), len(self.results)
        body = "\n".join([f'"""{doc}"""', *self.body(interface)])
        returns = f"tuple[{', '.join(['Array'] * count)}]" if count > 1 or self.is_gradient else "Array"
        decorator = '@np.errstate(all="ignore")\n' if target == "numpy" else ""
        head = signature(self.name, self.formula, interface.names, returns)
        return f"{decorator}{head}\n{textwrap.indent(body, '    ')}"

    def body(self, interface: Interface) -> list[str]:
        formula, local_names = self.formula, {name: interface.locals[name] for name in LOCALS}
        schedule = Schedule(
            self.sections,
            self.results,
            interface.target,
            lambda op: formula.is_large(op.sizes),
            interface.names.fresh,
            local_names,
        )
        steps, outputs = list(schedule.lines()), zip(formula.outputs, self.results, strict=True)
        returned = [
            interface.returned(formula.defined[name], schedule.text(op), self.is_gradient) for name, op in outputs
        ]
        ending = wrapped("(", returned, ")")
        if len(returned) == 1:
            ending = f"({returned[0]},)" if self.is_gradient else returned[0]
        opening = interface.opening("\n".join([*steps, ending]), self.lowering.requirements)
        return [*opening, "", *steps, f"return {ending}"]


def python_names(formula: Formula) -> Names:
    """Constants are named first, so that each is the same keyword in every function."""
    names = Names()
    for name in (*(constant.name for constant in formula.constants), *formula.arrays, *sorted(formula.names)):
        names[name]
    return names


def signature(name: str, formula: Formula, names: Names, returns: str) -> str:
    parameters = [f"{names[each.name]}: {'Array' if each.sizes else 'Any'}" for each in formula.arguments]
    keywords = [f"{names[each.name]}: {_annotation(each)} = {default_of(each)!r}" for each in formula.constants]
    return wrapped(f"def {name}(", [*parameters, *["*"] * bool(keywords), *keywords], f") -> {returns}:")


def default_of(constant: Constant) -> float:
    return int(constant.default) if constant.symbol.is_integer else float(constant.default)


def _annotation(constant: Constant) -> str:
    return type(default_of(constant)).__name__
