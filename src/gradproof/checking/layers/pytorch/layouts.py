"""Ways of laying the same values out in memory."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checking.numerics.tensors import dense_strides

GAP_VALUE = 3
"""Fills the gaps of a floating layout, so that reading one shows. Integer gaps hold 0, which is a valid index."""
OFFSET = 16
"""Entries before the first. It keeps the alignment that vectorised kernels may assume."""
DENSE = ("transposed", "channels-last", "permuted", "contiguous")


class Layout(NamedTuple):
    name: str
    strides: tuple[int, ...]
    offset: int

    def copy(self, tensor: Tensor) -> Tensor:
        """The tensor in this layout. Autograd sees a copy of it, not a view of the memory around."""
        if self.name in DENSE:
            return tensor.new_empty_strided(tensor.shape, self.strides).copy_(tensor)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, self.strides, strict=True))
        # A kernel that ignores strides reads as many entries as the tensor has.
        length = self.offset + max(extent, tensor.numel())
        memory = tensor.new_full((length,), GAP_VALUE if tensor.is_floating_point() else 0)
        target = memory.as_strided(tensor.shape, self.strides, self.offset).detach()
        if self.name == "expanded":
            return _Overlapping.apply(tensor, target)  # type: ignore[no-any-return, no-untyped-call]
        return target.copy_(tensor)


class _Overlapping(torch.autograd.Function):
    """A copy into memory that entries share, which `copy_` refuses."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor, target: Tensor) -> Tensor:
        index = tuple(slice(None if stride else 1) for stride in target.stride())
        target[index] = tensor[index]
        return target.detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def offset_layout(tensor: Tensor) -> Layout:
    return Layout("offset", dense_strides(tensor.shape), OFFSET)


def layouts_of(tensor: Tensor) -> list[Layout]:
    """The layouts worth trying, a dense one first."""
    if tensor.layout != torch.strided or not tensor.numel():
        return []
    return _layouts(tuple(tensor.shape), tensor.is_contiguous())


@functools.lru_cache(maxsize=256)
def _layouts(shape: tuple[int, ...], is_contiguous: bool) -> list[Layout]:
    axes, dense = tuple(range(len(shape))), dense_strides(shape)
    found = []
    if len(shape) in (4, 5):
        found.append(Layout("channels-last", dense_strides(shape, (0, *axes[2:], 1)), 0))
    if len(shape) > 1:
        found.append(Layout("transposed", dense_strides(shape, (*axes[:-2], axes[-1], axes[-2])), 0))
        found.append(Layout("sliced", dense_strides((*shape[:-1], shape[-1] + OFFSET)), OFFSET))
    if len(shape) > 2:
        found.append(Layout("permuted", dense_strides(shape, (1, 0, *axes[2:])), 0))
    if len(shape) < 2 or shape[-2] == 1 or shape[-1] == 1:  # Otherwise the transpose has strided rows.
        found.append(Layout("strided", tuple(2 * stride for stride in dense), 0))
    found.append(Layout("offset", dense, OFFSET))
    return found if is_contiguous else [*found, Layout("contiguous", dense, 0)]
