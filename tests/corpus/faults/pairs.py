"""Registering a faulty layer with its twin.

A factory builds one layer. It is given the name of the fault to include, or "" for the twin.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32, float64
from torch.autograd import Function

from tests.corpus.case import Case

Layer = type[Function]
Factory = Callable[[str], Layer]
Grads = tuple[Tensor | None, ...]

CASES: list[Case] = []


def pair(
    name: str, *, wrong: tuple[int, ...], why: str, cases: list[Case] = CASES, **shared: Any
) -> Callable[[Factory], Factory]:
    """Register the layer "<layer>/<fault>" and its correct twin."""

    def register(factory: Factory) -> Factory:
        faulty, fixed = factory(name.partition("/")[2]), factory("")
        cases.append(Case(name, faulty.apply, wrong=wrong, why=why, **shared))
        cases.append(Case(f"{name}/fixed", fixed.apply, why="The fault is removed.", **shared))
        return factory

    return register


def randn(*shape: int, dtype: torch.dtype = float64, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape, dtype=dtype)).requires_grad_()


def full(value: float, *shape: int, dtype: torch.dtype = float64) -> Tensor:
    return torch.full(shape, value, dtype=dtype, requires_grad=True)


def load(*tensors: Tensor) -> list[Tensor]:
    """Read as a GPU kernel does: single or half precision only, widened to float32."""
    for tensor in tensors:
        if tensor.dtype not in (float32, bfloat16, float16):
            raise TypeError(f"expected float32, bfloat16 or float16, got {tensor.dtype}")
    return [tensor.float() for tensor in tensors]


def as_if_contiguous(tensor: Tensor) -> Tensor:
    """What a kernel reads when it ignores strides. Memory past the allocation reads as zero."""
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    flat = tensor.as_strided((min(stored, tensor.numel()),), (1,))
    return F.pad(flat, (0, tensor.numel() - flat.numel())).view(tensor.shape)
