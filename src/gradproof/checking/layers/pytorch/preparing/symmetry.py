"""Layers that are defined on symmetric matrices, and read one triangle of them."""

from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import precision_of
from gradproof.checking.numerics.tensors import (
    Tensors,
    as_native,
    as_real,
    identical,
    magnitudes,
    moved,
    peak,
)

C = TypeVar("C", bound=Call)


def is_symmetric(real: Tensor, like: Tensor, tolerance: float) -> bool:
    """Or Hermitian."""
    x = as_native(real, like)
    if x.ndim < 2 or not x.shape[-1] == x.shape[-2] > 1:
        return False
    return peak(as_real(x - x.mH)) <= tolerance * peak(real)


def is_diagonal(call: Call, index: int) -> bool:
    return not as_native(call.point[index], call.given[call.varied[index]]).tril(-1).any()


def reads_one_triangle(call: Call, index: int, outputs: Tensors) -> bool:
    x, like = call.point[index], call.given[call.varied[index]]
    # A parameter is symmetrised in place, which must not change it at the point.
    if not is_symmetric(x, like, 0.0 if call.variables[index].captured else precision_of(x.dtype).outright):
        return False
    upper = torch.ones(like.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    unread = 0
    for triangle in (upper, upper.T):
        step = magnitudes(x) * (triangle[..., None] if like.is_complex() else triangle)
        with suppress(LayerError):
            point = [moved(each, step, policy.CLEAR_SHARE) if k == index else each for k, each in enumerate(call.point)]
            unread += all(map(identical, call.forward(point).outputs, outputs))
    return unread == 1


def symmetrised(call: C, indices: list[int]) -> C:
    """The call on the symmetric part of these variables."""
    slots = [call.varied[k] for k in indices]

    def function(tensors: Tensors) -> object:
        tensors = list(tensors)
        for k in slots:
            part = tensors[k] / 2 + tensors[k].mH / 2
            if call.slots[k].captured:  # The layer takes it from where it holds it.
                tensors[k].data.copy_(part.detach())
            else:
                tensors[k] = part
        return call.function(tensors)

    return call.with_function(function)
