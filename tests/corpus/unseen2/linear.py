"""Products, convolutions, lookups and attention."""

import torch
from torch import bfloat16, float16, float32
from torch.nn import functional

from tests.corpus.unseen.pairs import randn
from tests.corpus.unseen2.pairs import pair

LORA_SCALE, ALPHA, TAPS = 2.0, 0.5, 3


@pair(
    "bilinear-score/weight-transposed",
    lambda x, w, y: ((x @ w) * y).sum(-1),
    against=True,
    args=lambda: (randn(6, 5, dtype=float32), randn(5, 5, dtype=float32), randn(6, 5, dtype=float32)),
    shapes="N D, D D, N D",
    wrong=(1,),
    kind="transpose",
    why="The weight's gradient comes back transposed.",
)
def bilinear_score(faulty, dy, x, w, y):
    dw = (x * dy[:, None]).T @ y
    return dy[:, None] * (y @ w.T), dw.T if faulty else dw, dy[:, None] * (x @ w)


@pair(
    "scaled-matmul/vector-path-unscaled",
    lambda x, w: ALPHA * x @ w,
    against=True,
    args=lambda: (randn(4, 6), randn(6, 3)),
    shapes="M K, K N",
    wrong=(1,),
    kind="dormant: size 1",
    why="The outer-product path for a single row omits alpha.",
)
def scaled_matmul(faulty, dy, x, w):
    dw = torch.outer(x[0], dy[0]) if faulty and len(x) == 1 else ALPHA * x.T @ dy
    return ALPHA * dy @ w.T, dw


@pair(
    "lora/adapter-scale-lost-from-input",
    lambda x, w, a, b: x @ w + LORA_SCALE * (x @ a) @ b,
    args=lambda: tuple(randn(*s, dtype=bfloat16, scale=0.5) for s in [(6, 8), (8, 10), (8, 2), (2, 10)]),
    shapes="N I, I O, I R, R O",
    wrong=(0,),
    kind="factor",
    why="The adapter's share of dx lacks its scale.",
)
def lora(faulty, dy, x, w, a, b):
    low = dy @ b.T
    dx = dy @ w.T + (1 if faulty else LORA_SCALE) * low @ a.T
    return dx, x.T @ dy, LORA_SCALE * x.T @ low, LORA_SCALE * (x @ a).T @ dy


@pair(
    "scaled-transpose/row-stride-of-input",
    lambda x, s: (x * s).T.contiguous(),
    args=lambda: (randn(8, 8, dtype=float32), randn(8, dtype=float32)),
    shapes="M N, N",
    wrong=(0,),
    kind="dormant: non-square",
    why="The cotangent is read with the input's row stride.",
)
def scaled_transpose(faulty, dy, x, s):
    read = dy.reshape(x.shape).T.reshape(x.shape) if faulty else dy.T
    return read * s, (dy.T * x).sum(0)


def delayed(x, steps):
    return functional.pad(x, (0, 0, steps, 0))[: len(x)]


@pair(
    "causal-conv/halo-lost",
    lambda x, w: sum(w[k] * delayed(x, k) for k in range(TAPS)),
    against=True,
    args=lambda: (randn(24, 4, dtype=bfloat16), randn(TAPS, dtype=bfloat16)),
    shapes="T C",
    wrong=(0,),
    kind="dormant: block",
    why="Each chunk of 256 steps ignores the cotangents of the next.",
)
def causal_conv(faulty, dy, x, w):
    chunks = dy.split(256) if faulty else [dy]
    dx = torch.cat([sum(w[k] * delayed(c.flip(0), k).flip(0) for k in range(TAPS)) for c in chunks])
    return dx, torch.stack([(dy * delayed(x, k)).sum() for k in range(TAPS)])


@pair(
    "ceil-pool/short-window-halved",
    lambda x: functional.avg_pool1d(x, 2, ceil_mode=True),
    against=True,
    args=lambda: (randn(3, 16, dtype=float16),),
    shapes="C T",
    wrong=(0,),
    kind="dormant: odd",
    why="The last window of an odd length holds one entry, but the backward divides it by 2.",
)
def ceil_pool(faulty, dy, x):
    length = x.shape[-1]
    dx = dy.repeat_interleave(2, -1)[:, :length] / 2
    if length % 2 and not faulty:
        dx[:, -1] *= 2
    return (dx,)


@pair(
    "weighted-lookup/store-for-atomic-add",
    lambda weight, ids, table: weight[:, None] * table[ids],
    args=lambda: (randn(5, dtype=float32), torch.tensor([7, 2, 9, 0, 4]), randn(12, 6, dtype=float32)),
    shapes="N, N",
    wrong=(2,),
    kind="dormant: repeat",
    why="Rows are stored, not added, so a repeated id keeps one.",
)
def weighted_lookup(faulty, dy, weight, ids, table):
    dtable = torch.zeros_like(table).index_put_((ids,), weight[:, None] * dy, accumulate=not faulty)
    return (dy * table[ids]).sum(-1), None, dtable


def rotate(a, b, direction=1):
    angle = direction * torch.arange(len(a), dtype=a.dtype)[:, None] / 8
    return a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()


@pair(
    "rotary/rotates-forward-again",
    rotate,
    args=lambda: (randn(10, 4, dtype=float16), randn(10, 4, dtype=float16)),
    shapes="T D, T D",
    wrong=(0, 1),
    kind="sign",
    why="The backward reuses the forward kernel without negating the sine.",
)
def rotary(faulty, da, db, a, b):
    return rotate(da, db, 1 if faulty else -1)


def attention_weights(q, k):
    return (q @ k.T * q.shape[-1] ** -0.5).softmax(-1)


@pair(
    "cross-attention/key-scale-twice",
    lambda q, k, v: attention_weights(q, k) @ v,
    against=True,
    args=lambda: tuple(randn(rows, 8, dtype=bfloat16) for rows in (5, 9, 9)),
    shapes="T D, S D, S D",
    wrong=(1,),
    kind="factor",
    why="dk is built from queries that were already scaled, and is scaled again.",
)
def cross_attention(faulty, dy, q, k, v):
    p, dp, scale = attention_weights(q, k), dy @ v.T, q.shape[-1] ** -0.5
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
    return ds @ k, ds.T @ q * (scale if faulty else 1), p.T @ dy
