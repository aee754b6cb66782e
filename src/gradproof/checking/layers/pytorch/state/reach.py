"""What a layer can reach beyond its arguments, found by reading its code and not by running it.

Containers and modules are followed whole. Of any other object, only the attributes that some code on the way names
are followed, so `self.norm` does not bring in the data set that `self` holds too.
"""

import functools
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof.checking.layers.pytorch.values.nests import ATOMS, SEQUENCES, attributes, items

LIBRARIES = frozenset(
    {"torch", "numpy", "jax", "jaxlib", "gradproof", "triton", "pytest", "_pytest", *sys.stdlib_module_names}
)
"""Their code holds nothing of the user's, except by wrapping it."""
_DUNDERS = ("call", "getattr", "getitem", "iter", "next", "enter", "exit", "wrapped")
_RULES = ("forward", "backward", "setup_context", "_init_fn", "_backward_fn", "fwd", "bwd", "jvp")
ENTRIES = frozenset((*_RULES, "main_grad", *map("__{}__".format, _DUNDERS)))
"""Attributes that are used without the user's code naming them."""
MOST_FUNCTIONS = 256
"""The nearest are read. Beyond them lies a framework, not the layer."""
SMALL = 1024
"""Of a container, so many items are followed. A longer one is data or a log."""
STOCK = frozenset(vars(nn.Module()))
REGISTRIES = ("_parameters", "_buffers", "_modules")


class Binding(NamedTuple):
    """A place outside any container: a global, or an attribute of a cell, a class or an object with slots."""

    owner: Any
    key: Any
    is_item: bool

    def get(self) -> Any:
        with suppress(LookupError, AttributeError, ValueError):
            if isinstance(self.owner, type):  # As it is stored, not as it binds.
                return vars(self.owner)[self.key]
            return self.owner[self.key] if self.is_item else getattr(self.owner, self.key)

    def set(self, value: Any) -> None:
        if self.is_item:
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union((each for each in code.co_consts if isinstance(each, str)), *inner)


class Reach:
    def __init__(self, roots: Iterable[tuple[str, object]] = ()) -> None:
        self.objects: list[Any] = []
        self.names: dict[int, str] = {}
        """By identity, the shortest way to each object, as code would write it."""
        self.bindings: list[Binding] = []
        self.containers: list[Any] = []
        """Also the dictionaries that hold the attributes of objects."""
        self._pending = deque(root for root in roots if type(root[1]) not in ATOMS)
        self._used, self._functions = set(ENTRIES), 0
        self._namespaces: list[tuple[str, Any, Mapping[str, Any]]] = []
        while self._pending:
            name, value = self._pending.popleft()
            if id(value) not in self.names:
                self.names[id(value)] = name.removeprefix(".")
                self.objects.append(value)
                self._open(name, value)

    def of_type(self, kind: Any) -> list[Any]:
        return [each for each in self.objects if isinstance(each, kind)]

    @property
    def classes(self) -> list[type]:
        """The user's own."""
        return [each for each in self.of_type(type) if not _is_library(each.__module__)]

    def _follow(self, name: str, value: object, binding: Binding | None = None) -> None:
        if binding:
            self.bindings.append(binding)
        if type(value) not in ATOMS:
            self._pending.append((name, value))

    def _open(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._namespace(name, None, vars(value))
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            self._follow(name, value.__self__)
            self._follow(name, getattr(value, "__func__", None))
        elif isinstance(value, staticmethod | classmethod | property):
            self._follow(name, value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, functools.partial):
            for key, held in [(name, value.func), *value.keywords.items(), *items(value.args)]:
                self._follow(key if isinstance(key, str) else f"args[{key}]", held)
        elif isinstance(value, ModuleType):
            self._namespace(name, value, {} if _is_library(value.__name__) else vars(value))
        elif isinstance(value, type):
            for kind in value.__mro__:
                self._namespace(name, kind, {} if _is_library(kind.__module__) else vars(kind))
        elif isinstance(value, nn.Module):
            self._module(name, value)
        else:
            self._object(name, value)

    def _object(self, name: str, value: Any) -> None:
        if isinstance(value, dict | list | set | deque):
            if len(value) > SMALL and ATOMS.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
                return  # A table of numbers or text, such as a vocabulary.
            self.containers.append(value)
        for key, held in items(value)[:SMALL]:
            self._follow(f"{name}[{key!r}]", held)
        if isinstance(value, UserDict | UserList):
            self._follow(name, value.data)
        if type(value) not in (dict, *SEQUENCES):
            self._namespace(name, None if type(value).__dictoffset__ else value, attributes(value))
            self._follow(name, type(value))
            if type(value).__dictoffset__ and (
                isinstance(value, SimpleNamespace) or not _is_library(type(value).__module__)
            ):
                self.containers.append(vars(value))

    def _module(self, name: str, module: nn.Module) -> None:
        own = vars(module)
        for key, held in own.items():
            if key not in REGISTRIES and (key not in STOCK or held):
                self._follow(f"{name}.{key}", held)
        for registry in REGISTRIES:
            for key, held in own[registry].items():
                self._follow(f"{name}.{key}", held)
        self._follow(name, type(module))

    def _function(self, function: FunctionType) -> None:
        code, self._functions = function.__code__, self._functions + 1
        if self._functions > MOST_FUNCTIONS:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, (binding := Binding(cell, "cell_contents", False)).get(), binding)
        if _is_library(function.__globals__.get("__name__")):
            return
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for name, held in (defaults | (function.__kwdefaults__ or {})).items():
            self._follow(name, held)
        names = _names_in(code)
        for name in sorted(names & function.__globals__.keys()):
            self._follow(name, function.__globals__[name], Binding(function.__globals__, name, True))
        new, self._used = names - self._used, self._used | names
        for namespace in self._namespaces:
            self._look_up(new, *namespace)
        self._namespace(function.__name__, function, vars(function))

    def _namespace(self, name: str, owner: object, held: Mapping[str, Any]) -> None:
        if held:
            self._namespaces.append((name, owner, held))
            self._look_up(self._used, name, owner, held)

    def _look_up(self, keys: Set[str], name: str, owner: object, held: Mapping[str, Any]) -> None:
        named = held.keys() & keys
        if "getattr" in keys:  # The name may be computed.
            named |= {key for key, value in held.items() if isinstance(value, nn.Module | nn.Parameter)}
        for key in sorted(named):
            self._follow(f"{name}.{key}", held[key], None if owner is None else Binding(owner, key, False))
