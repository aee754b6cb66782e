"""From what the user passed to a `Call`: find the tensors, name them, and choose those whose gradient is checked."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from gradproof.checking.layers.pytorch.call import Call, Slot
from gradproof.checking.layers.pytorch.state import State, reachable
from gradproof.checking.numerics.tensors import is_inexact
from gradproof.errors import UsageError


class LayerCall(Call):
    """The user's own call, which also knows how its tensors were passed."""

    def __init__(
        self, layer: Callable[..., Any], arguments: "Arguments", slots: Sequence[Slot], parameters: Sequence[int]
    ) -> None:
        count = len(arguments.leaves)
        is_plain = arguments.is_flat and list(arguments.slot_of.values()) == list(range(count))

        def function(tensors: Sequence[Tensor]) -> Any:
            if is_plain:
                return layer(*tensors[:count])
            args, kwargs = arguments.fill(tensors)
            return layer(*args, **kwargs)

        state = State([*reachable(layer), *arguments.leaves], (slot.tensor.device for slot in slots))
        super().__init__(name_of(layer), function, slots, state)
        self.layer, self.arguments = layer, arguments
        self.parameters = list(parameters)
        """The slots of the module's parameters, in `named_parameters()` order."""


class Arguments:
    """Nested positional and keyword arguments, with the tensors taken out."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> None:
        self.count, self.keywords = len(args), list(kwargs)
        self.leaves: list[Any] = []
        self.names: list[str] = []
        """The name of each leaf."""
        self._nests: list[tuple[int, optree.PyTreeSpec | None]] = []
        for name, value in [*zip(names, args, strict=True), *kwargs.items()]:
            start, spec = len(self.leaves), None
            paths: list[tuple[Any, ...]] = [()]
            found = [value]
            if not isinstance(value, Tensor):
                with optree.dict_insertion_ordered(True, namespace="gradproof"):
                    paths, found, spec = optree.tree_flatten_with_path(value, none_is_leaf=True, namespace="gradproof")
            self.leaves += found
            self.names += [name + "".join(f"[{step!r}]" for step in path) for path in paths]
            self._nests.append((start, spec))
        self.positional_leaves = self._nests[self.count][0] if kwargs else len(self.leaves)
        self.is_flat = not kwargs and all(spec is None for _, spec in self._nests)
        """Whether there are only positional tensors."""
        self.slot_of: dict[int, int] = {}
        """For each leaf that is a tensor, its slot."""

    def fill(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with these tensors, one per slot, in place of the user's."""
        leaves = list(self.leaves)
        for leaf, slot in self.slot_of.items():
            leaves[leaf] = tensors[slot]
        values = [
            leaves[start] if spec is None else spec.unflatten(leaves[start : start + spec.num_leaves])
            for start, spec in self._nests
        ]
        return values[: self.count], dict(zip(self.keywords, values[self.count :], strict=True))


def prepare(
    layer: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    wrt: Sequence[Any] | None = None,
    names: Sequence[str] = (),
) -> LayerCall:
    """The call `layer(*args, **kwargs)`. `names` serve for arguments that the layer's signature does not name."""
    if isinstance(layer, type) and issubclass(layer, torch.autograd.Function):
        layer = layer.apply
    if not callable(layer) or (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise UsageError(f"the layer must be a function or a module instance, not {_describe(layer)}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dictionary, not {_describe(kwargs)}")
    positional = argument_names(layer, len(args), names)
    arguments = Arguments(args, kwargs or {}, positional)
    found: dict[int, tuple[str, Tensor, bool]] = {}  # By identity: a tensor passed twice is one variable.
    owner = layer if isinstance(layer, nn.Module) else getattr(layer, "__self__", None)
    parameters = dict(owner.named_parameters()) if isinstance(owner, nn.Module) else {}
    held = {id(parameter) for parameter in parameters.values()}
    for position, (name, leaf) in enumerate(zip(arguments.names, arguments.leaves, strict=True)):
        if isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
            tensor = leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy())
            found.setdefault(id(leaf), (name, tensor, id(leaf) in held))
            arguments.slot_of[position] = list(found).index(id(leaf))
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"the parameter {name} is not initialised yet; call the module once first")
        name = name.removeprefix("_orig_mod.")  # The wrapper of torch.compile.
        found.setdefault(id(parameter), (f"self.{name}" if name in arguments.names else name, parameter, True))
    chosen = _default_wrt(found) if wrt is None else _resolve_wrt(wrt, found, positional)
    if wrt is None and (declared := getattr(layer, "gradients_for", None)) is not None:
        with_gradient = {id(arg) for position, arg in enumerate(args) if position in declared}
        chosen = {key for key in chosen if key in with_gradient}
    slots = [Slot(name, tensor, key in chosen, captured) for key, (name, tensor, captured) in found.items()]
    _require_checkable(slots)
    order = {key: position for position, key in enumerate(found)}
    return LayerCall(layer, arguments, slots, [order[id(parameter)] for parameter in parameters.values()])


