"""One formula as one Python function: its signature, the checks on its arguments, its body and its results."""

import json
import textwrap
from collections.abc import Collection, Iterator
from itertools import islice

from sympy import Expr
from sympy.printing.str import StrPrinter

from ..formula import Argument, Constant, Definition, Formula
from ..functions import RULES, Clip, Floor
from ..nodes import BATCH, Compare, names_in
from ..notation import show, show_definition
from .lower import Lowering
from .naming import Names, comment
from .optimise import optimised
from .program import Op
from .runtime.shapes import Axis
from .schedule import Schedule
from .spellings import Target

LINE_WIDTH = 116


def function_source(
    formula: Formula, name: str, target: Target, doc: str, forward: Collection[str], *, as_tuple: bool
) -> str:
    """`forward` names the definitions that the author wrote. A single result is returned bare, unless `as_tuple`."""
    formula = optimised(formula, forward)
    names = python_names(formula)
    lowering = Lowering(formula, names)
    outputs = [formula.defined[output] for output in formula.outputs]
    results: list[Op] = []
    for output in outputs:
        results.append(lowering.result(output, results))

    # Results that nothing reads go last, the largest at the very end, when it can overwrite the most.
    read = {name for each in formula.definitions for name in names_in(each.body)}
    ordered = sorted(formula.definitions, key=lambda each: -1 if each.name in read else len(each.indices))
    ends = {each.name: lowering.defined[each.name].op for each in ordered} | dict(
        zip(formula.outputs, results, strict=True)
    )
    sections = [(comment(show_definition(each)), names[each.name], ends[each.name]) for each in ordered]
    schedule = Schedule(sections, results, target, lambda op: formula.is_large(op.sizes), names.fresh)

    body = [*_prologue(formula, names, schedule.variables_read()), "", *schedule.lines()]
    as_tuple |= len(outputs) > 1
    returned = []
    for output, op in zip(outputs, results, strict=True):
        is_in_shape = set(output.axes) == {1} and BATCH not in output.sizes
        is_ready = target == "numpy" and as_tuple and is_in_shape
        returned.append(
            schedule.text(op) if is_ready else f"call.result({', '.join([schedule.text(op), *_axes(output)])})"
        )
    returns = f"tuple[{', '.join(['Array'] * len(outputs))}]" if as_tuple else "Array"
    ending = wrapped("return (", returned, ")", trailing_comma=True) if as_tuple else f"return {returned[0]}"
    header = signature(name, formula, names, returns)
    decorator = '@np.errstate(all="ignore")\n' if target == "numpy" else ""
    return decorator + header + "\n" + textwrap.indent("\n".join([f'"""{doc}"""', *body, ending]), "    ")


def python_names(formula: Formula) -> Names:
    """Constants are named first, so that each is the same keyword in every function."""
    names = Names()
    for name in (*(constant.name for constant in formula.constants), *formula.arrays):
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


def wrapped(opening: str, items: list[str], closing: str, trailing_comma: bool = False) -> str:
    line = f"{opening}{', '.join(items)}{',' * (trailing_comma and len(items) == 1)}{closing}"
    return line if len(line) <= LINE_WIDTH else "\n".join([opening, *(f"    {item}," for item in items), closing])


def size_label(size: Expr) -> str | int:
    return int(size) if size.is_Integer else BATCH.name if size == BATCH else show(size)


def axes_of(array: Argument | Definition) -> tuple[Axis, ...]:
    """The array's axes as the generated checks take them."""
    labels = map(size_label, array.sizes)
    return tuple(next(labels) if count == 1 else tuple(islice(labels, count)) for count in array.axes)


def _axes(array: Argument | Definition) -> list[str]:
    return [_literal(axis) for axis in axes_of(array)]


def _literal(value: Axis) -> str:
    return f"({', '.join(map(_literal, value))})" if isinstance(value, tuple) else json.dumps(value, ensure_ascii=False)


class _SizePrinter(StrPrinter):
    """An expression in sizes, as Python on ints."""

    printmethod = "_size"

    def __init__(self, names: Names) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, symbol: Expr) -> str:
        return self.names[symbol.name]

    def _print_Node(self, node: Expr) -> str:
        if isinstance(node, Floor):
            return "(({}) // ({}))".format(*map(self._print, node.args[0].as_numer_denom()))
        template = "min(max({}, {}), {})" if isinstance(node, Clip) else f"{RULES[type(node)].name}({{all}})"
        return template.format(*map(self._print, node.args), all=self.stringify(node.args, ", "))

    _print_Max = _print_Min = _print_Abs = _print_Node


def _prologue(formula: Formula, names: Names, used: set[str]) -> Iterator[str]:
    """Check the arguments against each other, and name the sizes."""

    def python(expr: Expr) -> str:
        return str(_SizePrinter(names).doprint(expr))

    def entry(argument: Argument) -> str:
        name = names[argument.name]
        return f"{_literal(name)}: " + wrapped("(", [name, *_axes(argument)], ")", trailing_comma=True)

    arguments = formula.arguments
    given = [f"({_literal(each.name)}, {names[each.name]})," for each in formula.constants if each.symbol.is_integer]
    options = [f"sizes=({' '.join(given)})"] * bool(given)
    integers = [_literal(names[each.name]) for each in arguments if each.choices]
    options += [f"integers=[{', '.join(integers)}]"] * bool(integers)
    table = f"{{{', '.join(map(entry, arguments))}}}"
    if len(table) > LINE_WIDTH - 8:
        table = wrapped("{", list(map(entry, arguments)), "}").replace("\n", "\n    ")
    yield wrapped("call = _Call(", [table, *options], ")")
    targets = ", ".join(names[each.name] for each in arguments)
    yield f"{targets} = call.arrays" if arguments[1:] else f"({targets},) = call.arrays"
    for constant in formula.constants:
        if not constant.symbol.is_integer and names[constant.name] in used:
            yield f"{names[constant.name]} = call.number({names[constant.name]})"

    sizes = [size for each in formula.interface for size in each.sizes]
    sizes += [each.choices.size for each in arguments if each.choices]
    computed = [size for size in dict.fromkeys(sizes) if not size.is_Atom]
    checked: list[Expr | Compare] = [*computed, *formula.requirements]
    used = used | {names[symbol.name] for expr in checked for symbol in expr.free_symbols}
    constants = {constant.symbol for constant in formula.constants}
    for size in dict.fromkeys(size for each in arguments for size in each.sizes):
        if size.is_Symbol and size not in constants and names[size.name] in used:
            yield f"{names[size.name]} = call.shapes.sizes[{_literal(size.name)}]"
    for size in computed:
        yield f"call.shapes.computed({_literal(size_label(size))}, {python(size)})"
    for test in formula.requirements:
        yield f"call.shapes.require({python(test.left)} {test.operator} {python(test.right)}, {_literal(show(test))})"
    for argument in arguments:
        if choices := argument.choices:
            limits = [_literal(size_label(choices.size)), *[str(choices.sentinel)] * (choices.sentinel is not None)]
            name = names[argument.name]
            yield f"call.shapes.require_range({_literal(name)}, {name}, {', '.join(limits)})"
