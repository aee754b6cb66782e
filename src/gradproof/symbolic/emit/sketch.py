"""A backward pass as a few lines of PyTorch to paste: the generated code, less its checks of the arguments."""

import textwrap
from collections.abc import Iterable

from ..formula import Array, axis_sizes, size_sources
from ..nodes import Compare
from .function import Function
from .interface import Interface
from .naming import names_used


def _code(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if line and not line.startswith("#"))


class _Unchecked(Interface):
    def opening(self, body: str, requirements: Iterable[Compare]) -> list[str]:
        formula, names, local = self.formula, self.names, self.locals
        lines = [
            f"{names[each.name]} = {self._inside(each)}"
            for each in formula.arguments
            if len(each.axes) != len(each.sizes)
        ]
        used, first = names_used("\n".join([*lines, _code(body)])), names[formula.arguments[0].name]
        for size, parts in reversed(size_sources(formula.arguments, formula.constants).items()):
            holder = next(each for each in formula.arguments if parts in axis_sizes(each))
            others = [names.of_sizes(each) for each in parts if each != size]
            length = " // ".join([f"{names[holder.name]}.shape[{axis_sizes(holder).index(parts)}]", *others])
            lines[:0] = [f"{names[size.name]} = {length}"] * (names[size.name] in used)
            used |= names_used(length)
        makers = {"real": f"{first}.dtype", "integer": "torch.int64"}
        for role, dtype in makers.items():
            lines += [f"{local[role]} = lambda n: torch.as_tensor(n, dtype={dtype}, device={first}.device)"] * (
                local[role] in used
            )
        return lines + [f"{local['device']} = {first}.device"] * (local["device"] in used)

    def returned(self, array: Array, text: str, is_gradient: bool) -> str:
        return super().returned(array, text, is_gradient).removesuffix(f".to({self.locals['dtype']})")


def sketch(function: Function) -> str:
    """For a formula without constants or `...`, as a trace gives it."""
    body = "\n".join(function.body(_Unchecked(function.formula, function.names.copy(), "torch")))
    parameters = ", ".join(function.names[each.name] for each in function.formula.arguments)
    return f"def backward({parameters}):\n{textwrap.indent(_code(body), '    ')}"
