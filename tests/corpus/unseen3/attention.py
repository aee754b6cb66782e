"""Softmax attention, and the packing of ragged batches for it."""

import torch
from torch import bfloat16, float16, float32

from tests.corpus.unseen3.calls import on_dirty_memory
from tests.corpus.unseen3.pairs import Witness, draw, pair, require, sized, wide

QKV = "B H T D, B H S D, B H S D"
BLOCK = 32


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def attention(q, k, v):
    sized(QKV, q, k, v)
    return scores(q, k).softmax(-1) @ v


def attention_and_lse(q, k, v):
    return attention(q, k, v), scores(q, k).logsumexp(-1)


def attention_gradients(do, dlse, q, k, v):
    p, dp = scores(q, k).softmax(-1), do @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True) + dlse) * q.shape[-1] ** -0.5
    return ds @ k, ds.mT @ q, p.mT @ do


@pair(
    "attention-with-lse/lse-dropped",
    attention_and_lse,
    args=lambda: draw(bfloat16, *[(2, 2, 16, 8)] * 3),
    shapes=QKV,
    wrong=(0, 1),
    kind="dropped cotangent (flash-attention #1817)",
    why="The log-sum-exp is returned as differentiable, but its cotangent is ignored.",
    witness=Witness(),
)
def _(faulty, do, dlse, q, k, v):
    return attention_gradients(do, 0 if faulty else dlse[..., None], q, k, v)


def opposed_keys():
    q, k, v = draw(float16, (1, 1, 2, 16), (1, 1, 3, 16), (1, 1, 3, 16))
    return (q + 3).detach().requires_grad_(), (k / 4 - 3).detach().requires_grad_(), v


@pair(
    "blocked-attention/padding-unmasked",
    attention,
    stateful=True,
    args=lambda: draw(float16, *[(1, 2, 32, 16)] * 3),
    shapes=QKV,
    wrong=(0,),
    kind="dormant: size and values (aiter #3551, with the symptom of flash-attention #334)",
    why="Zero keys that pad a block are unmasked: if all real scores are very negative, inf times 0 reaches dq.",
    witness=Witness(opposed_keys),
)
def _(faulty):
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return attention(wide(q), wide(k), wide(v)).to(q.dtype)

    def backward(ctx, do):
        q, k, v = map(wide, ctx.saved_tensors)
        dq, dk, dv = attention_gradients(wide(do), 0, q, k, v)
        if faulty and k.shape[-2] % BLOCK:
            out, lse = attention_and_lse(q, k, v)
            ds_padding = (-(-lse).exp() * (wide(do) * out).sum(-1)).to(do.dtype)
            dq = dq + ds_padding[..., None] * k.new_zeros(k.shape[-1])
        return dq, dk, dv

    return forward, backward


def kept_rows(lengths, max_length):
    """The slots of the padded batch that are filled, and the row that fills each."""
    slots = torch.arange(max_length)
    filled = slots < lengths[:, None]
    return filled, ((lengths.cumsum(0) - lengths)[:, None] + slots)[filled]


def pack_segments(rows, lengths, max_length):
    sized("N D, B", rows, lengths)
    require(lengths.min() >= 0 and lengths.sum() == len(rows), "lengths must be non-negative and add up to the rows")
    require(max_length > 0, "max_length must be positive")
    filled, source = kept_rows(lengths, max_length)
    return rows.new_zeros(*filled.shape, rows.shape[1]).index_put((filled,), rows[source])


@pair(
    "pack-segments/truncated-rows-unwritten",
    pack_segments,
    stateful=True,
    against=False,
    args=lambda: (*draw(float32, (12, 4)), torch.tensor([3, 5, 4]), 5),
    shapes="12 D, 3",
    wrong=(0,),
    kind="dormant: option and memory (FBGEMM #5754)",
    why="The gradient starts uninitialised, and rows cut off by max_length are never written.",
    witness=Witness(lambda: (*draw(float32, (12, 4)), torch.tensor([3, 5, 4]), 3), on_dirty_memory),
)
def _(faulty):
    def forward(ctx, rows, lengths, max_length):
        ctx.save_for_backward(lengths)
        ctx.shape = rows.shape
        return pack_segments(rows, lengths, max_length)

    def backward(ctx, dy):
        filled, source = kept_rows(*ctx.saved_tensors, dy.shape[1])
        drows = dy.new_empty(ctx.shape) if faulty else dy.new_zeros(ctx.shape)
        drows[source] = dy[filled]
        return drows, None, None

    return forward, backward
