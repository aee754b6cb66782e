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
        self.formula, self.name = formula, name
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
        formula, names, is_gradient = self.formula, self.names.copy(), self.name.endswith("backward")
        interface = Interface(formula, names, target)
        local_names = {name: interface.locals[name] for name in LOCALS}
        schedule = Schedule(
            self.sections, self.results, target, lambda op: formula.is_large(op.sizes), names.fresh, local_names
        )
        steps = list(schedule.lines())
        outputs = zip(formula.outputs, self.results, strict=True)
        returned = [interface.returned(formula.defined[name], schedule.text(op), is_gradient) for name, op in outputs]
        ending, returns = wrapped("(", returned, ")"), f"tuple[{', '.join(['Array'] * len(returned))}]"
        if len(returned) == 1:
            ending, returns = (f"({returned[0]},)", returns) if is_gradient else (returned[0], "Array")
        opening = interface.opening("\n".join([*steps, ending]), self.lowering.requirements)
        body = "\n".join([f'"""{doc}"""', *opening, "", *steps, f"return {ending}"])
        decorator = '@np.errstate(all="ignore")\n' if target == "numpy" else ""
        return f"{decorator}{signature(self.name, formula, names, returns)}\n{textwrap.indent(body, '    ')}"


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
