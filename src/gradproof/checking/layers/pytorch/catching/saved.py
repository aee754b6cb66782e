"""A call of an op as it was made: what tells it from others, its arguments, and what its backward pass gave."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gradproof.checking.layers.pytorch.catching.ops import Op
from gradproof.checking.layers.pytorch.running.layouts import span, write
from gradproof.checking.layers.pytorch.state.isolation import autocasting
from gradproof.checking.layers.pytorch.values.arguments import Arguments
from gradproof.checking.layers.pytorch.values.names import identity_of
from gradproof.checking.layers.pytorch.values.nests import ATOMS, walk
from gradproof.checking.layers.pytorch.values.subclasses import dressed, is_special, is_wrapper, plain

Autocast = tuple[tuple[str, torch.dtype], ...]
MOST_PARTS = 256
"""Of an object among the arguments, so many tell one call from another."""


@dataclass(eq=False)
class SavedCall:
    op: Op
    path: str
    """Of the module that made the call; empty if there is none."""
    kind: Hashable
    """All that makes it distinct, but for the path."""
    args: list[Any]
    kwargs: dict[str, Any]
    autocast: Autocast
    entries: int
    cotangents: Sequence[Tensor | None] = ()
    """By output, those of its first backward pass, if it had one."""
    gradients: Sequence[Tensor | None] = ()
    """What that gave, by tensor argument."""
    builds_graph: bool = False
    """Whether that pass was made to be differentiated again."""

    def setting(self) -> AbstractContextManager[None]:
        """Autocast as it was, and no other."""
        return autocasting(dict.fromkeys(_device_types()) | dict(self.autocast))

    def note_backward(self, gradients: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]) -> None:
        self.builds_graph |= torch.is_grad_enabled()
        if not self.cotangents and not any(map(is_opaque, filter(torch.is_tensor, (*gradients, *cotangents)))):
            with _disable_current_modes():
                self.gradients, self.cotangents = (
                    [x if x is None else plain(x).detach().clone() for x in each] for each in (gradients, cotangents)
                )


def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", accelerator.type] if accelerator else ["cpu"]


def autocast_now() -> Autocast:
    return tuple(
        (device, torch.get_autocast_dtype(device)) for device in filter(torch.is_autocast_enabled, _device_types())
    )


def is_opaque(tensor: Any) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(
        tensor
    )
    return bool(is_wrapped or is_wrapper(tensor) or tensor.is_meta or tensor.is_nested)


def kind_of(arguments: Arguments) -> tuple[Hashable, ...]:
    first = {id(leaf): k for k, leaf in reversed(list(enumerate(arguments.leaves)))}
    aliases = tuple(first[id(leaf)] for leaf in arguments.leaves if isinstance(leaf, Tensor))
    others = (_kind(each) for _, each in arguments.others() if not isinstance(each, Tensor))
    return (aliases, *arguments.names, *map(_kind, filter(torch.is_tensor, arguments.leaves)), *others)


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        strides = leaf.stride() if leaf.layout == torch.strided else leaf.layout
        return leaf.shape, strides, leaf.dtype, leaf.device, leaf.requires_grad
    if _is_atom(leaf):
        return repr(leaf)  # The text of a number tells 1 from True, and makes NaN equal to itself.
    held = leaf
    if isinstance(leaf, functools.partial):
        held = [leaf.args, leaf.keywords]
    elif isinstance(leaf, nn.Module):
        held = [id(leaf), {name: value for name, value in vars(leaf).items() if _is_atom(value)}]
    parts = itertools.islice(walk(held), MOST_PARTS)
    return identity_of(leaf), *(repr(part) for _, part, _ in parts if _is_atom(part))


def _is_atom(value: object) -> bool:
    return type(value) in ATOMS or isinstance(value, Enum | np.generic)


def extent(tensor: Tensor) -> int:
    return span(tensor, tensor.stride()) if tensor.layout == torch.strided else tensor.numel()


def copied(arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    with _disable_current_modes(), torch.no_grad():
        copies = {id(x): _copy(x) for x in arguments.leaves if isinstance(x, Tensor)}
    return arguments.rebuilt([copies.get(id(leaf), leaf) for leaf in arguments.leaves])


def _copy(tensor: Tensor) -> Tensor:
    """With its strides, but not the memory around it."""
    values = plain(tensor).detach()
    if values.layout == torch.strided and not values.is_quantized:
        copy = write(values, values.new_empty_strided(values.shape, values.stride()))
    else:
        copy = values.clone()
    return (dressed(copy, tensor) if is_special(tensor) else copy).requires_grad_(tensor.requires_grad)
