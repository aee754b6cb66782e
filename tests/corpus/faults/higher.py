"""Faulty layers: second derivatives and complex numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tests.corpus.faults.pairs import Grads, Layer, pair, randn


@pair(
    "cube/intermediate-saved",
    kind="double backward",
    why="The square saved by the forward pass has no history, so the second derivative is lost.",
    wrong=(0,),
    args=lambda: (randn(3, 4),),
    shapes="N H",
    order=2,
)
def cube(fault: str) -> Layer:
    class Cube(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            square = x * x
            ctx.save_for_backward(x, square)
            return square * x

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            x, square = ctx.saved_tensors
            return 3 * dy * (square if fault else x * x)

    return Cube


@pair(
    "sigmoid/curvature-wrong",
    kind="double backward",
    why="The hand-written second derivative has the factor 1 - s in place of 1 - 2s.",
    wrong=(0,),
    args=lambda: (randn(3, 4),),
    shapes="N H",
    against=torch.sigmoid,
    order=2,
)
def sigmoid(fault: str) -> Layer:
    class SigmoidBackward(Function):
        @staticmethod
        def forward(ctx: Any, dy: Tensor, x: Tensor) -> Tensor:
            ctx.save_for_backward(dy, x)
            return dy * x.sigmoid() * (-x).sigmoid()

        @staticmethod
        def backward(ctx: Any, ddx: Tensor) -> Grads:
            dy, x = ctx.saved_tensors
            scaled = ddx * x.sigmoid() * (-x).sigmoid()
            return scaled, scaled * dy * ((-x).sigmoid() if fault else (-x / 2).tanh())

    class Sigmoid(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.sigmoid()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            return SigmoidBackward.apply(dy, *ctx.saved_tensors)

    return Sigmoid


@pair(
    "complex_product/no-conjugate",
    kind="complex conjugate",
    why="The real product rule is used without conjugating the other factor.",
    wrong=(0, 1),
    args=lambda: (randn(6, dtype=torch.complex128), randn(6, dtype=torch.complex128)),
    shapes="N, N",
)
def complex_product(fault: str) -> Layer:
    class ComplexProduct(Function):
        @staticmethod
        def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            a, b = ctx.saved_tensors
            return (dy * b, dy * a) if fault else (dy * b.conj(), dy * a.conj())

    return ComplexProduct
