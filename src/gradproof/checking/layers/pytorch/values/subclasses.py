"""A tensor's own type and attributes are for the layer. The engine sees plain tensors."""

import torch
from torch import Tensor, nn

from gradproof.checking.numerics.tensors import is_inexact

PLAIN = (Tensor, nn.Parameter)
MAIN_GRAD = "main_grad"
"""Where large-scale trainers have a backward pass add a weight's gradient."""


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its values are kept in other tensors, as those of a distributed or quantised one are."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def plain(tensor: Tensor) -> Tensor:
    """The same memory and graph."""
    if type(tensor) in PLAIN or is_wrapper(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def is_special(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN or bool(vars(tensor))


def give_attributes(tensor: Tensor, attributes: dict[str, object]) -> None:
    """Those that it lacks. A `main_grad` starts from zero, in memory of its own."""
    for name, value in attributes.items():
        if name == MAIN_GRAD and isinstance(value, Tensor) and is_inexact(value) and name not in vars(tensor):
            value = torch.zeros_like(plain(tensor), dtype=torch.promote_types(value.dtype, tensor.dtype))
        vars(tensor).setdefault(name, value)


def dressed(tensor: Tensor, like: Tensor) -> Tensor:
    """With the type and attributes of the user's tensor."""
    if tensor is like:
        return tensor
    give_attributes(tensor, vars(like))
    if type(like) in PLAIN:
        return tensor
    alias = tensor.as_subclass(type(like))
    alias.__dict__ = vars(tensor)
    return alias
