"""Telling a JAX call from a PyTorch one without importing JAX."""

import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof.checking.layers.base import Bridge
from gradproof.checking.layers.numpy_pair import NumpyLayer
from gradproof.checking.layers.pytorch.state.reach import Reach
from gradproof.errors import UsageError

PACKAGES = ("jax", "jaxlib")


class Given(NamedTuple):
    layer: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None
    wrt: Sequence[Any] | None


def in_tensors(given: Given, has_reference: bool) -> Given:
    """The call as it is, unless it is of a JAX function."""
    if not isinstance(given.layer, Bridge) and not _is_jax(given):
        return given
    from gradproof.checking.layers.jax.calls import bridged

    return Given(*bridged(*given, has_reference))


def _is_jax(given: Given) -> bool:
    """The arguments say so; if they are NumPy's or there are none, what the function's code refers to does."""
    layer, jax = given.layer, sys.modules.get("jax")
    if jax is None or not callable(layer) or isinstance(layer, type | nn.Module | NumpyLayer):
        return False
    if given.args and isinstance(given.args[0], Tensor) and _package(layer) not in PACKAGES:
        return False
    leaves = jax.tree.leaves((list(given.args), given.kwargs))
    if any(isinstance(leaf, Tensor) for leaf in leaves):
        if _package(layer) in PACKAGES:
            raise UsageError("the layer is a JAX function, so its arguments must be JAX or NumPy arrays, not tensors")
        return False
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return True
    reached = Reach([("", layer)]).objects
    is_torch = any(
        isinstance(each, Tensor | nn.Module | NumpyLayer) or _package(each) == torch.__name__ for each in reached
    )
    return not is_torch and any(_package(each) in PACKAGES for each in reached)


def _package(value: object) -> str:
    names = [value.__name__] if isinstance(value, ModuleType) else [type(value).__module__]
    if isinstance(value, type):
        names = [kind.__module__ for kind in value.__mro__]
    elif names == ["builtins"]:
        names = [str(getattr(value, "__module__", ""))]
    packages = [name.partition(".")[0] for name in names]
    return next((each for each in packages if each in (*PACKAGES, torch.__name__)), "")