def _default_wrt(found: dict[int, tuple[str, Tensor, bool]]) -> set[int]:
    """The arguments that require grad, or all floating ones if none does; and the parameters that require grad."""
    chosen = {key for key, (_, tensor, _) in found.items() if tensor.requires_grad}
    if all(found[key][2] for key in chosen):
        chosen |= {key for key, (_, tensor, captured) in found.items() if is_inexact(tensor) and not captured}
    return chosen or {key for key, (_, tensor, _) in found.items() if is_inexact(tensor)}


def _resolve_wrt(wrt: Sequence[Any], found: dict[int, tuple[str, Tensor, bool]], positional: Sequence[str]) -> set[int]:
    """Each entry is a name, a position or the tensor itself. A tensor that the layer closes over joins `found`."""
    chosen: set[int] = set()
    for entry in [wrt] if isinstance(wrt, str | int | Tensor | np.ndarray) else wrt:
        if isinstance(entry, Tensor) and id(entry) not in found and entry.is_leaf:
            found[id(entry)] = (f"wrt{len(chosen)}", entry, True)
        name = positional[entry] if isinstance(entry, int) and -len(positional) <= entry < len(positional) else entry
        keys = {
            key
            for key, (known, tensor, _) in found.items()
            if is_inexact(tensor) and (key == id(entry) or (isinstance(name, str) and _is_within(known, name)))
        }
        if not keys:
            known = ", ".join(known for known, tensor, _ in found.values() if is_inexact(tensor))
            raise UsageError(f"wrt has {_describe(entry)}, which is none of the floating tensors of the call: {known}")
        chosen |= keys
    return chosen


def _is_within(name: str, container: str) -> bool:
    return name == container or name.startswith((f"{container}[", f"{container}."))


def _require_checkable(slots: Sequence[Slot]) -> None:
    if not any(slot.varies for slot in slots):
        raise UsageError("there is no gradient to check: the call has no floating tensor or parameter to vary")
    for slot in slots:
        tensor = slot.tensor
        if tensor.is_meta or tensor.is_nested or (slot.varies and tensor.layout != torch.strided):
            raise UsageError(f"{slot.name} must be a dense tensor with values; convert it inside the layer")
        if slot.varies and tensor.element_size() < 2:
            raise UsageError(f"{slot.name} is {tensor.dtype}, too coarse to check; pass it wider and cast in the layer")


def _describe(value: object) -> str:
    return repr(value) if isinstance(value, str | int | type | None) else f"a {type(value).__name__}"


def _target(layer: Any) -> Any:
    """What stands behind `Function.apply`, `partial` and `torch.compile`."""
    if isinstance(layer, functools.partial):
        return _target(layer.func)
    if isinstance(layer, nn.Module):
        return layer._modules.get("_orig_mod", layer)
    owner = getattr(layer, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else layer


def name_of(layer: Any) -> str:
    target = _target(layer)
    return str(getattr(target, "__name__", None) or getattr(target, "_name", None) or type(target).__name__)


def argument_names(layer: Any, count: int, fallback: Sequence[str] = ()) -> list[str]:
    """A distinct name for each of `count` positional arguments."""
    target, skip = _target(layer), len(layer.args) if isinstance(layer, functools.partial) else 0
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        skip += target.setup_context is torch.autograd.Function.setup_context
        target = target.forward
    elif isinstance(target, nn.Module):
        target = target.forward
    target = getattr(target, "_init_fn", target)  # The function of a custom op.
    skip += inspect.ismethod(target)
    while (inner := getattr(target, "__dict__", {}).get("__wrapped__")) is not None:
        target = inner
        skip += inspect.ismethod(target)
    code = getattr(target, "__code__", None)
    names = list(code.co_varnames[skip : code.co_argcount])[:count] if code else []
    if (signature := getattr(target, "__signature__", None)) is not None:
        names = [name for name, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    for position in range(len(names), count):
        name = fallback[position] if position < len(fallback) else "x" if count == 1 else f"arg{position}"
        names.append(f"arg{position}" if name in names else name)
    return names
