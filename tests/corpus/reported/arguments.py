"""Layers that need other flags, axes, offsets or values than those of a plain example."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, float32, float64
from torch.autograd import Function

from tests.corpus.case import Case
from tests.corpus.faults.pairs import Grads, Layer, randn
from tests.corpus.reported.pairs import CASES, pair


@pair(
    "mean_pool/overhang-divided-in-full",
    kind="flag",
    why="With ceil_mode, the last window is averaged over what it holds, but its gradient over the full width.",
    wrong=(0,),
    args=lambda: (randn(2, 12), 3, False),
    shapes="C L",
)
def mean_pool(fault: str) -> Layer:
    class MeanPool(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, width: int, ceil_mode: bool) -> Tensor:
            ctx.width, ctx.length = width, x.shape[1]
            return F.avg_pool1d(x, width, ceil_mode=ceil_mode)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            held = (ctx.length - ctx.width * torch.arange(dy.shape[1])).clamp(max=ctx.width)
            dx = (dy / (ctx.width if fault else held)).repeat_interleave(ctx.width, 1)
            return F.pad(dx, (0, ctx.length - dx.shape[1])), None, None

    return MeanPool


@pair(
    "axis_to_front/negative-axis",
    kind="axis option",
    why="The backward pass does not wrap a negative axis, so it puts the axis back one place too early.",
    wrong=(0,),
    args=lambda: (randn(4, 4, 4), 1),
    shapes="A B C",
)
def axis_to_front(fault: str) -> Layer:
    class AxisToFront(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
            ctx.dim = dim if fault else dim % x.ndim
            return x.movedim(dim, 0).clone()

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            order = list(range(1, dy.ndim))
            order.insert(ctx.dim, 0)
            return dy.permute(order), None

    return AxisToFront


def plain_entropy(logits: Tensor) -> Tensor:
    logp = logits.log_softmax(1)
    return -(logp.exp() * logp.masked_fill(logp.isneginf(), 0)).sum(1)


@pair(
    "entropy/masked-logits",
    kind="minus infinity",
    why="A logit of minus infinity is handled in the forward pass, and gives 0 times infinity in the backward.",
    wrong=(0,),
    args=lambda: (randn(4, 10, dtype=float32),),
    shapes="N V",
    against=plain_entropy,
)
def entropy(fault: str) -> Layer:
    class Entropy(Function):
        @staticmethod
        def forward(ctx: Any, logits: Tensor) -> Tensor:
            ctx.save_for_backward(logits)
            return plain_entropy(logits)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (logits,) = ctx.saved_tensors
            logp = logits.log_softmax(1)
            finite = logp if fault else logp.masked_fill(logp.isneginf(), 0)
            return -dy[:, None] * logp.exp() * (finite + plain_entropy(logits)[:, None])

    return Entropy


def previous_token(x: Tensor, starts: Tensor) -> Tensor:
    flat = x.flatten(0, 1)
    first = torch.isin(torch.arange(len(flat)), starts)
    return flat.roll(1, 0).masked_fill(first[:, None], 0).view(x.shape)


def plain_packed_shift(x: Tensor, w: Tensor, starts: Tensor) -> Tensor:
    return x + w * previous_token(x, starts)


@pair(
    "packed_shift/weight-summed-per-batch-row",
    kind="packed offsets",
    why="With offsets over the flattened batch, dw is added once for each row of the batch. The example has one row.",
    wrong=(1,),
    args=lambda: (randn(1, 12, 4), randn(4), torch.tensor([0, 5, 12], dtype=torch.int32)),
    shapes="B T H, H",
)
def packed_shift(fault: str) -> Layer:
    class PackedShift(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, w: Tensor, starts: Tensor) -> Tensor:
            assert starts[0] == 0 and starts[-1] == x.shape[0] * x.shape[1], "the offsets must cover the tokens"
            ctx.save_for_backward(x, w, starts)
            return plain_packed_shift(x, w, starts)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Grads:
            x, w, starts = ctx.saved_tensors
            flat = (dy * w).flatten(0, 1)
            back = flat.masked_fill(torch.isin(torch.arange(len(flat)), starts)[:, None], 0).roll(-1, 0)
            dw = (dy * previous_token(x, starts)).sum((0, 1))
            return dy + back.view(x.shape), dw * len(x) if fault else dw, None

    return PackedShift


def symmetric_matrix() -> tuple[Tensor]:
    a = torch.randn(4, 4, dtype=float64)
    return ((a + a.T).requires_grad_(),)


CASES.append(
    Case(
        "symmetric_spectrum",
        torch.linalg.eigvalsh,
        symmetric_matrix,
        kind="symmetric domain",
        why="It reads one triangle and gives a symmetric gradient, which is right along every symmetric direction.",
    )
)
