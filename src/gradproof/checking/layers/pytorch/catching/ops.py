"""Hand-written backward passes: an `autograd.Function`, or a custom op with registered autograd."""

import functools
import inspect
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch

GENERATED = "GeneratedBackwardFor_"
"""How the name of the `autograd.Function` that torch makes for a custom op begins."""


@dataclass(frozen=True)
class Op:
    name: str
    definition: Any
    """The class, or the custom op."""
    backward: Any

    @property
    def layer(self) -> Any:
        """What `check` takes. The arguments are recorded behind any `apply` that the class has of its own."""
        is_class = isinstance(self.definition, type)
        return (
            MethodType(vars(torch.autograd.Function)["apply"].__func__, self.definition)
            if is_class
            else self.definition
        )

    @property
    def module(self) -> str:
        return str(getattr(self.definition if isinstance(self.definition, type) else self.backward, "__module__", ""))

    @property
    def full_name(self) -> str:
        return f"{self.module}:{self.definition.__qualname__}" if isinstance(self.definition, type) else self.name

    @property
    def spelling(self) -> str:
        return (
            self.name if isinstance(self.definition, type) else f"torch.ops.{self.definition}".removesuffix(".default")
        )

    @property
    def place(self) -> str:
        """The file and line of the backward pass."""
        if (code := getattr(inspect.unwrap(self.backward), "__code__", None)) is None:
            return "an unknown place"
        relative = os.path.relpath(code.co_filename)
        return f"{code.co_filename if relative.startswith('..') else relative}:{code.co_firstlineno}"

    def entry_in(self, table: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
        return table.get(self.full_name, table.get(self.name, {}))


@functools.lru_cache(maxsize=1024)
def op_of(function: type[torch.autograd.Function]) -> Op | None:
    """None for the classes that torch and gradproof use as plumbing, and for one without a backward pass."""
    if function.__name__.startswith(GENERATED):
        operator, info = (next(_enclosed(function, name), None) for name in ("op", "info"))
        backward = getattr(info, "_backward_fn", None)
        return Op(operator.name(), operator, backward) if operator and backward else None
    base = torch.autograd.Function
    backward = function.vjp if function.backward is base.backward else function.backward
    is_plumbing = function.__module__.partition(".")[0] in ("torch", "gradproof")
    return None if is_plumbing or backward is base.vjp else Op(function.__name__, function, backward)


def _enclosed(holder: Any, name: str) -> Iterator[Any]:
    """The values of a variable that torch's generated code closes over."""
    for function in (holder,) if inspect.isfunction(holder) else (holder.forward, holder.backward):
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if variable == name:
                yield cell.cell_contents
            elif variable.startswith("orig_") and inspect.isfunction(cell.cell_contents):
                yield from _enclosed(cell.cell_contents, name)
