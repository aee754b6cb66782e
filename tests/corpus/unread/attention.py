"""Grouped and linear attention, and rotary embeddings."""

import math

import torch
from torch import float32, float64
from torch.autograd import Function

from tests.corpus.unread.pairs import pair
from tests.corpus.unseen3.pairs import draw, require


def grouped_attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1) @ v


@pair(
    "grouped-attention/heads-folded-as-tiles",
    grouped_attention,
    args=lambda: draw(float64, (2, 4, 5, 3), (2, 1, 5, 3), (2, 1, 5, 3)),
    shapes="B H T D, B G T D, B G T D",
    wrong=(1, 2),
    kind="dormant: size",
    why="Shared heads are summed as if tiled, not interleaved, which agrees for one key head or one query head each.",
    witness=lambda: draw(float64, (2, 4, 5, 3), (2, 2, 5, 3), (2, 2, 5, 3)),
)
def _(faulty):
    class GroupedAttention(Function):
        @staticmethod
        def forward(ctx, q, k, v):
            require(q.size(1) % k.size(1) == 0, "the key heads must divide the query heads")
            ctx.share = q.size(1) // k.size(1)
            k, v = k.repeat_interleave(ctx.share, dim=1), v.repeat_interleave(ctx.share, dim=1)
            scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(q.size(-1))
            steps = torch.arange(q.size(2))
            p = scores.masked_fill_(steps[None, :] > steps[:, None], float("-inf")).softmax(dim=-1)
            ctx.save_for_backward(q, k, v, p)
            return torch.matmul(p, v)

        @staticmethod
        def backward(ctx, grad):
            q, k, v, p = ctx.saved_tensors
            b, _, t, d = q.shape
            dp = torch.matmul(grad, v.transpose(-2, -1))
            ds = p * (dp - (dp * p).sum(-1, keepdim=True)) / math.sqrt(d)
            dk, dv = torch.matmul(ds.transpose(-2, -1), q), torch.matmul(p.transpose(-2, -1), grad)

            def fold(x):
                return x.view(b, ctx.share, -1, t, d).sum(1) if faulty else x.view(b, -1, ctx.share, t, d).sum(2)

            return torch.matmul(ds, k), fold(dk), fold(dv)

    return GroupedAttention


@pair(
    "causal-linear-attention/own-token-left-out",
    lambda q, k, v: (q @ k.mT).tril() @ v,
    against=True,
    args=lambda: draw(float64, (2, 5, 3), (2, 5, 3), (2, 5, 4)),
    shapes="B T D, B T D, B T E",
    wrong=(1, 2),
    kind="off by one",
    why="The reverse sum is taken as the total minus the running sum, which leaves out each token's own query.",
)
def _(faulty):
    class CausalLinearAttention(Function):
        @staticmethod
        def forward(ctx, q, k, v):
            state = torch.einsum("btd,bte->btde", k, v).cumsum(1)
            ctx.save_for_backward(q, k, v, state)
            return torch.einsum("btd,btde->bte", q, state)

        @staticmethod
        def backward(ctx, grad):
            q, k, v, state = ctx.saved_tensors
            dstate = torch.einsum("btd,bte->btde", q, grad)
            later = dstate.sum(1, keepdim=True) - dstate.cumsum(1) if faulty else dstate.flip(1).cumsum(1).flip(1)
            return (
                torch.einsum("bte,btde->btd", grad, state),
                torch.einsum("btde,bte->btd", later, v),
                torch.einsum("btde,btd->bte", later, k),
            )

    return CausalLinearAttention


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def rotary_args(shared_halves=True):
    angles = torch.outer(torch.arange(5.0), 100 ** -torch.linspace(0, 1, 3))
    angles = torch.cat((angles, angles), -1) if shared_halves else angles.repeat_interleave(2, -1)
    return *draw(float32, (2, 5, 3, 6)), angles.cos(), angles.sin()


@pair(
    "rotary/sine-applied-after-rotation",
    lambda x, cos, sin: x * cos[:, None] + rotate_half(x) * sin[:, None],
    args=rotary_args,
    shapes="B T H D, T D, T D",
    wrong=(0,),
    kind="dormant: values",
    why="It reruns the forward with the sine negated, which is the transpose only if the table's halves are equal.",
    witness=lambda: rotary_args(False),
)
def _(faulty):
    class Rotary(Function):
        @staticmethod
        def forward(ctx, x, cos, sin):
            require(x.size(-1) % 2 == 0, "the head size must be even")
            ctx.save_for_backward(x, cos, sin)
            return x * cos[None, :, None, :] + rotate_half(x) * sin[None, :, None, :]

        @staticmethod
        def backward(ctx, grad):
            x, cos, sin = ctx.saved_tensors
            cos, sin = cos[None, :, None, :], sin[None, :, None, :]
            dx = grad * cos - (rotate_half(grad) * sin if faulty else rotate_half(grad * sin))
            dcos = (grad * x).sum((0, 2)) if ctx.needs_input_grad[1] else None
            dsin = (grad * rotate_half(x)).sum((0, 2)) if ctx.needs_input_grad[2] else None
            return dx, dcos, dsin

    return Rotary
