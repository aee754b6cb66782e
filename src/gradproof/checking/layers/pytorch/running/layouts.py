"""Ways of laying the same values out in memory."""

import functools
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checking.numerics.tensors import dense_strides

GAP_VALUE = 3
"""Fills the gaps of a floating layout, so that reading one shows. Integer gaps hold 0, which is a valid index."""
OFFSET = 16
"""Entries before the first. It keeps the alignment that vectorised kernels may assume."""
MARGIN = 4096
"""Entries of NaN on each side: as many as the largest block that kernels load at once."""
INT32 = 2**31
MOST_PAGES = 2**14
"""Each slice that is far from the others takes a page of memory."""
NO_RESERVE = 0x4000
"""Linux's flag for a mapping that may exceed all memory. Python names it only from 3.13."""


def span(tensor: Tensor, strides: Sequence[int]) -> int:
    """The entries of memory that it takes with these strides; at least as many as a kernel that ignores them reads."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return tensor.numel() and max(last + 1, tensor.numel())


def write(tensor: Tensor, target: Tensor) -> Tensor:
    """Copy into memory that entries may share, which `copy_` refuses."""
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())
    target[distinct] = tensor[distinct]
    return target


def _with_gaps(like: Tensor, length: int) -> Tensor:
    return like.new_full((length,), GAP_VALUE if like.is_floating_point() else 0)


def _with_nan(like: Tensor, length: int) -> Tensor:
    return like.new_full((length + MARGIN,), torch.nan)


class Layout(NamedTuple):
    name: str
    strides: tuple[int, ...]
    offset: int = 0
    memory: Callable[[Tensor, int], Tensor] | None = _with_gaps
    """Makes at least so many entries to lay it in. None if it has neither gaps nor an offset."""

    def copy(self, tensor: Tensor) -> Tensor:
        """The tensor in this layout. Autograd sees a copy of it, not a view of the memory around."""
        if self.memory is None:
            return tensor.new_empty_strided(tensor.shape, self.strides).copy_(tensor)
        memory = self.memory(tensor, self.offset + span(tensor, self.strides))
        target = memory.as_strided(tensor.shape, self.strides, self.offset).detach()
        return _Overlapping.apply(tensor, target) if 0 in self.strides else target.copy_(tensor)  # type: ignore[no-untyped-call]


Plan = dict[int, Layout]
"""By position."""


def arrange(plan: Plan, position: int, tensor: Tensor) -> Tensor:
    return plan[position].copy(tensor) if position in plan else tensor.clone()


def _untouched(like: Tensor, length: int) -> Tensor:
    """On the CPU this is address space only: a page becomes real when it is first used."""
    try:
        if not like.is_cpu:
            if 2 * length * like.itemsize > torch.get_device_module(like.device).mem_get_info(like.device)[0]:
                raise torch.OutOfMemoryError  # Others may need it.
            return like.new_empty(length)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (NO_RESERVE if sys.platform == "linux" else 0)
        pages = mmap.mmap(-1, length * like.itemsize, flags=flags)
    except (OSError, AttributeError, torch.OutOfMemoryError) as error:
        raise NoRoom(f"there is no room for {length * like.itemsize >> 30} GiB on {like.device}") from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype)


class NoRoom(MemoryError):
    """For a layout."""


class _Overlapping(torch.autograd.Function):
    """`write`, with the gradient of a copy."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor, target: Tensor) -> Tensor:
        return write(tensor, target).detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def offset_layout(tensor: Tensor) -> Layout:
    return Layout("offset", dense_strides(tensor.shape), OFFSET)


def beside_nan(tensor: Tensor) -> Layout | None:
    is_possible = tensor.layout == torch.strided and tensor.is_floating_point() and tensor.itemsize > 1
    return Layout("beside NaN", dense_strides(tensor.shape), MARGIN, _with_nan) if is_possible else None


def far_apart(tensor: Tensor) -> Layout | None:
    """Each stride fits 32 bits, but the offset of the last slice of an outer axis does not.

    As much lies before the tensor, so that an offset that wraps round reads zeros, and does not end the process.
    """
    axes = [axis for axis, size in enumerate(tensor.shape[:-1]) if 2 < size <= MOST_PAGES]
    if not axes or tensor.layout != torch.strided or not tensor.is_floating_point() or not tensor.numel():
        return None
    axis = axes[0]
    strides = list(dense_strides(tensor.shape, (axis, *(other for other in range(tensor.ndim) if other != axis))))
    strides[axis] += -(-INT32 // (tensor.shape[axis] - 1) // MARGIN) * MARGIN
    return Layout("far apart", tuple(strides), INT32, _untouched)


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
        found.append(Layout("channels-last", dense_strides(shape, (0, *axes[2:], 1)), memory=None))
    if len(shape) > 1:
        found.append(Layout("transposed", dense_strides(shape, (*axes[:-2], axes[-1], axes[-2])), memory=None))
        found.append(Layout("sliced", dense_strides((*shape[:-1], shape[-1] + OFFSET)), OFFSET))
    if len(shape) > 2:
        found.append(Layout("permuted", dense_strides(shape, (1, 0, *axes[2:])), memory=None))
    if len(shape) < 2 or shape[-2] == 1 or shape[-1] == 1:  # Otherwise the transpose has strided rows.
        found.append(Layout("strided", tuple(2 * stride for stride in dense)))
    found.append(Layout("offset", dense, OFFSET))
    return found if is_contiguous else [*found, Layout("contiguous", dense, memory=None)]
