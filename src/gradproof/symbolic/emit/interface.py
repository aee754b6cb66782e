"""The lines of a generated function that face its caller: checking the arguments, naming sizes, shaping results."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from ..formula import Argument, Array, Constant, Formula, axis_sizes, size_sources
from ..nodes import BATCH, Compare
from ..notation import show
from .naming import Names, names_used, quoted
from .runtime import shapes
from .spellings import LOCALS, Target

LINE_WIDTH = 116


class Interface:
    def __init__(self, formula: Formula, names: Names, target: Target) -> None:
        self.formula, self.names, self.target = formula, names, target
        self.locals = {name: names.fresh(name) for name in (*LOCALS, "dtype", "sizes", "batch")}

    def opening(self, body: str, requirements: Iterable[Compare]) -> list[str]:
        """What must come before `body`, with no name that it does not use."""
        formula, names, sizes = self.formula, self.names, self.locals["sizes"]
        tests = (*formula.size_tests, *requirements)
        checks = [
            *_length_checks(formula.arguments, formula.constants, names, sizes),
            *(f"_require({names.of_sizes(test)}, {quoted(show(test))}, {sizes})" for test in tests),
            *(self._range_check(each) for each in formula.arguments if each.choices),
            *(f"{names[each.name]} = {self._inside(each)}" for each in formula.arguments if _is_reshaped(each)),
        ]
        used = names_used("\n".join([*checks, body]))
        measured = _measurements(formula.arguments, formula.constants, names, self.locals, used)
        return [*self._conversions(used), *measured, *checks]

    def returned(self, array: Array, text: str, is_gradient: bool) -> str:
        """The result `text`, as the caller gets it."""
        if _is_reshaped(array):
            axes = [self.locals["batch"] if parts == (BATCH,) else self._length(parts) for parts in axis_sizes(array)]
            starred = [f"*{axis}" if axis == self.locals["batch"] else axis for axis in axes]
            text += f".reshape({axes[0] if len(axes) == 1 else ', '.join(starred)})"
        if self.target == "numpy":
            return text if array.sizes else f"np.asarray({text})"
        # A scalar argument may be wider than the arrays. Autograd narrows its gradient if it is not.
        cast = "to" if self.target == "torch" else "astype"
        return text if is_gradient and not array.sizes else f"{text}.{cast}({self.locals['dtype']})"

    def _conversions(self, used: Collection[str]) -> Iterator[str]:
        formula, names, local = self.formula, self.names, self.locals
        floats = [names[each.name] for each in formula.arguments if not each.choices]
        indices = [names[each.name] for each in formula.arguments if each.choices]
        if local["dtype"] in used:
            yield wrapped(f"{local['dtype']} = _dtype(", floats, ")")
        targets = ", ".join(floats) if floats[1:] else f"({floats[0]},)"
        yield wrapped(f"{targets} = _floats(", [f"{name}={name}" for name in floats], ")")
        device = f"{floats[0]}.device"
        for name in indices:
            yield f"{name} = _integers({quoted(name)}, {name}{f', {device}' * (self.target == 'torch')})"
        makers = {"real": f"_maker({floats[0]}.dtype)" if self.target == "jax" else f"{floats[0]}.dtype.type"}
        if self.target == "torch":
            makers = {"real": f"_maker({floats[0]}.dtype, {device})", "integer": f"_maker(torch.int64, {device})"}
        for role, value in (makers | {"device": device}).items():
            if local[role] in used:
                yield f"{local[role]} = {value}"
        for constant in formula.constants:
            name = names[constant.name]
            if constant.symbol.is_integer:
                least = "" if constant.symbol.is_positive else ", least=0"
                yield f"{name} = _count({quoted(constant.name)}, {name}{least})"
            elif name in used:
                yield f"{name} = float({name})"

    def _length(self, parts: Sequence[Expr]) -> str:
        return self.names.of_sizes(sympy.Mul(*parts))

    def _inside(self, argument: Argument) -> str:
        """With one axis for each subscript."""
        return f"{self.names[argument.name]}.reshape({', '.join(map(self.names.of_sizes, argument.sizes))})"

    def _range_check(self, argument: Argument) -> str:
        assert argument.choices is not None
        name, sentinel = self.names[argument.name], argument.choices.sentinel
        limits = [self.names.of_sizes(argument.choices.size), *[str(sentinel)] * (sentinel is not None)]
        return f"_require_range{'_if_known' * (self.target == 'jax')}({quoted(name)}, {name}, {', '.join(limits)})"


def read_sizes(given: Sequence[tuple[Argument, Any]], constants: Sequence[Constant]) -> dict[str, Any]:
    """The sizes that some of a formula's arguments give, by the lines that generated code has for that."""
    arguments, names = [argument for argument, _ in given], Names()
    local = {name: names.fresh(name) for name in ("sizes", "batch")}
    namespace = vars(shapes) | {"math": math}
    namespace |= {names[each.name]: SimpleNamespace(shape=tuple(np.shape(value))) for each, value in given}
    namespace |= {names[each.name]: int(each.default) for each in constants if each.symbol.is_integer}
    found = {size.name: names[size.name] for size in size_sources(arguments, constants)}
    lines = _measurements(arguments, constants, names, local, {*found.values(), *local.values()})
    exec("\n".join([*lines, *_length_checks(arguments, constants, names, local["sizes"])]), namespace)
    return {size: namespace[local["batch"] if size == BATCH.name else name] for size, name in found.items()}


