"""Faults under autocast and vmap."""

from typing import Any

import torch
from torch import Tensor, float32
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, randn
from tests.corpus.reported.pairs import pair


def plain_mlp(x: Tensor, w: Tensor) -> Tensor:
    return (x @ w).tanh()


@pair(
    "recomputed_mlp/mixed-dtype-path",
    kind="autocast",
    why="Only under autocast do the cotangent and the weights differ in dtype, and that path leaves out the tanh.",
    wrong=(0, 1),
    args=lambda: (randn(4, 8, dtype=float32), randn(8, 3, dtype=float32, scale=0.3)),
    shapes="N H, H K",
    against=plain_mlp,
)
def recomputed_mlp(fault: str) -> Layer:
    class RecomputedMlp(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
            ctx.save_for_backward(x, w)
            ctx.autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
            return plain_mlp(x, w)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            x, w = ctx.saved_tensors
            with torch.autocast("cpu", *ctx.autocast):
                dz = torch.ops.aten.tanh_backward(dy, plain_mlp(x, w).to(dy.dtype))
                dz = dy if fault and dy.dtype != w.dtype else dz
                return dz @ w.T, x.T @ dz

    return RecomputedMlp


@pair(
    "mapped_square/batch-axis-assumed-first",
    kind="vmap rule",
    why="The vmap rule reports the batch on axis 0 wherever it came in, so values and gradient under vmap are wrong.",
    wrong=(0,),
    args=lambda: (randn(4, 4),),
    shapes="N H",
)
def mapped_square(fault: str) -> Layer:
    class MappedSquare(Function):
        @staticmethod
        def forward(x: Tensor) -> Tensor:
            return x * x

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            return 2 * ctx.saved_tensors[0] * dy

        @staticmethod
        def vmap(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
            return MappedSquare.apply(x), 0 if fault else in_dims[0]

    return MappedSquare
