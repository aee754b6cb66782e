"""Faulty layers: surrogate gradients and random layers."""

from typing import Any

import torch
from torch import Tensor, float32
from torch.autograd import Function

from tests.corpus.faults.pairs import Layer, load, pair, randn


def straight_through(value: Tensor, x: Tensor, window: Tensor) -> Tensor:
    """`value`, with slope one in x inside the window and zero outside."""
    return value.detach() + (x - x.detach()) * window


def plus_or_minus_one(x: Tensor) -> Tensor:
    return 2 * (x >= 0).to(x.dtype) - 1


def int4_code(x: Tensor) -> Tensor:
    """The nearest multiple of 1/4, in quarters and not yet clamped to -8..7."""
    return (4 * x).round()


def plain_fake_quant(x: Tensor) -> Tensor:
    code = int4_code(x)
    return straight_through(code.clamp(-8, 7) / 4, x, (code >= -8) & (code <= 7))


@pair(
    "binarize/window-on-output",
    kind="STE window",
    why="The window |x| <= 1 is tested on the binarised value, so it never closes.",
    wrong=(0,),
    args=lambda: (randn(6, 8, scale=0.1),),
    shapes="N H",
    against=lambda x: straight_through(plus_or_minus_one(x), x, x.abs() <= 1),
)
def binarize(fault: str) -> Layer:
    class Binarize(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            y = plus_or_minus_one(x)
            ctx.save_for_backward(y if fault else x)
            return y

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (saved,) = ctx.saved_tensors
            return dy * (saved.abs() <= 1)

    return Binarize


@pair(
    "fake_quant/end-levels-excluded",
    kind="STE window",
    why="Strict comparisons stop the gradient of values that round to the lowest or highest level.",
    wrong=(0,),
    args=lambda: (randn(8, 8, dtype=float32),),
    shapes="N H",
    against=plain_fake_quant,
)
def fake_quant(fault: str) -> Layer:
    class FakeQuant(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            code = int4_code(*load(x))
            ctx.save_for_backward(code)
            return (code.clamp(-8, 7) / 4).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (code,) = ctx.saved_tensors
            return dy * ((code > -8) & (code < 7) if fault else (code >= -8) & (code <= 7))

    return FakeQuant


@pair(
    "dropout/mask-redrawn",
    kind="random mask",
    why="The backward pass draws a new mask from the global generator.",
    wrong=(0,),
    args=lambda: (randn(6, 8),),
    shapes="N H",
)
def dropout(fault: str) -> Layer:
    rate = 0.25

    class Dropout(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.keep = torch.rand(x.shape, device=x.device) >= rate
            return x * ctx.keep / (1 - rate)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            keep = torch.rand(dy.shape, device=dy.device) >= rate if fault else ctx.keep
            return dy * keep / (1 - rate)

    return Dropout