def _measurements(
    arguments: Sequence[Argument], constants: Sequence[Constant], names: Names, local: dict[str, str], used: set[str]
) -> list[str]:
    """Lines that match the shapes, and name the sizes that are used."""
    sizes, lines, plain = local["sizes"], list[str](), list[tuple[str, str]]()
    for size, parts in reversed(size_sources(arguments, constants).items()):
        name, label = names[size.name], quoted(_label(parts))
        if size == BATCH:
            lines[:0] = [f"{name} = math.prod({local['batch']})"] * (name in used)
            plain[:0] = [(local["batch"], f"{sizes}[{label}]")] * (name in used or local["batch"] in used)
        elif len(parts) > 1:
            lines[:0] = [f"{name} = _split({sizes}, {label}, {names.of_sizes(sympy.Mul(*parts) / size)})"]
            used = used | names_used(lines[0])
        elif name in used:
            plain[:0] = [(name, f"{sizes}[{label}]")]
    if plain:
        lines[:0] = [" = ".join(", ".join(side) for side in zip(*plain, strict=True))]
    table = [f"{quoted(_declaration(each, names))}: {names[each.name]}" for each in arguments]
    return [wrapped(f"{sizes} = _sizes({{" if lines or sizes in used else "_sizes({", table, "})"), *lines]


def _length_checks(
    arguments: Sequence[Argument], constants: Sequence[Constant], names: Names, sizes: str
) -> Iterator[str]:
    """For the axes whose lengths follow from other sizes."""
    sources = size_sources(arguments, constants)
    known = {*sources, *(constant.symbol for constant in constants)}
    for parts in dict.fromkeys(parts for argument in arguments for parts in axis_sizes(argument)):
        length = sympy.Mul(*parts)
        if parts not in sources.values() and not (length.is_Integer and not parts[1:]) and length.free_symbols <= known:
            what = quoted(f"the axis {_label(parts)} to have the length that the other sizes give it")
            yield f"_require({sizes}[{quoted(_label(parts))}] == {names.of_sizes(length)}, {what}, {sizes})"


def _label(parts: Sequence[Expr]) -> str:
    """The name of an axis. A comma and a space part one axis from the next, so it has none."""
    text = ",".join(BATCH.name if size == BATCH else show(size).replace(", ", ",") for size in parts)
    return f"({text})" if parts[1:] else text


def _declaration(argument: Argument, names: Names) -> str:
    axes = ", ".join(map(_label, axis_sizes(argument)))
    return f"{names[argument.name]}[{axes}]" if axes else names[argument.name]


def _is_reshaped(array: Array) -> bool:
    return BATCH in array.sizes or len(array.axes) != len(array.sizes)


def wrapped(opening: str, items: list[str], closing: str) -> str:
    line = f"{opening}{', '.join(items)}{closing}"
    return line if len(line) <= LINE_WIDTH else "\n".join([opening, *(f"    {item}," for item in items), closing])
