"""The signature of a layer: its name and those of its arguments, as its author wrote them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from gradproof.checking.layers.base import Bridge


def _target(layer: Any) -> Any:
    """What stands behind `Function.apply`, `partial` and `torch.compile`."""
    if isinstance(layer, functools.partial):
        return _target(layer.func)
    if isinstance(layer, nn.Module):
        return getattr(layer, "_orig_mod", layer)
    owner = getattr(layer, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else layer


def name_of(layer: Any) -> str:
    target = _target(layer)
    return str(getattr(target, "__name__", None) or getattr(target, "_name", None) or type(target).__name__)


def argument_names(layer: Any, count: int, fallback: Sequence[str] = ()) -> list[str]:
    """A distinct name for each of `count` positional arguments."""
    layer = layer.__wrapped__ if isinstance(layer, Bridge) else layer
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


def accepts(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Built-in functions have none.
        return True
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        return False
    return True


def identity_of(layer: Any, depth: int = 4) -> Hashable:
    """What a layer is made of, without its values: a test may build the same one anew for each draw."""
    layer = _target(layer)
    if isinstance(layer, nn.Module):
        return frozenset(map(type, layer.modules()))
    if isinstance(layer, FunctionType):
        held = list(layer.__defaults__ or ())
        for cell in layer.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                held.append(cell.cell_contents)
        return layer.__code__, *(identity_of(each, depth - 1) for each in held if depth and callable(each))
    if isinstance(layer, MethodType):
        return layer.__func__, identity_of(layer.__self__, depth)
    if isinstance(layer, type) and issubclass(layer, torch.autograd.Function):
        return identity_of(layer.forward, depth), identity_of(layer.backward, depth)
    own = getattr(layer, "__dict__", {})
    inner = own.get("__wrapped__", own.get("made_from"))
    return id(type(layer)), name_of(layer), identity_of(inner, depth - 1) if inner and depth else None
