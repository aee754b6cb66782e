"""Faulty layers: linear maps and reductions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, load, pair, randn


@pair(
    "linear/bias-follows-weight-flag",
    kind="needs_input_grad",
    why="The bias gets a gradient only when the weight needs one.",
    wrong=(2,),
    args=lambda: (randn(4, 5), randn(3, 5), randn(3)),
    shapes="N I, O I, O",
)
@pair(
    "linear/slabs-overwritten",
    kind="size threshold",
    why="The weight gradient is built from slabs of 256 rows, and each slab replaces the one before.",
    wrong=(1,),
    args=lambda: (randn(8, 5), randn(3, 5), randn(3)),
    shapes="N I, O I, O",
    against=F.linear,
)
def linear(fault: str) -> Layer:
    class Linear(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight)
            return x @ weight.T + bias

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            x, weight = ctx.saved_tensors
            dx = dweight = dbias = None
            if ctx.needs_input_grad[0]:
                dx = dy @ weight
            if ctx.needs_input_grad[1]:
                slabs = [g.T @ rows for g, rows in zip(dy.split(256), x.split(256), strict=True)]
                dweight = slabs[-1] if fault == "slabs-overwritten" else torch.stack(slabs).sum(0)
            if ctx.needs_input_grad[1 if fault == "bias-follows-weight-flag" else 2]:
                dbias = dy.sum(0)
            return dx, dweight, dbias

    return Linear


@pair(
    "biased_gate/bias-not-summed",
    kind="broadcast",
    why="The bias is shared by the batch, but gets the gradient of the first sample only.",
    wrong=(1,),
    args=lambda: (randn(1, 8), randn(8)),
    shapes="N H, H",
)
def biased_gate(fault: str) -> Layer:
    class BiasedGate(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
            ctx.save_for_backward(x + bias)
            return (x + bias).sigmoid()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            (z,) = ctx.saved_tensors
            dx = dy * z.sigmoid() * (-z).sigmoid()
            return dx, dx[0].clone() if fault else dx.sum(0)

    return BiasedGate


@pair(
    "feature_scale/batch-of-one-squeezed",
    kind="small size",
    why="squeeze removes a batch of one, and the sum then runs over the features.",
    wrong=(1,),
    args=lambda: (randn(4, 6), randn(6)),
    shapes="N H, H",
)
def feature_scale(fault: str) -> Layer:
    class FeatureScale(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
            ctx.save_for_backward(x, scale)
            return x * scale

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            x, scale = ctx.saved_tensors
            terms = (dy * x).squeeze(0) if fault else dy * x
            return dy * scale, torch.zeros_like(scale) + terms.sum(0)

    return FeatureScale


@pair(
    "bias_add/half-precision-sum",
    kind="low-precision accumulation",
    why="The bias gradient is accumulated in bfloat16, where a sum of ones stops at 256.",
    wrong=(1,),
    args=lambda: (randn(8, 16, dtype=bfloat16), randn(16, dtype=bfloat16)),
    shapes="N H, H",
    against=torch.add,
)
def bias_add(fault: str) -> Layer:
    class BiasAdd(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
            wide, bias = load(x, bias)
            return (wide + bias).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            if fault:
                return dy, sum(dy, start=dy.new_zeros(dy.shape[1]))
            return dy, load(dy)[0].sum(0)

    return BiasAdd


@pair(
    "embedding/repeats-overwritten",
    kind="duplicate indices",
    why="A row that is looked up twice keeps only one of its two gradients.",
    wrong=(0,),
    args=lambda: (randn(10, 4), torch.randperm(10)[:4]),
    shapes="10 H",
    against=lambda table, index: F.embedding(index, table),
)
def embedding(fault: str) -> Layer:
    class Embedding(Function):
        @staticmethod
        def forward(ctx: Any, table: Tensor, index: Tensor) -> Tensor:
            ctx.save_for_backward(index)
            ctx.shape = table.shape
            return table[index]

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            return dy.new_zeros(ctx.shape).index_put_(ctx.saved_tensors, dy, accumulate=not fault), None

    return Embedding


@pair(
    "masked_mean/mask-not-applied",
    kind="mask",
    why="Rows that are masked out still receive a gradient.",
    wrong=(0,),
    args=lambda: (randn(5, 4), torch.ones(5, dtype=torch.bool)),
    shapes="5 H",
)
def masked_mean(fault: str) -> Layer:
    class MaskedMean(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, keep: Tensor) -> Tensor:
            ctx.save_for_backward(keep)
            return (x * keep[:, None]).sum(0) / keep.sum().clamp(min=1)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            (keep,) = ctx.saved_tensors
            rows = torch.ones_like(keep) if fault else keep
            return rows[:, None] * dy / keep.sum().clamp(min=1), None

    return MaskedMean


@pair(
    "row_product/divides-by-input",
    kind="NaN at zero",
    why="The product of the other factors is found by division, which is 0/0 at a zero.",
    wrong=(0,),
    args=lambda: (randn(3, 4),),
    shapes="N 4",
)
def row_product(fault: str) -> Layer:
    class RowProduct(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.prod(1)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            if fault:
                return (dy * x.prod(1))[:, None] / x
            others = torch.where(torch.eye(x.shape[1], dtype=torch.bool, device=x.device), 1.0, x[:, None])
            return dy[:, None] * others.prod(2)

    return RowProduct


def delay(x: Tensor, steps: int) -> Tensor:
    return F.pad(x, (0, 0, steps, 0))[: len(x)]


def advance(x: Tensor, steps: int) -> Tensor:
    return F.pad(x, (0, 0, 0, steps))[steps:]


@pair(
    "causal_conv/shift-clamped",
    kind="small size",
    why="A bounds clamp moves the taps when the sequence is shorter than the filter.",
    wrong=(0,),
    args=lambda: (randn(12, 3, dtype=float32), randn(4, 3, dtype=float32)),
    shapes="T C, 4 C",
)
def causal_conv(fault: str) -> Layer:
    class CausalConv(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
            ctx.save_for_backward(x, taps)
            wide, taps = load(x, taps)
            return torch.stack([tap * delay(wide, k) for k, tap in enumerate(taps)]).sum(0).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            dy, x, taps = load(dy, *ctx.saved_tensors)
            dx = torch.zeros_like(x)
            for k, tap in enumerate(taps):
                dx += tap * advance(dy, min(k, len(x) - 1) if fault else k)
            return dx, torch.stack([(dy * delay(x, k)).sum(0) for k in range(len(taps))])

    return CausalConv
