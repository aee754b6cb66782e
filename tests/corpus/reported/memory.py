"""Faults in where a kernel reads and writes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, randn
from tests.corpus.reported.pairs import pair


def read(tensor: Tensor, offsets: Tensor) -> Tensor:
    """Load at offsets from a tensor's first entry, as a kernel does. Memory outside the allocation reads as zero."""
    stored = tensor.untyped_storage().nbytes() // tensor.element_size()
    at = offsets.long() + tensor.storage_offset()
    inside = (at >= 0) & (at < stored)
    return torch.where(inside, tensor.as_strided((stored,), (1,), 0)[at.clamp(0, stored - 1)], 0)


@pair(
    "row_energy/offsets-in-int32",
    kind="int32 offsets",
    why="Row times stride is taken in int32, so rows that start 2^31 entries into the storage are misread.",
    wrong=(0,),
    args=lambda: (randn(4, 16, dtype=bfloat16),),
    shapes="N H",
    against=lambda x: x.square().sum(1),
)
def row_energy(fault: str) -> Layer:
    class RowEnergy(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.float().square().sum(1).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            rows, columns = (torch.arange(n, dtype=torch.int32 if fault else torch.int64) for n in x.shape)
            return 2 * dy.float()[:, None] * read(x, rows[:, None] * x.stride(0) + columns * x.stride(1)).float()

    return RowEnergy


@pair(
    "weighted_total/load-past-the-end",
    kind="read past the end",
    why="The last block of x is loaded without a mask and multiplied by zeros, so a NaN that lies after x reaches dw.",
    wrong=(1,),
    args=lambda: (randn(60, dtype=float32), randn(1, dtype=float32)),
    shapes="N, 1",
    against=torch.mul,
)
def weighted_total(fault: str) -> Layer:
    class WeightedTotal(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
            ctx.save_for_backward(x.contiguous(), w)
            return x * w

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            x, w = ctx.saved_tensors
            lanes = torch.arange(len(x) + -len(x) % 32)
            loaded = read(x, lanes) if fault else read(x, lanes).where(lanes < len(x), 0)
            return dy * w, (F.pad(dy, (0, len(lanes) - len(x))) * loaded).sum(0, keepdim=True)

    return WeightedTotal


@pair(
    "drop_last/last-row-never-written",
    kind="uninitialised gradient",
    why="dx comes from torch.empty and its last row is never written. Often that memory happens to hold zeros.",
    wrong=(0,),
    args=lambda: (randn(2, 1, dtype=float32),),
    shapes="N H",
    against=lambda x: 2 * x[:-1],
)
def drop_last(fault: str) -> Layer:
    class DropLast(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.shape = x.shape
            return 2 * x[:-1]

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            dx = dy.new_empty(ctx.shape) if fault else dy.new_zeros(ctx.shape)
            dx[:-1] = 2 * dy
            return dx

    return DropLast
