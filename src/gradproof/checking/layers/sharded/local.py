"""The layer as one rank has it: its names, the parameters of a module, and the state that each pass starts from."""

import inspect
import keyword
import re
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from gradproof.checking.layers.pytorch.state.isolation import State
from gradproof.checking.layers.pytorch.state.reach import Reach
from gradproof.checking.layers.pytorch.state.snapshot import refill, set_versions
from gradproof.checking.layers.pytorch.values.names import argument_names, name_of
from gradproof.checking.layers.pytorch.values.nests import ATOMS
from gradproof.checking.layers.pytorch.values.subclasses import give_attributes, is_wrapper
from gradproof.checking.layers.sharded import wire
from gradproof.checking.numerics.tensors import dtype_name, is_inexact
from gradproof.errors import UsageError


class Weight:
    """A parameter of the module. It stays the same object, for its hooks, and each pass gives it other values."""

    def __init__(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        self.name, self.dtype, self._marks = name, parameter.dtype, dict(vars(parameter))
        self.leaf: Tensor = parameter
        self._like = parameter if isinstance(parameter, DTensor) else None
        if is_wrapper(parameter):
            if self._like is None or has_hooks(parameter):
                kind = type(parameter).__name__ + " with hooks" * has_hooks(parameter)
                raise UsageError(f"the parameter {name} is a {kind}; pass a function that makes it from a plain tensor")
            self.leaf = nn.Parameter(self._like.to_local().detach(), False)
        registries: list[dict[str, Any]] = [each._parameters for each in module.modules()]
        self._places = [(each, key) for each in registries for key in each if each[key] is parameter]
        self._is_tied = _is_tied(self.leaf)

    def hold(self, values: Tensor, requires_grad: bool, version: int, attributes: dict[str, Any]) -> Tensor:
        leaf = self.leaf
        if self._is_tied and (leaf.dtype, leaf.device) != (values.dtype, values.device):
            kind = f"{dtype_name(leaf.dtype)} on {leaf.device.type}"
            raise UsageError(f"{self.name} would lose the hooks on its accumulator; it must be {kind}, as built")
        self._set(values, requires_grad, version, {})
        give_attributes(leaf, self._marks | attributes)
        if (like := self._like) is not None:
            self._register(
                DTensor.from_local(leaf, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
            )
        return leaf

    def saved(self) -> Callable[[], None]:
        """A function that makes it again as it is now, for the backward pass."""
        leaf, (registry, key) = self.leaf, self._places[0]
        state, registered = (leaf.data, leaf.requires_grad, leaf._version, dict(vars(leaf))), registry[key]

        def restore() -> None:
            self._set(*state)
            self._register(registered)

        return restore

    def _set(self, values: Tensor, requires_grad: bool, version: int, attributes: dict[str, Any]) -> None:
        self.leaf.grad, self.leaf.data = None, values
        set_versions((self.leaf.requires_grad_(requires_grad),), (version,))
        refill(vars(self.leaf), attributes)

    def _register(self, tensor: Tensor) -> None:
        for registry, key in self._places:
            registry[key] = tensor


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _is_tied(parameter: Tensor) -> bool:
    """Whether something holds the node that accumulates its gradient, as a trainer that hooks it does. Autograd makes
    a new one for another dtype."""
    if not parameter.requires_grad:
        return False
    notes: Any = get_gradient_edge(parameter).node.metadata  # Each node has its own.
    return notes is get_gradient_edge(parameter).node.metadata


class Local:
    def __init__(self, layer: Any) -> None:
        self.layer = layer.apply if isinstance(layer, type) and issubclass(layer, torch.autograd.Function) else layer
        if not callable(layer) or (isinstance(layer, type) and issubclass(layer, nn.Module)):
            raise UsageError(f"build must return a function or a module instance, not {layer!r:.60}")
        named = list(layer.named_parameters()) if isinstance(layer, nn.Module) else []
        self.weights = [Weight(layer, name, parameter) for name, parameter in named]
        self.state = State(Reach([("self", layer)]), ())
        self.state.tensors = []  # Their hooks are part of the layer, so they stay.
        self.state.isolate(0, [])

    def described(self, count: int | None) -> wire.Started:
        """For calls with so many arguments, the parameters included."""
        shapes = {weight.name: list(weight.leaf.shape) for weight in self.weights}
        return wire.Started(name_of(self.layer), inspect.Signature(self._arguments(count)), shapes)

    def _arguments(self, count: int | None) -> list[Parameter]:
        layer, found = self.layer, []
        with suppress(TypeError, ValueError):  # Built-in functions have no signature.
            found = [*inspect.signature(layer.forward if isinstance(layer, nn.Module) else layer).parameters.values()]
        if found and found[0].kind is not Parameter.VAR_POSITIONAL and not self.weights:
            # Other defaults may not be fit to send.
            defaults = [x if type(x := each.default) in ATOMS or x is each.empty else None for each in found]
            return [Parameter(each.name, each.kind, default=x) for each, x in zip(found, defaults, strict=True)]
        required = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in found)
        names = argument_names(layer, max(required, 1) if count is None else max(count - len(self.weights), 0))
        for name in (re.sub(r"\W|^(?=\d)", "_", weight.name) for weight in self.weights):
            while name in names or keyword.iskeyword(name):
                name += "_"
            names.append(name)
        return [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]

    def rewind(self, seed: int, gpus: set[torch.device]) -> None:
        """All ranks draw the same numbers, as those of one tensor-parallel group do. Buffers follow the parameters."""
        state, cast = self.state, (each.leaf for each in self.weights if each.leaf.dtype != each.dtype)
        state.seed, state.draws_outside_torch, state.accelerators = seed, None, set(gpus)
        state.rewind(dtype=next((x.dtype.to_real() for x in cast if is_inexact(x)), None))
        for module in state.modules if gpus else ():
            module._buffers.update({name: x.cuda() for name, x in module._buffers.items() if x is not None})
