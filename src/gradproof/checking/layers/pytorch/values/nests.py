"""Tensors inside containers and other objects: finding them, and putting others in their place."""

import copy
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence, ValuesView
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradproof.checking.numerics.tensors import Tensors
from gradproof.errors import UsageError

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
SEQUENCES = (list, tuple, deque)
_CLOSED = (Tensor, np.ndarray, nn.Module, type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
"""What these hold is not part of an argument or an output."""


def attributes(value: object) -> dict[str, Any]:
    """Its own, also where it has slots."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def items(value: object) -> list[tuple[Any, Any]]:
    """Of a container, by key or position."""
    if isinstance(value, dict | MappingProxyType):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, (*SEQUENCES, set, frozenset, ValuesView)) else []


def _parts(value: object, is_output: bool) -> list[tuple[str, Any]]:
    if is_output and isinstance(value, Tensor):
        return [(f".{name}", x) for name, x in vars(value).items() if isinstance(x, Tensor) and x.requires_grad]
    if is_output and isinstance(value, GeneratorType):
        value = list(value)
    if type(value) in ATOMS or isinstance(value, _CLOSED):
        return []
    held = items(value)
    if is_output and isinstance(value, dict) and type(value) is not OrderedDict:
        with suppress(TypeError):
            held = sorted(held, key=lambda item: item[0])
    known = {id(item) for _, item in held}  # Some dictionaries repeat their items as attributes.
    named = [(f".{name}", item) for name, item in attributes(value).items() if id(item) not in known]
    return [*((f"[{key!r}]", item) for key, item in held), *named]


def walk(root: object, is_output: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """Depth first: each path, what is there, and what holds that. A shared object is opened once."""
    pending: list[tuple[str, Any, Any]] = [("", root, None)]
    opened = set()
    while pending:
        path, value, _ = found = pending.pop()
        yield found
        if id(value) not in opened:
            opened.add(id(value))
            pending += [(path + step, part, value) for step, part in reversed(_parts(value, is_output))]


def tensors_in(nest: Any) -> Tensors:
    """Dictionaries go by sorted key, so that a layer and its reference need not fill them in one order."""
    if isinstance(nest, Tensor) and not vars(nest):
        return [nest]
    if type(nest) in (list, tuple) and all(isinstance(each, Tensor) and not vars(each) for each in nest):
        return list(nest)
    return [value for _, value, _ in walk(nest, is_output=True) if isinstance(value, Tensor)]


class Holder:
    """An object that may have tensors in it."""

    def __init__(self, value: object, name: str) -> None:
        self.value, found = value, list(walk(value))
        self.tensors = {name + path: each for path, each, _ in found if isinstance(each, Tensor)}
        above = set(map(id, self.tensors.values()))
        while more := {id(holder) for _, each, holder in found[1:] if id(each) in above} - above:
            above |= more
        self.others = {
            name + path: each for path, each, holder in found if id(each) not in above and id(holder) in above
        }
        """What leads to no tensor. Copies share it."""
        self._by_item = {id(each): each for _, each, _ in found if id(each) in above and _has_items_as_attributes(each)}
        if self.tensors:
            self._require_copyable(name)

    def _require_copyable(self, name: str) -> None:
        marks = [torch.empty(0) for _ in self.tensors]
        with suppress(Exception):
            if set(map(id, tensors_in(self.holding(marks)))) <= set(map(id, marks)):
                return
        raise UsageError(f"{name} holds tensors but cannot be copied; pass them, and build it inside the layer")

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        """A copy with these tensors in place of its own."""
        memo = {id(each): each for each in self.others.values()}
        memo |= dict(zip(map(id, self.tensors.values()), tensors, strict=True))
        memo |= {key: dict.__new__(type(each)) for key, each in self._by_item.items()}
        for key, each in self._by_item.items():
            dict.update(memo[key], copy.deepcopy(dict(each), memo))
        return copy.deepcopy(self.value, memo)


def _has_items_as_attributes(value: object) -> bool:
    """`copy` asks such a dictionary for its methods, and gets a `KeyError`."""
    return isinstance(value, dict) and hasattr(type(value), "__getattr__") and not attributes(value)
