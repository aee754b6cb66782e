"""Faulty layers: softmax and attention."""

import math
from typing import Any

import torch
from torch import Tensor, bfloat16, float16
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, load, pair, randn


@pair(
    "logsumexp/scales-its-cache",
    kind="backward twice",
    why="The cached softmax is scaled in place, so a second backward pass also carries the first grad_output.",
    wrong=(0,),
    args=lambda: (randn(4, 6),),
    shapes="N H",
    against=lambda x: x.logsumexp(1),
)
def logsumexp(fault: str) -> Layer:
    class LogSumExp(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.softmax = x.softmax(1)
            return x.logsumexp(1)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            return ctx.softmax.mul_(dy[:, None]).clone() if fault else ctx.softmax * dy[:, None]

    return LogSumExp


@pair(
    "softmax/one-block-per-row",
    kind="size threshold",
    why="The row sum in the backward pass covers only the first 64 columns.",
    wrong=(0,),
    args=lambda: (randn(4, 32, dtype=float16),),
    shapes="N H",
    against=lambda x: x.softmax(1),
)
def softmax(fault: str) -> Layer:
    class Softmax(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            (wide,) = load(x)
            return wide.softmax(1).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            dy, x = load(dy, *ctx.saved_tensors)
            p = x.softmax(1)
            columns = 64 if fault else x.shape[1]
            return p * (dy - (p * dy)[:, :columns].sum(1, keepdim=True))

    return Softmax


@pair(
    "softmax_lse/second-output-ignored",
    kind="unused output",
    why="The log-normaliser is returned as differentiable, but its gradient is never used.",
    wrong=(0,),
    args=lambda: (randn(4, 16, dtype=bfloat16),),
    shapes="N H",
    against=lambda x: (x.softmax(1), x.logsumexp(1)),
)
def softmax_lse(fault: str) -> Layer:
    class SoftmaxLSE(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
            ctx.save_for_backward(x)
            (wide,) = load(x)
            return wide.softmax(1).to(x.dtype), wide.logsumexp(1).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dp: Tensor, dlse: Tensor) -> Tensor:
            dp, dlse, x = load(dp, dlse, *ctx.saved_tensors)
            p = x.softmax(1)
            dx = p * (dp - (p * dp).sum(1, keepdim=True))
            return dx if fault else dx + p * dlse[:, None]

    return SoftmaxLSE


@pair(
    "attention/scale-from-wrong-axis",
    kind="square only",
    why="The backward pass scales by the number of keys instead of their width.",
    wrong=(0, 1),
    args=lambda: (randn(4, 4), randn(4, 4), randn(4, 4)),
    shapes="T D, S D, S E",
    against=lambda q, k, v: (q @ k.T / math.sqrt(k.shape[1])).softmax(1) @ v,
)
def attention(fault: str) -> Layer:
    class Attention(Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            p = (q @ k.T / math.sqrt(k.shape[1])).softmax(1)
            ctx.save_for_backward(q, k, v, p)
            return p @ v

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            q, k, v, p = ctx.saved_tensors
            dp = dy @ v.T
            ds = p * (dp - (p * dp).sum(1, keepdim=True)) / math.sqrt(k.shape[0 if fault else 1])
            return ds @ k, ds.T @ q, p.T @ dy

    return Attention


def rotate(x: Tensor, direction: int) -> Tensor:
    """Turn feature pairs by angles that grow with the row number."""
    first, second = x.chunk(2, 1)
    speeds = 0.1 ** torch.arange(first.shape[1], dtype=x.dtype, device=x.device)
    angle = direction * torch.arange(len(x), dtype=x.dtype, device=x.device)[:, None] * speeds
    return torch.cat([first * angle.cos() - second * angle.sin(), first * angle.sin() + second * angle.cos()], 1)


@pair(
    "rotary/not-inverted",
    kind="wrong factor",
    why="The backward pass repeats the rotation instead of undoing it.",
    wrong=(0,),
    args=lambda: (randn(6, 8, dtype=float16),),
    shapes="T 8",
)
def rotary(fault: str) -> Layer:
    class Rotary(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            (wide,) = load(x)
            return rotate(wide, 1).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (dy,) = load(dy)
            return rotate(dy, 1 if fault else -1)

    return Rotary
